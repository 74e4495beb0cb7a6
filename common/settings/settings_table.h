/* The one table behind file keys, WEIGHTSYNC_* variables, flags, --help and the reference page.
 * It is constant, so any thread may read it. */
#ifndef COMMON_SETTINGS_SETTINGS_TABLE_H
#define COMMON_SETTINGS_SETTINGS_TABLE_H

#include "common/settings/settings_value.h"

#define SETTING_ROLE(role) (1U << (role))

enum {
    SETTINGS_COUNT = 33
};

extern const setting_row settings_table[SETTINGS_COUNT];

/* Ignores case, hyphens and underscores. NULL for an unknown key. */
const setting_row *settings_find(const char *key);

/* The row that `key` looks like a misspelling of, or NULL. */
const setting_row *settings_nearest(const char *key);

/* Like settings_find, but an unknown key is an error that suggests the nearest. */
WSYNC_MUST_USE wsync_status settings_require(const char *key, const setting_row **row,
                                             wsync_error *error);

#endif
