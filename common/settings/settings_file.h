/* Reads a settings file as a series of entries. It knows the sections and keys, but not what
 * their values mean. */
#ifndef COMMON_SETTINGS_SETTINGS_FILE_H
#define COMMON_SETTINGS_SETTINGS_FILE_H

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/settings/settings_table.h"

enum {
    SETTINGS_MAX_FILE_BYTES = 64 * 1024,
    SETTINGS_SECTION_COUNT = WSYNC_ROLE_CONSUMER + 1
};

typedef struct settings_file settings_file;
struct settings_file {
    /* The caller sets these three and zeroes the rest. `take` gets each key that has a value;
     * `section` is WSYNC_ROLE_NONE for the top of the file. */
    const char *path;
    wsync_status (*take)(const settings_file *file, wsync_role section, const setting_row *row,
                         const char *value, wsync_error *error);
    void *context;

    size_t line; /* of what is being read, from 1; 0 for the file as a whole */
    size_t first_lines[SETTINGS_SECTION_COUNT][SETTINGS_COUNT];
};

/* INI if the name ends in .ini, .cfg or .conf, else YAML. An error names the file and the line. */
WSYNC_MUST_USE wsync_status settings_file_read(settings_file *file, wsync_error *error);

/* The readers of the two formats, which keep `line` current, and below them the two functions that
 * they call. */
WSYNC_MUST_USE wsync_status settings_yaml_read(settings_file *file, span text, wsync_error *error);
WSYNC_MUST_USE wsync_status settings_ini_read(settings_file *file, span text, wsync_error *error);

/* Finds a section by its name. "weightsync" stands for the top of the file. */
WSYNC_MUST_USE wsync_status settings_file_section(const char *name, wsync_role *section,
                                                  wsync_error *error);

/* `value` is NULL for a key with nothing after it, which sets nothing. */
WSYNC_MUST_USE wsync_status settings_file_entry(settings_file *file, wsync_role section,
                                                const char *key, const char *value,
                                                wsync_error *error);

#endif
