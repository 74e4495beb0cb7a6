/* Structs to and from msgpack, by a table of their fields. Input is never trusted: its declared
 * lengths are checked against its real size before anything is allocated. */
#ifndef COMMON_CONTROL_CODEC_H
#define COMMON_CONTROL_CODEC_H

#include "common/base/error.h"
#include "common/base/memory.h"

/* Limits on one map, including what unknown keys hold. Long lists travel as maps in a row. */
enum {
    CODEC_MAX_DEPTH = 16,
    CODEC_MAX_VALUES = 65536
};

typedef enum codec_kind {
    CODEC_BOOL,  /* bool */
    CODEC_UINT,  /* uint64_t */
    CODEC_INT,   /* int64_t */
    CODEC_TEXT,  /* span of UTF-8 with no NUL; a msgpack str */
    CODEC_BYTES, /* span; a msgpack bin */
    CODEC_DIMS   /* codec_dims; an array of integers */
} codec_kind;

typedef struct codec_dims {
    int count;
    int64_t values[WSYNC_MAX_DIMS];
} codec_dims;

typedef struct codec_field {
    const char *key;
    codec_kind kind;
    size_t offset;
} codec_field;

#define CODEC_FIELD(type, member, kind)                                                            \
    { #member, kind, offsetof(type, member) }

typedef struct codec_schema {
    const codec_field *fields;
    size_t count;
} codec_schema;

/* Appends one map. Fields that are zero, false or empty are left out. */
WSYNC_MUST_USE wsync_status codec_encode(const codec_schema *schema, const void *record, blob *out,
                                         wsync_error *error);

/* Reads the map at the front of *input and moves *input past it. Absent fields become zero and
 * unknown keys are skipped, so that either side can be newer. Spans point into the input. Anything
 * malformed is WSYNC_ERR_PROTOCOL. */
WSYNC_MUST_USE wsync_status codec_decode_next(const codec_schema *schema, span *input, void *record,
                                              wsync_error *error);

/* The same for input that must be exactly one map. */
WSYNC_MUST_USE wsync_status codec_decode(const codec_schema *schema, span input, void *record,
                                         wsync_error *error);

#endif
