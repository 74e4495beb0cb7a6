/* inih finds the sections and keys. Its line buffer holds 200 bytes, it takes an indented line to
 * continue the one before, and it knows nothing of quotes or of # after a value. So it is fed one
 * unindented line at a time, cut to fit, and each value is taken from the whole line. */
#include <ini.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/settings/settings_file.h"
#include "common/settings/spelling.h"

/* All that inih takes for an indentation. */
#define BLANKS " \t\f\v"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

typedef struct ini_input {
    settings_file *file;
    char *rest;
    char *line;
    size_t section_line;
    wsync_status status;
    wsync_error *error;
} ini_input;

static bool is_comment_or_end(const char *text) {
    text += strspn(text, BLANKS);
    return *text == '\0' || *text == '#' || *text == ';';
}

static char *next_line(char *buffer, int capacity, void *context) {
    ini_input *input = context;
    if (input->status != WSYNC_OK || *input->rest == '\0') {
        return NULL;
    }
    char *end = input->rest + strcspn(input->rest, "\r\n");
    input->line = input->rest + strspn(input->rest, BLANKS);
    input->rest = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
    *end = '\0';
    input->file->line++;

    if (*input->line == '[') {
        input->section_line = input->file->line;
        const char *bracket = strchr(input->line, ']');
        if (bracket && !is_comment_or_end(bracket + 1)) {
            input->status = error_set(input->error, WSYNC_ERR_SETTINGS,
                                      "a [section] must have a line to itself");
            return NULL;
        }
    }
    /* Leave one byte unused, or inih would take a full buffer for the first part of a longer
     * line. */
    snprintf(buffer, (size_t)capacity - 1, "%s", input->line);
    return buffer;
}

/* Cuts the quotes or the comment off, in place. Gives NULL for no value. */
static wsync_status cut_value(char *text, const char **value, wsync_error *error) {
    char *start = text + strspn(text, BLANKS);
    if (*start == '"' || *start == '\'') {
        char *end = strchr(start + 1, *start);
        if (!end || !is_comment_or_end(end + 1)) {
            return error_set(error, WSYNC_ERR_SETTINGS,
                             "a value that starts with a quote must end at the next one: %s",
                             start);
        }
        *end = '\0';
        *value = start + 1;
        return WSYNC_OK;
    }
    char *end = text + strcspn(text, BLANKS);
    while (!is_comment_or_end(end)) {
        end += strspn(end, BLANKS);
        end += strcspn(end, BLANKS);
    }
    *value = end > start ? start : NULL;
    *end = '\0';
    return WSYNC_OK;
}

static wsync_status read_entry(ini_input *input, const char *section_name, const char *key) {
    wsync_role section = WSYNC_ROLE_NONE;
    section_name += strspn(section_name, BLANKS);
    /* Python's configparser writes what all sections share under [DEFAULT]. */
    if (*section_name && !spelling_matches(section_name, "default") &&
        settings_file_section(section_name, &section, input->error) != WSYNC_OK) {
        input->file->line = input->section_line;
        return WSYNC_ERR_SETTINGS;
    }
    const char *value = NULL;
    TRY(cut_value(input->line + strcspn(input->line, "=:") + 1, &value, input->error));
    return settings_file_entry(input->file, section, key, value, input->error);
}

static int on_entry(void *context, const char *section, const char *key, const char *cut_short) {
    (void)cut_short;
    ini_input *input = context;
    input->status = read_entry(input, section, key);
    return true;
}

wsync_status settings_ini_read(settings_file *file, span text, wsync_error *error) {
    if (memchr(text.data, '\0', text.size)) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "the file is UTF-16, or is not text; save it as UTF-8");
    }
    char *copy = strndup(text.data, text.size);
    if (!copy) {
        return error_no_memory(error);
    }
    ini_input input = {.file = file, .rest = copy, .error = error};
    if (strncmp(copy, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0) {
        input.rest += strlen(BYTE_ORDER_MARK);
    }
    int bad_line = ini_parse_stream(next_line, &input, on_entry, &input);
    free(copy);
    if (bad_line < 0) {
        return error_no_memory(error);
    }
    if (bad_line > 0) {
        file->line = (size_t)bad_line;
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "expected \"key = value\", a [section] or a comment");
    }
    return input.status;
}
