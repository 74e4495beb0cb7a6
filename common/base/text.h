/* Users' text (names, reasons, paths) on its way into messages and logs. */
#ifndef COMMON_BASE_TEXT_H
#define COMMON_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>

/* Whether `text` is well-formed UTF-8 with no NUL. */
bool text_is_utf8(const char *text, size_t length);

/* Copies as many whole characters as fit, and a NUL, as for a name that must still be recognised.
 * It stops at a byte that is not UTF-8. */
void text_copy(char *out, size_t capacity, const char *text, size_t length);

/* Copies as many whole characters as fit, and a NUL. Control characters and bytes that are not
 * UTF-8 become \xNN, so that the result is one line that cannot drive a terminal. */
void text_printable(char *out, size_t capacity, const char *text, size_t length);

#endif
