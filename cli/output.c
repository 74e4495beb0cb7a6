#include "cli/output.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/base/text.h"

enum {
    LINE_BYTES = 8192
};

/* The library logs from its own threads, while the main one draws the status line. */
static pthread_mutex_t terminal_lock = PTHREAD_MUTEX_INITIALIZER;
static bool status_allowed;
static bool status_shown;

static void erase_status(void) {
    if (status_shown) {
        fputs("\r\x1b[K", stderr);
        status_shown = false;
    }
}

static void print_log(void *context, wsync_log_level level, const char *message) {
    static const char *const labels[] = {"debug: ", "", "warning: ", "error: "};
    (void)context;
    pthread_mutex_lock(&terminal_lock);
    erase_status();
    fprintf(stderr, "weightsync: %s%s\n", labels[level], message);
    pthread_mutex_unlock(&terminal_lock);
}

void output_start_log(wsync_log_level level) {
    const char *terminal = getenv("TERM");
    status_allowed = level <= WSYNC_LOG_INFO && isatty(STDERR_FILENO) &&
                     !(terminal && strcmp(terminal, "dumb") == 0);
    wsync_set_log_sink(print_log, NULL, level);
}

void output_status(const char *text) {
    pthread_mutex_lock(&terminal_lock);
    if (status_allowed && *text) {
        /* A line that wraps cannot be redrawn. */
        struct winsize window = {0};
        bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
        fprintf(stderr, "\r%.*s\x1b[K", (known ? window.ws_col : 80) - 1, text);
        status_shown = true;
    } else {
        erase_status();
    }
    pthread_mutex_unlock(&terminal_lock);
}

static void print_result(const char *line) {
    output_status("");
    puts(line);
    fflush(stdout);
}

void output_line(const char *format, ...) {
    char unescaped[LINE_BYTES];
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(unescaped, sizeof unescaped, format, arguments);
    va_end(arguments);
    text_printable(line, sizeof line, unescaped, strlen(unescaped));
    print_result(line);
}

wsync_status output_json(json_t *value, wsync_error *error) {
    char *line = json_dumps(value, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    json_decref(value);
    if (!line) {
        return error_set(error, WSYNC_ERR_INVALID, "cannot express the result as JSON");
    }
    print_result(line);
    free(line);
    return output_flush(error);
}

json_t *output_json_text(const char *text) {
    if (text_is_utf8(text, strlen(text))) {
        return json_string(text);
    }
    char line[LINE_BYTES];
    text_printable(line, sizeof line, text, strlen(text));
    return json_string(line);
}

wsync_status output_flush(wsync_error *error) {
    if (fflush(stdout) != 0 || ferror(stdout)) {
        return error_set(error, WSYNC_ERR_RESOURCE, "cannot write to standard output");
    }
    return WSYNC_OK;
}
