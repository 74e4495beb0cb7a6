/* Replaces settings_ini.c in a build without inih. */
#include "common/settings/settings_file.h"

wsync_status settings_ini_read(settings_file *file, span text, wsync_error *error) {
    (void)file;
    (void)text;
    return error_set(error, WSYNC_ERR_SETTINGS,
                     "this build cannot read INI files (WEIGHTSYNC_INI is OFF); write the settings "
                     "as YAML, or build with inih");
}
