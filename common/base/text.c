#include "common/base/text.h"

#include <stdio.h>
#include <string.h>

/* The length of the character at `text`, or 0 if it is malformed. The C library's decoders follow
 * the locale, which belongs to the host program. */
static size_t character_length(const unsigned char *text, size_t available) {
    unsigned lead = text[0];
    if (lead < 0x80) {
        return 1;
    }
    size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
    if (lead < 0xc2 || lead > 0xf4 || length > available) {
        return 0;
    }
    unsigned low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (size_t i = 1; i < length; i++, low = 0x80, high = 0xbf) {
        if (text[i] < low || text[i] > high) {
            return 0;
        }
    }
    return length;
}

void text_copy(char *out, size_t capacity, const char *text, size_t length) {
    size_t size = 0;
    while (size < length) {
        size_t step = character_length((const unsigned char *)text + size, length - size);
        if (step == 0 || size + step >= capacity) {
            break;
        }
        memcpy(out + size, text + size, step);
        size += step;
    }
    out[size] = '\0';
}

bool text_is_utf8(const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t at = 0, step = 0; at < length; at += step) {
        step = character_length(bytes + at, length - at);
        if (step == 0 || bytes[at] == 0) {
            return false;
        }
    }
    return true;
}

void text_printable(char *out, size_t capacity, const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    size_t used = 0;
    for (size_t at = 0; at < length;) {
        size_t step = character_length(bytes + at, length - at);
        bool escape = step == 0 || bytes[at] < 0x20 || bytes[at] == 0x7f ||
                      (bytes[at] == 0xc2 && bytes[at + 1] < 0xa0);
        size_t width = escape ? 4 : step;
        if (used + width >= capacity) {
            break;
        }
        if (escape) {
            snprintf(out + used, 5, "\\x%02x", bytes[at]);
        } else {
            memcpy(out + used, bytes + at, step);
        }
        used += width;
        at += escape ? 1 : step;
    }
    out[used] = '\0';
}
