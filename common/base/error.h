/* The one way to fail: set the error, return its status, and add context on the way up. */
#ifndef COMMON_BASE_ERROR_H
#define COMMON_BASE_ERROR_H

#include <weightsync/types.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Returns from the calling function unless `call` gives WSYNC_OK. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        wsync_status tried = (call);                                                               \
        if (tried != WSYNC_OK) {                                                                   \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

/* `error` may be NULL in all of these. Arguments may point into its own message. */
PRINTF_LIKE(3) void error_write(wsync_error *error, wsync_status status, const char *format, ...);

/* Gives `status`. A macro, so that static analysis sees that a failure is not WSYNC_OK. */
#define error_set(error, status, ...) (error_write(error, status, __VA_ARGS__), (status))
#define error_no_memory(error) error_set(error, WSYNC_ERR_OUT_OF_MEMORY, "out of host memory")

/* What to add to the text of an errno: the remedy if descriptors have run out, and otherwise "". */
const char *error_remedy(int cause);

/* Gives WSYNC_ERR_RESOURCE, with ": " and the text for errno after the message. */
PRINTF_LIKE(2) void error_write_errno(wsync_error *error, const char *format, ...);
#define error_from_errno(error, ...) (error_write_errno(error, __VA_ARGS__), WSYNC_ERR_RESOURCE)

/* Puts the text and ": " before the message. */
PRINTF_LIKE(2) void error_add_context(wsync_error *error, const char *format, ...);

/* Gives the status of `from`. */
wsync_status error_copy(wsync_error *error, const wsync_error *from);

#endif
