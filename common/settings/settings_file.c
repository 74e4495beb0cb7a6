#include "common/settings/settings_file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/settings/spelling.h"

static const char *const section_names[SETTINGS_SECTION_COUNT] = {
    [WSYNC_ROLE_NONE] = "weightsync",
    [WSYNC_ROLE_PRODUCER] = "producer",
    [WSYNC_ROLE_CONSUMER] = "consumer",
};

wsync_status settings_file_section(const char *name, wsync_role *section, wsync_error *error) {
    for (size_t i = 0; i < SETTINGS_SECTION_COUNT; i++) {
        if (spelling_matches(name, section_names[i])) {
            *section = (wsync_role)i;
            return WSYNC_OK;
        }
    }
    return error_set(error, WSYNC_ERR_SETTINGS,
                     "unknown section \"%s\"; the sections are producer, consumer and weightsync",
                     name);
}

wsync_status settings_file_entry(settings_file *file, wsync_role section, const char *key,
                                 const char *value, wsync_error *error) {
    const setting_row *row = NULL;
    TRY(settings_require(key, &row, error));
    size_t *first_line = &file->first_lines[section][row - settings_table];
    if (*first_line) {
        return error_set(error, WSYNC_ERR_SETTINGS, "%s is already set on line %zu", row->key,
                         *first_line);
    }
    *first_line = file->line;
    if (value && (strstr(value, "\u201c") == value || strstr(value, "\u2018") == value)) {
        return error_set(error, WSYNC_ERR_SETTINGS, "%s has curly quotes; use straight ones: %s",
                         row->key, value);
    }
    return value ? file->take(file, section, row, value, error) : WSYNC_OK;
}

/* `text` has room for one byte more than the limit. */
static wsync_status read_all(const char *path, char *text, size_t *size, wsync_error *error) {
    FILE *opened = fopen(path, "re");
    *size = opened ? fread(text, 1, SETTINGS_MAX_FILE_BYTES + 1, opened) : 0;
    wsync_status status = WSYNC_OK;
    if (!opened || ferror(opened)) {
        char cause[128];
        status = error_set(error, WSYNC_ERR_SETTINGS, "cannot read the settings file: %s",
                           strerror_r(errno, cause, sizeof cause));
    } else if (*size > SETTINGS_MAX_FILE_BYTES) {
        status = error_set(error, WSYNC_ERR_SETTINGS, "a settings file may hold at most %d KiB",
                           SETTINGS_MAX_FILE_BYTES / 1024);
    }
    if (opened) {
        fclose(opened);
    }
    return status;
}

/* Text copied from a web page has no-break spaces where it seems to have plain ones. */
static size_t unbreak_spaces(char *text, size_t size) {
    size_t kept = 0;
    for (size_t at = 0; at < size; at++) {
        if (text[at] == '\xc2' && at + 1 < size && text[at + 1] == '\xa0') {
            text[++at] = ' ';
        }
        text[kept++] = text[at];
    }
    return kept;
}

static bool is_ini(const char *path) {
    const char *suffix = strrchr(path, '.');
    return suffix && (strcasecmp(suffix, ".ini") == 0 || strcasecmp(suffix, ".cfg") == 0 ||
                      strcasecmp(suffix, ".conf") == 0);
}

wsync_status settings_file_read(settings_file *file, wsync_error *error) {
    char *bytes = malloc(SETTINGS_MAX_FILE_BYTES + 1);
    if (!bytes) {
        return error_no_memory(error);
    }
    span text = {bytes, 0};
    wsync_status status = read_all(file->path, bytes, &text.size, error);
    if (status == WSYNC_OK) {
        bool is_utf16 = memchr(bytes, '\0', text.size) != NULL;
        text.size = is_utf16 ? text.size : unbreak_spaces(bytes, text.size);
        status = (is_ini(file->path) ? settings_ini_read : settings_yaml_read)(file, text, error);
    }
    free(bytes);
    if (status != WSYNC_OK && file->line) {
        error_add_context(error, "%s:%zu", file->path, file->line);
    } else if (status != WSYNC_OK) {
        error_add_context(error, "%s", file->path);
    }
    return status;
}
