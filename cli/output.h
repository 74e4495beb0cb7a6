/* Results go to standard output; the log and a status line go to standard error. */
#ifndef CLI_OUTPUT_H
#define CLI_OUTPUT_H

#include <jansson.h>

#include "common/base/error.h"

/* Sends what log_write is given, from `level` up, to standard error. */
void output_start_log(wsync_log_level level);

/* Redraws the last line of the terminal, cut to its width; "" erases it. `text` is ASCII. Nothing
 * shows unless standard error is a terminal and the log is not quiet. */
void output_status(const char *text);

/* Prints one line at once, with control characters escaped. */
PRINTF_LIKE(1) void output_line(const char *format, ...);

/* Prints `value` at once as one line, and releases it. NULL, which is what a failed json_pack
 * gives, is an error. */
WSYNC_MUST_USE wsync_status output_json(json_t *value, wsync_error *error);

/* A JSON string of text, such as a path, that may not be UTF-8: such bytes become \xNN. */
json_t *output_json_text(const char *text);

/* Fails if anything printed so far could not be written. */
WSYNC_MUST_USE wsync_status output_flush(wsync_error *error);

#endif
