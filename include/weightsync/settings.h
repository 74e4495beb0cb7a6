/* Settings, by the same keys as in files, WEIGHTSYNC_* variables, flags and Python.
 *
 * Whatever the order of the calls, wsync_settings_set beats a variable, which beats the role's
 * section of a file, which beats the top of the file. A handle copies the settings that it is
 * opened with. One thread at a time may use a wsync_settings. */
#ifndef WEIGHTSYNC_SETTINGS_H
#define WEIGHTSYNC_SETTINGS_H

#include <weightsync/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct wsync_settings wsync_settings;

/* Which section of a file applies. WSYNC_ROLE_NONE and WSYNC_ROLE_GROUP read only the top. */
typedef enum wsync_role {
    WSYNC_ROLE_NONE = 0,
    WSYNC_ROLE_PRODUCER = 1,
    WSYNC_ROLE_CONSUMER = 2,
    WSYNC_ROLE_GROUP = 3
} wsync_role;

/* The defaults, with the WEIGHTSYNC_* variables applied. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_settings_create(wsync_role role,
                                                            wsync_settings **settings,
                                                            wsync_error *error);
WSYNC_API void wsync_settings_destroy(wsync_settings *settings);

/* Reads a YAML or INI file. On failure the settings are unchanged. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_settings_load(wsync_settings *settings,
                                                          const char *path, wsync_error *error);

/* `value` is text as a file would hold it, such as "512MiB". */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_settings_set(wsync_settings *settings, const char *key,
                                                         const char *value, wsync_error *error);

/* The value in effect, in a form that wsync_settings_set takes, and where it came from. Both are
 * optional, and valid until the next call on `settings`. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_settings_get(wsync_settings *settings, const char *key,
                                                         const char **value, const char **origin,
                                                         wsync_error *error);

/* Handles opened with these settings call `observer` during their long calls. */
WSYNC_API void wsync_settings_set_observer(wsync_settings *settings, wsync_observer observer,
                                           void *context);

/* The key of row `index` of the table, or NULL past its end. */
WSYNC_API const char *wsync_settings_key(size_t index);

#ifdef __cplusplus
}
#endif
#endif
