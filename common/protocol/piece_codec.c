/* A list has up to millions of pieces with a few different regions, so it is not msgpack but LEB128
 * numbers: the count, and for each piece the step from the last one's entry, and its region's
 * number. A number that has not been used yet is followed by the region. */
#include "common/protocol/piece_codec.h"

#include <stdlib.h>

#include "common/shard/partition.h"

enum {
    NUMBER_BYTES = 10,
    PIECE_BYTES = (2 + 2 * WSYNC_MAX_DIMS) * NUMBER_BYTES,
    /* Further regions are spelled out each time. */
    REMEMBERED_REGIONS = 512,
    MEMORY_SLOTS = 2 * REMEMBERED_REGIONS
};

/* ---- Encoding ---- */

typedef struct known_region {
    uint32_t piece; /* the first that has it, + 1 */
    uint32_t number;
} known_region;

typedef struct encoder {
    const manifest *pieces;
    uint32_t region_count;
    known_region known[MEMORY_SLOTS];
} encoder;

static char *put_number(char *at, uint64_t value) {
    for (; value >= 0x80; value >>= 7) {
        *at++ = (char)(value | 0x80);
    }
    *at++ = (char)value;
    return at;
}

/* The slot that has the region, or the empty one where it belongs. */
static known_region *slot_of(encoder *self, region part) {
    uint64_t hash = 0;
    for (int axis = 0; axis < part.ndim; axis++) {
        hash = (hash + (uint64_t)part.offset[axis]) * UINT64_C(0x9e3779b97f4a7c15);
        hash = (hash + (uint64_t)part.shape[axis]) * UINT64_C(0x9e3779b97f4a7c15);
    }
    size_t at = (hash >> 40) % MEMORY_SLOTS;
    while (self->known[at].piece != 0 &&
           !regions_equal(manifest_region(self->pieces, self->known[at].piece - 1), part)) {
        at = (at + 1) % MEMORY_SLOTS;
    }
    return &self->known[at];
}

static char *put_region(encoder *self, char *at, uint32_t piece) {
    region part = manifest_region(self->pieces, piece);
    known_region *slot = slot_of(self, part);
    if (slot->piece != 0) {
        return put_number(at, slot->number);
    }
    if (self->region_count < REMEMBERED_REGIONS) {
        *slot = (known_region){piece + 1, self->region_count};
    }
    at = put_number(at, self->region_count++);
    for (int axis = 0; axis < part.ndim; axis++) {
        at = put_number(at, (uint64_t)part.offset[axis]);
        at = put_number(at, (uint64_t)part.shape[axis]);
    }
    return at;
}

static bool make_room(blob *out) {
    return out->size + PIECE_BYTES <= out->capacity ||
           array_reserve(&out->data, &out->capacity, out->size + PIECE_BYTES, 1);
}

wsync_status piece_list_encode(const piece_list *self, blob *out, wsync_error *error) {
    size_t size_before = out->size;
    if (!make_room(out)) {
        return error_no_memory(error);
    }
    out->size = (size_t)(put_number(out->data + out->size, self->pieces.count) - out->data);
    encoder work = {.pieces = &self->pieces};
    uint64_t last = 0;
    for (uint32_t i = 0; i < self->pieces.count; i++) {
        if (!make_room(out)) {
            out->size = size_before;
            return error_no_memory(error);
        }
        uint64_t entry = self->held[i];
        char *at = put_number(out->data + out->size,
                              entry >= last ? 2 * (entry - last) : 2 * (last - entry) - 1);
        out->size = (size_t)(put_region(&work, at, i) - out->data);
        last = entry;
    }
    return WSYNC_OK;
}

/* ---- Decoding ---- */

typedef struct decoder {
    piece_list *made;
    const manifest *held;
    span rest;
    int64_t entry;         /* of the last piece */
    uint32_t *first_piece; /* of each region */
    size_t region_count;
} decoder;

/* Numbers have at most 63 bits. */
static wsync_status take_number(decoder *self, int64_t *value, wsync_error *error) {
    *value = 0;
    for (int shift = 0; shift < 63 && self->rest.size > 0; shift += 7) {
        uint8_t byte = (uint8_t)*self->rest.data++;
        self->rest.size--;
        *value |= (int64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) {
            return WSYNC_OK;
        }
    }
    return error_set(error, WSYNC_ERR_PROTOCOL, "a number is cut short or too large");
}

static wsync_status take_region(decoder *self, int ndim, box *place, wsync_error *error) {
    int64_t number = 0;
    TRY(take_number(self, &number, error));
    if ((uint64_t)number == self->region_count) {
        self->first_piece[self->region_count++] = (uint32_t)self->made->pieces.count;
        for (int axis = 0; axis < ndim; axis++) {
            TRY(take_number(self, &place->offset[axis], error));
            TRY(take_number(self, &place->shape[axis], error));
        }
        return WSYNC_OK;
    }
    const manifest *pieces = &self->made->pieces;
    if ((uint64_t)number > self->region_count ||
        pieces->entries[self->first_piece[number]].ndim != ndim) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "a piece has no region that fits its tensor");
    }
    /* A copy, since adding the piece may move the earlier one's. */
    region earlier = manifest_region(pieces, self->first_piece[number]);
    box_intersect(place, earlier, earlier);
    return WSYNC_OK;
}

static wsync_status take_piece(decoder *self, wsync_error *error) {
    int64_t step = 0;
    TRY(take_number(self, &step, error));
    self->entry += step % 2 == 0 ? step / 2 : -(step / 2) - 1;
    if ((uint64_t)self->entry >= self->held->count) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "a piece is of no tensor that this rank holds");
    }
    uint32_t entry = (uint32_t)self->entry;
    region own = manifest_region(self->held, entry);
    box place;
    region part = {own.ndim, place.offset, place.shape};
    TRY(take_region(self, own.ndim, &place, error));
    if (!region_contains(own, part) || region_elements(part) == 0 ||
        (wsync_dtype_bits(self->held->entries[entry].dtype) < 8 && !regions_equal(own, part))) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "%s cannot be cut from this rank's %s of %.300s",
                         region_describe(part).text, region_describe(own).text,
                         manifest_name(self->held, entry));
    }
    return piece_list_add(self->made, self->held, entry, part, entry, 0, error);
}

static wsync_status decode(decoder *self, wsync_error *error) {
    int64_t count = 0;
    TRY(take_number(self, &count, error));
    if (count > WSYNC_MAX_TENSORS || (uint64_t)count > self->rest.size / 2) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "there are over %d, or they are cut short",
                         WSYNC_MAX_TENSORS);
    }
    self->first_piece = calloc((size_t)count + 1, sizeof(*self->first_piece));
    if (self->first_piece == NULL) {
        return error_no_memory(error);
    }
    for (int64_t i = 0; i < count; i++) {
        TRY(take_piece(self, error));
    }
    return self->rest.size == 0 ? WSYNC_OK
                                : error_set(error, WSYNC_ERR_PROTOCOL, "bytes follow the last");
}

wsync_status piece_list_decode(piece_list *self, const manifest *held, span encoded,
                               wsync_error *error) {
    manifest_clear(&self->pieces);
    decoder work = {.made = self, .held = held, .rest = encoded};
    wsync_error cause = WSYNC_ERROR_INIT;
    wsync_status status = decode(&work, &cause);
    free(work.first_piece);
    if (status == WSYNC_OK) {
        return WSYNC_OK;
    }
    manifest_clear(&self->pieces);
    return error_set(error, status == WSYNC_ERR_OUT_OF_MEMORY ? status : WSYNC_ERR_PROTOCOL,
                     "cannot use the pieces that the consumer wants: %s", cause.message);
}
