#include "common/protocol/shard_map_codec.h"

#include "common/control/codec.h"
#include "common/shard/classes.h"
#include "common/tensor/dtype.h"

typedef struct wire_header {
    uint64_t ranks;
} wire_header;

typedef struct wire_rank {
    span endpoint;
    uint64_t host;
    span gpu;
    uint64_t like; /* the earlier rank + 1 */
    span regions;
} wire_rank;

typedef struct wire_region {
    codec_dims offset;
    codec_dims shape;
} wire_region;

/* That many classes and entries follow it. */
typedef struct wire_name_list {
    uint64_t classes;
    uint64_t entries;
} wire_name_list;

typedef struct wire_class {
    span dtype;
    codec_dims shape;
} wire_class;

typedef struct wire_entry {
    span name;
    uint64_t class_index;
    uint64_t tied; /* the original's index + 1 */
} wire_entry;

static const codec_field header_fields[] = {CODEC_FIELD(wire_header, ranks, CODEC_UINT)};
static const codec_field rank_fields[] = {
    CODEC_FIELD(wire_rank, endpoint, CODEC_TEXT), CODEC_FIELD(wire_rank, host, CODEC_UINT),
    CODEC_FIELD(wire_rank, gpu, CODEC_BYTES),     CODEC_FIELD(wire_rank, like, CODEC_UINT),
    CODEC_FIELD(wire_rank, regions, CODEC_BYTES),
};
static const codec_field region_fields[] = {
    CODEC_FIELD(wire_region, offset, CODEC_DIMS),
    CODEC_FIELD(wire_region, shape, CODEC_DIMS),
};
static const codec_field name_list_fields[] = {
    CODEC_FIELD(wire_name_list, classes, CODEC_UINT),
    CODEC_FIELD(wire_name_list, entries, CODEC_UINT),
};
static const codec_field class_fields[] = {
    CODEC_FIELD(wire_class, dtype, CODEC_TEXT),
    CODEC_FIELD(wire_class, shape, CODEC_DIMS),
};
static const codec_field entry_fields[] = {
    CODEC_FIELD(wire_entry, name, CODEC_TEXT),
    {"class", CODEC_UINT, offsetof(wire_entry, class_index)},
    CODEC_FIELD(wire_entry, tied, CODEC_UINT),
};

static const codec_schema header_schema = {header_fields, COUNT_OF(header_fields)};
static const codec_schema rank_schema = {rank_fields, COUNT_OF(rank_fields)};
static const codec_schema region_schema = {region_fields, COUNT_OF(region_fields)};
static const codec_schema name_list_schema = {name_list_fields, COUNT_OF(name_list_fields)};
static const codec_schema class_schema = {class_fields, COUNT_OF(class_fields)};
static const codec_schema entry_schema = {entry_fields, COUNT_OF(entry_fields)};

/* ---- Encoding ---- */

static codec_dims dims_of(int ndim, const int64_t *values) {
    codec_dims dims = {.count = ndim};
    memcpy(dims.values, values, (size_t)ndim * sizeof(*values));
    return dims;
}

static wsync_status encode_holdings(const manifest *held, const classes *sorted, blob *name_list,
                                    blob *regions, wsync_error *error) {
    TRY(codec_encode(&name_list_schema, &(wire_name_list){sorted->count, held->count}, name_list,
                     error));
    for (size_t i = 0; i < sorted->count; i++) {
        uint32_t entry = sorted->first_entry[i];
        region part = manifest_region(held, entry);
        wire_class kind = {span_of_text(wsync_dtype_name(held->entries[entry].dtype)),
                           dims_of(part.ndim, manifest_whole_shape(held, entry))};
        wire_region place = {dims_of(part.ndim, part.offset), dims_of(part.ndim, part.shape)};
        TRY(codec_encode(&class_schema, &kind, name_list, error));
        TRY(codec_encode(&region_schema, &place, regions, error));
    }
    for (size_t i = 0; i < held->count; i++) {
        const manifest_entry *entry = &held->entries[i];
        wire_entry sent = {manifest_name_span(held, i), sorted->of_entry[i],
                           entry->original == i ? 0 : entry->original + 1};
        TRY(codec_encode(&entry_schema, &sent, name_list, error));
        if (name_list->size + regions->size > SHARD_MAP_MAX_BYTES) {
            return error_set(error, WSYNC_ERR_INVALID, "the names and shapes take more than %d MiB",
                             (int)(SHARD_MAP_MAX_BYTES >> 20));
        }
    }
    return WSYNC_OK;
}

wsync_status shard_map_encode_holdings(const manifest *held, blob *name_list, blob *regions,
                                       wsync_error *error) {
    name_list->size = 0;
    regions->size = 0;
    classes sorted;
    wsync_status status = classes_find(&sorted, held, error);
    status =
        status == WSYNC_OK ? encode_holdings(held, &sorted, name_list, regions, error) : status;
    classes_destroy(&sorted);
    return status;
}

wsync_status shard_map_encode_header(size_t rank_count, blob *out, wsync_error *error) {
    return codec_encode(&header_schema, &(wire_header){rank_count}, out, error);
}

wsync_status shard_map_encode_rank(const shard_map_rank_info *info, uint32_t like, span regions,
                                   blob *out, wsync_error *error) {
    wire_rank sent = {.endpoint = span_of_text(info->endpoint != NULL ? info->endpoint : ""),
                      .host = info->host,
                      .gpu = {(const char *)info->gpu, info->has_gpu ? sizeof(info->gpu) : 0},
                      .like = like == NO_RANK ? 0 : like + 1,
                      .regions = regions};
    return codec_encode(&rank_schema, &sent, out, error);
}

/* ---- Decoding ---- */

/* What is too large stays so, and does not become NO_TENSOR or NO_RANK. */
static uint32_t narrow(uint64_t index) {
    return (uint32_t)SMALLER(index, INT32_MAX);
}

static wsync_status decode_name_list(shard_map *self, span *rest, wsync_error *error) {
    wire_name_list name_list;
    TRY(codec_decode_next(&name_list_schema, rest, &name_list, error));
    for (uint64_t i = 0; i < name_list.classes; i++) {
        wire_class kind;
        TRY(codec_decode_next(&class_schema, rest, &kind, error));
        TRY(shard_map_add_class(self, dtype_from_name(kind.dtype), kind.shape.count,
                                kind.shape.values, error));
    }
    for (uint64_t i = 0; i < name_list.entries; i++) {
        wire_entry entry;
        TRY(codec_decode_next(&entry_schema, rest, &entry, error));
        TRY(shard_map_add_entry(self, entry.name.size > 0 ? entry.name : span_of_text(""),
                                narrow(entry.class_index),
                                entry.tied == 0 ? NO_TENSOR : narrow(entry.tied - 1), error));
    }
    return WSYNC_OK;
}

static wsync_status decode_rank(shard_map *self, span *rest, wsync_error *error) {
    wire_rank rank;
    TRY(codec_decode_next(&rank_schema, rest, &rank, error));
    shard_map_rank_info info = {.host = rank.host, .has_gpu = rank.gpu.size > 0};
    if (info.has_gpu && rank.gpu.size != sizeof(info.gpu)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "a GPU's UUID has %zu bytes", rank.gpu.size);
    }
    if (info.has_gpu) {
        memcpy(info.gpu, rank.gpu.data, sizeof(info.gpu));
    }
    TRY(shard_map_add_rank(self, info, rank.endpoint,
                           rank.like == 0 ? NO_RANK : narrow(rank.like - 1), error));
    if (rank.like == 0) {
        TRY(decode_name_list(self, rest, error));
    }
    while (rank.regions.size > 0) {
        wire_region part;
        TRY(codec_decode_next(&region_schema, &rank.regions, &part, error));
        if (part.offset.count != part.shape.count) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "an offset does not fit its shape");
        }
        TRY(shard_map_add_region(
            self, (region){part.shape.count, part.offset.values, part.shape.values}, error));
    }
    return WSYNC_OK;
}

static wsync_status decode(shard_map *self, span rest, wsync_error *error) {
    if (rest.size > SHARD_MAP_MAX_BYTES) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "it takes more than %d MiB",
                         (int)(SHARD_MAP_MAX_BYTES >> 20));
    }
    wire_header header;
    TRY(codec_decode_next(&header_schema, &rest, &header, error));
    for (uint64_t rank = 0; rank < header.ranks; rank++) {
        TRY(decode_rank(self, &rest, error));
    }
    if (header.ranks == 0 || rest.size > 0) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "it has no ranks, or bytes follow the last");
    }
    return shard_map_finish(self, error);
}

wsync_status shard_map_decode(shard_map *self, span encoded, wsync_error *error) {
    shard_map_clear(self);
    wsync_error cause = WSYNC_ERROR_INIT;
    wsync_status status = decode(self, encoded, &cause);
    if (status == WSYNC_OK) {
        return WSYNC_OK;
    }
    shard_map_clear(self);
    if (status == WSYNC_ERR_MISMATCH || status == WSYNC_ERR_OUT_OF_MEMORY) {
        return error_copy(error, &cause);
    }
    return error_set(error, WSYNC_ERR_PROTOCOL, "cannot use the producer's shard map: %s",
                     cause.message);
}
