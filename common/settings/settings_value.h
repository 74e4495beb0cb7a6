/* The types of settings: how text becomes a field of struct settings, and back. */
#ifndef COMMON_SETTINGS_SETTINGS_VALUE_H
#define COMMON_SETTINGS_SETTINGS_VALUE_H

#include "common/base/error.h"
#include "common/settings/settings.h"

typedef enum setting_kind {
    SETTING_TEXT,
    SETTING_PATH,     /* text, in which a leading ~/ is the home folder */
    SETTING_LIST,     /* text with commas, or a list in YAML */
    SETTING_ENDPOINT, /* text */
    SETTING_WORD,     /* one of `words` */
    SETTING_BOOLEAN,
    SETTING_DEVICE,
    SETTING_COUNT,
    SETTING_SIZE,
    SETTING_DURATION
} setting_kind;

typedef struct setting_word {
    const char *text;
    int64_t value;
} setting_word;

typedef struct setting_type {
    setting_kind kind;
    size_t field_bytes;
    const char *expected;      /* completes "must be" */
    const setting_word *words; /* ends at a zeroed row; a value prints as its first word */
    int64_t least;             /* of a number, in bytes or nanoseconds if it has a unit */
    int64_t most;
} setting_type;

typedef struct setting_row {
    const char *key;           /* "chunk_size", whose flag is --chunk-size */
    const char *hint;          /* "SIZE", for --help; NULL for a boolean, whose flag needs none */
    const char *default_value; /* as wsync_settings_set takes it */
    unsigned roles;            /* SETTING_ROLE of each role that reads it */
    const char *help;          /* one line, in lower case, with no full stop */
    const setting_type *type;
    size_t offset; /* of its field in struct settings */
} setting_row;

/* Space around `text` is ignored. On failure `values` is unchanged. */
WSYNC_MUST_USE wsync_status setting_parse(const setting_row *row, const char *text,
                                          settings *values, wsync_error *error);

/* Writes text that setting_parse reads back as the same value. */
void setting_format(const setting_row *row, const settings *values, char text[SETTINGS_TEXT_BYTES]);

/* Gives a boolean, count, size or duration. False for other kinds, and for a word such as auto. */
bool setting_number(const setting_row *row, const settings *values, int64_t *number);

#endif
