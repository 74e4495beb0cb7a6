/* Borrowed bytes, growing arrays and arithmetic on sizes. */
#ifndef COMMON_BASE_MEMORY_H
#define COMMON_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

/* Bytes or text that something else owns, with no terminator. */
typedef struct span {
    const char *data;
    size_t size;
} span;

static inline span span_of_text(const char *text) {
    return (span){text, strlen(text)};
}

static inline bool span_equals(span a, span b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

/* FNV-1a: the same in every process and release. */
static inline uint64_t span_hash(span bytes) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < bytes.size; i++) {
        hash = (hash ^ (uint8_t)bytes.data[i]) * UINT64_C(0x100000001b3);
    }
    return hash;
}

/* The finaliser of SplitMix64: each bit of the result depends on every bit of `value`. */
static inline uint64_t hash_mix(uint64_t value) {
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* Owned bytes. Starts zeroed; free `data`. */
typedef struct blob {
    char *data;
    size_t size;
    size_t capacity;
} blob;

static inline span blob_span(const blob *self) {
    return (span){self->data, self->size};
}

/* These give false, and change nothing, when memory runs out. */
bool blob_append(blob *self, const void *data, size_t size);
bool blob_assign(blob *self, span bytes);
/* Sets bit index % 8 of byte index / 8, and adds zero bytes up to that one. */
bool blob_set_bit(blob *self, size_t index);
void blob_destroy(blob *self);

/* Makes room for `needed` items in the malloc'd array whose pointer is at `array`. */
bool array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size);

static inline uint64_t round_up(uint64_t value, uint64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

#endif
