#include "common/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/text.h"

/* Longer than a message, so that text that is too long is cut by text_printable, which never cuts
 * inside a character. */
enum {
    UNESCAPED_BYTES = sizeof(((wsync_error *)NULL)->message) + 8
};

const char *wsync_status_name(wsync_status status) {
    static const char *const names[] = {
        "ok",       "invalid",     "settings",   "timeout",  "cancelled",
        "mismatch", "peer",        "aborted",    "protocol", "corrupt",
        "resource", "device",      "transport",  "in_use",   "out_of_memory",
        "auth",     "unsupported", "superseded", "pending",
    };
    return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown";
}

void error_write(wsync_error *error, wsync_status status, const char *format, ...) {
    if (!error) {
        return;
    }
    char unescaped[UNESCAPED_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(unescaped, sizeof unescaped, format, arguments);
    va_end(arguments);
    error->status = status;
    text_printable(error->message, sizeof error->message, unescaped, strlen(unescaped));
}

const char *error_remedy(int cause) {
    return cause == EMFILE ? "; raise the limit with ulimit -n" : "";
}

void error_write_errno(wsync_error *error, const char *format, ...) {
    char buffer[128];
    const char *remedy = error_remedy(errno);
    const char *cause = strerror_r(errno, buffer, sizeof buffer);
    char unescaped[UNESCAPED_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(unescaped, sizeof unescaped, format, arguments);
    va_end(arguments);
    error_write(error, WSYNC_ERR_RESOURCE, "%s: %s%s", unescaped, cause, remedy);
}

void error_add_context(wsync_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    char unescaped[UNESCAPED_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(unescaped, sizeof unescaped, format, arguments);
    va_end(arguments);
    error_write(error, error->status, "%s: %s", unescaped, error->message);
}

wsync_status error_copy(wsync_error *error, const wsync_error *from) {
    error_write(error, from->status, "%s", from->message);
    return from->status;
}
