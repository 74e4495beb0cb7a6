#include "common/control/codec.h"

#include <msgpack.h>

#include "common/base/text.h"

enum {
    ZONE_BYTES = 960 /* holds a usual map, and is small enough for malloc's per-thread cache */
};

static bool is_empty(codec_kind kind, const void *member) {
    switch (kind) {
    case CODEC_BOOL:
        return !*(const bool *)member;
    case CODEC_UINT:
    case CODEC_INT:
        return *(const uint64_t *)member == 0;
    case CODEC_TEXT:
    case CODEC_BYTES:
        return ((const span *)member)->size == 0;
    case CODEC_DIMS:
        return ((const codec_dims *)member)->count == 0;
    }
    return true;
}

/* Whether the decoder would take it back. */
static bool is_encodable(codec_kind kind, const void *member) {
    if (kind == CODEC_TEXT || kind == CODEC_BYTES) {
        const span *bytes = member;
        return bytes->size <= UINT32_MAX &&
               (kind == CODEC_BYTES || text_is_utf8(bytes->data, bytes->size));
    }
    return kind != CODEC_DIMS || (unsigned)((const codec_dims *)member)->count <= WSYNC_MAX_DIMS;
}

static int append(void *out, const char *data, size_t size) {
    return blob_append(out, data, size) ? 0 : -1;
}

static bool pack_text(msgpack_packer *packer, span text) {
    return msgpack_pack_str_with_body(packer, text.data, text.size) == 0;
}

static bool pack_dims(msgpack_packer *packer, const codec_dims *dims) {
    bool packed = msgpack_pack_array(packer, (size_t)dims->count) == 0;
    for (int i = 0; packed && i < dims->count; i++) {
        packed = msgpack_pack_int64(packer, dims->values[i]) == 0;
    }
    return packed;
}

static bool pack_value(msgpack_packer *packer, codec_kind kind, const void *member) {
    const span *bytes = member;
    switch (kind) {
    case CODEC_BOOL:
        return msgpack_pack_true(packer) == 0;
    case CODEC_UINT:
        return msgpack_pack_uint64(packer, *(const uint64_t *)member) == 0;
    case CODEC_INT:
        return msgpack_pack_int64(packer, *(const int64_t *)member) == 0;
    case CODEC_TEXT:
        return pack_text(packer, *bytes);
    case CODEC_BYTES:
        return msgpack_pack_bin_with_body(packer, bytes->data, bytes->size) == 0;
    case CODEC_DIMS:
        return pack_dims(packer, member);
    }
    return false;
}

wsync_status codec_encode(const codec_schema *schema, const void *record, blob *out,
                          wsync_error *error) {
    const codec_field *end = schema->fields + schema->count;
    size_t present = 0;
    for (const codec_field *field = schema->fields; field < end; field++) {
        const void *member = (const char *)record + field->offset;
        if (!is_encodable(field->kind, member)) {
            return error_set(error, WSYNC_ERR_INVALID, "field \"%s\" is too long or not UTF-8",
                             field->key);
        }
        present += !is_empty(field->kind, member);
    }

    size_t size_before = out->size;
    msgpack_packer packer;
    msgpack_packer_init(&packer, out, append);
    bool packed = msgpack_pack_map(&packer, present) == 0;
    for (const codec_field *field = schema->fields; packed && field < end; field++) {
        const void *member = (const char *)record + field->offset;
        if (!is_empty(field->kind, member)) {
            packed = pack_text(&packer, span_of_text(field->key)) &&
                     pack_value(&packer, field->kind, member);
        }
    }
    if (!packed) {
        out->size = size_before;
        return error_no_memory(error);
    }
    return WSYNC_OK;
}

static wsync_status malformed(wsync_error *error, const char *reason) {
    return error_set(error, WSYNC_ERR_PROTOCOL, "malformed message: %s", reason);
}

/* What the first byte of a value says about its extent. */
typedef struct format {
    uint8_t length_bytes; /* of a big-endian length that comes next */
    uint8_t fixed_bytes;  /* that follow, whatever the length */
    uint8_t children;     /* values per unit of length; 0 if the length counts bytes */
    uint8_t length;       /* if the first byte holds it */
} format;

static format format_of(uint8_t first) {
    /* clang-format off */
    static const format from_c0[32] = {
        {0, 0, 0, 0}, {0, 0, 0, 0}, {0, 0, 0, 0}, {0, 0, 0, 0},                /* nil to true */
        {1, 0, 0, 0}, {2, 0, 0, 0}, {4, 0, 0, 0},                              /* bin */
        {1, 1, 0, 0}, {2, 1, 0, 0}, {4, 1, 0, 0},                              /* ext */
        {0, 4, 0, 0}, {0, 8, 0, 0},                                            /* float */
        {0, 1, 0, 0}, {0, 2, 0, 0}, {0, 4, 0, 0}, {0, 8, 0, 0},                /* uint */
        {0, 1, 0, 0}, {0, 2, 0, 0}, {0, 4, 0, 0}, {0, 8, 0, 0},                /* int */
        {0, 2, 0, 0}, {0, 3, 0, 0}, {0, 5, 0, 0}, {0, 9, 0, 0}, {0, 17, 0, 0}, /* fixext */
        {1, 0, 0, 0}, {2, 0, 0, 0}, {4, 0, 0, 0},                              /* str */
        {2, 0, 1, 0}, {4, 0, 1, 0},                                            /* array */
        {2, 0, 2, 0}, {4, 0, 2, 0},                                            /* map */
    };
    /* clang-format on */
    if (first < 0x80 || first >= 0xe0) {
        return (format){0};
    }
    if (first < 0xa0) {
        return (format){.children = first < 0x90 ? 2 : 1, .length = first & 0x0f};
    }
    return first < 0xc0 ? (format){.length = first & 0x1f} : from_c0[first - 0xc0];
}

/* Finds where the first value ends. msgpack-c allocates 24 bytes for each value that a container
 * declares before it has seen any of them, so it is given only what has passed here. */
static wsync_status measure(span input, size_t *size, wsync_error *error) {
    const uint8_t *bytes = (const uint8_t *)input.data;
    uint64_t remaining[CODEC_MAX_DEPTH + 1];
    uint64_t declared = 0;
    size_t at = 0;
    remaining[0] = 1;
    for (int depth = 0; depth >= 0;) {
        if (at == input.size) {
            return malformed(error, "it is cut short");
        }
        format found = format_of(bytes[at++]);
        if ((size_t)found.length_bytes + found.fixed_bytes > input.size - at) {
            return malformed(error, "it is cut short");
        }
        uint64_t length = found.length;
        for (int i = 0; i < found.length_bytes; i++) {
            length = length << 8 | bytes[at++];
        }
        at += found.fixed_bytes;
        if (length > input.size - at) {
            return malformed(error, "it is cut short of a length that it declares");
        }
        remaining[depth]--;
        if (found.children == 0) {
            at += length;
        } else if (depth == CODEC_MAX_DEPTH) {
            return malformed(error, "it is nested too deeply");
        } else {
            remaining[++depth] = length * found.children;
            declared += remaining[depth];
        }
        if (declared > CODEC_MAX_VALUES) {
            return malformed(error, "it holds too many values");
        }
        while (depth >= 0 && remaining[depth] == 0) {
            depth--;
        }
    }
    *size = at;
    return WSYNC_OK;
}

static bool read_int(const msgpack_object *value, int64_t *out) {
    if (value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER ||
        (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER && value->via.u64 <= INT64_MAX)) {
        *out = value->via.i64;
        return true;
    }
    return false;
}

static bool read_dims(const msgpack_object *value, codec_dims *dims) {
    if (value->type != MSGPACK_OBJECT_ARRAY || value->via.array.size > WSYNC_MAX_DIMS) {
        return false;
    }
    dims->count = (int)value->via.array.size;
    for (int i = 0; i < dims->count; i++) {
        if (!read_int(&value->via.array.ptr[i], &dims->values[i])) {
            return false;
        }
    }
    return true;
}

static bool read_value(const msgpack_object *value, codec_kind kind, void *member) {
    if (kind == CODEC_BOOL && value->type == MSGPACK_OBJECT_BOOLEAN) {
        *(bool *)member = value->via.boolean;
        return true;
    }
    if (kind == CODEC_UINT && value->type == MSGPACK_OBJECT_POSITIVE_INTEGER) {
        *(uint64_t *)member = value->via.u64;
        return true;
    }
    if (kind == CODEC_TEXT && value->type == MSGPACK_OBJECT_STR) {
        *(span *)member = (span){value->via.str.ptr, value->via.str.size};
        return text_is_utf8(value->via.str.ptr, value->via.str.size);
    }
    if (kind == CODEC_BYTES && value->type == MSGPACK_OBJECT_BIN) {
        *(span *)member = (span){value->via.bin.ptr, value->via.bin.size};
        return true;
    }
    return (kind == CODEC_INT && read_int(value, member)) ||
           (kind == CODEC_DIMS && read_dims(value, member));
}

static const struct {
    size_t size;
    const char *description;
} kinds[] = {
    [CODEC_BOOL] = {sizeof(bool), "a boolean"},
    [CODEC_UINT] = {sizeof(uint64_t), "an unsigned integer"},
    [CODEC_INT] = {sizeof(int64_t), "a signed 64-bit integer"},
    [CODEC_TEXT] = {sizeof(span), "UTF-8 text"},
    [CODEC_BYTES] = {sizeof(span), "binary"},
    [CODEC_DIMS] = {sizeof(codec_dims), "an array of at most 16 integers"},
};

/* Keys usually come in the schema's order, so the search begins at `start` and wraps round. */
static const codec_field *find_field(const codec_schema *schema, span key, size_t start) {
    for (size_t i = start; i < start + schema->count; i++) {
        const codec_field *field = &schema->fields[i < schema->count ? i : i - schema->count];
        if (key.size > 0 && field->key[0] == key.data[0] &&
            span_equals(span_of_text(field->key), key)) {
            return field;
        }
    }
    return NULL;
}

static wsync_status read_map(const codec_schema *schema, const msgpack_object *map, void *record,
                             wsync_error *error) {
    if (map->type != MSGPACK_OBJECT_MAP) {
        return malformed(error, "it is not a map");
    }
    size_t next = 0;
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object_kv *pair = &map->via.map.ptr[i];
        if (pair->key.type != MSGPACK_OBJECT_STR) {
            return malformed(error, "a key is not text");
        }
        span key = {pair->key.via.str.ptr, pair->key.via.str.size};
        const codec_field *field = find_field(schema, key, next);
        if (!field) {
            continue;
        }
        next = (size_t)(field - schema->fields) + 1;
        void *member = (char *)record + field->offset;
        if (!is_empty(field->kind, member)) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "malformed message: \"%s\" comes twice",
                             field->key);
        }
        if (!read_value(&pair->val, field->kind, member)) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "malformed message: \"%s\" is not %s",
                             field->key, kinds[field->kind].description);
        }
    }
    return WSYNC_OK;
}

wsync_status codec_decode_next(const codec_schema *schema, span *input, void *record,
                               wsync_error *error) {
    for (size_t i = 0; i < schema->count; i++) {
        memset((char *)record + schema->fields[i].offset, 0, kinds[schema->fields[i].kind].size);
    }
    size_t size = 0;
    TRY(measure(*input, &size, error));

    msgpack_zone zone;
    if (!msgpack_zone_init(&zone, ZONE_BYTES)) {
        return error_no_memory(error);
    }
    msgpack_object map;
    msgpack_unpack_return unpacked = msgpack_unpack(input->data, size, NULL, &zone, &map);
    wsync_status status = unpacked == MSGPACK_UNPACK_SUCCESS ? read_map(schema, &map, record, error)
                          : unpacked == MSGPACK_UNPACK_NOMEM_ERROR
                              ? error_no_memory(error)
                              : malformed(error, "it is not msgpack");
    msgpack_zone_destroy(&zone);
    if (status == WSYNC_OK) {
        *input = (span){input->data + size, input->size - size};
    }
    return status;
}

wsync_status codec_decode(const codec_schema *schema, span input, void *record,
                          wsync_error *error) {
    TRY(codec_decode_next(schema, &input, record, error));
    return input.size == 0 ? WSYNC_OK : malformed(error, "bytes follow its end");
}
