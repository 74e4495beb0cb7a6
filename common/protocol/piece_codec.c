/* A list has up to millions of pieces with a few different regions, so it is not msgpack but LEB128
 * numbers: the count, and for each piece the step from the last one's entry, and its region's
 * number. A number that has not been used yet is followed by the region. A still larger one
 * repeats earlier pieces, as a model repeats its layers and experts. */
#include "common/protocol/piece_codec.h"

#include <stdlib.h>

#include "common/shard/partition.h"

enum {
    NUMBER_BYTES = 10,
    PIECE_BYTES = (2 + 2 * WSYNC_MAX_DIMS) * NUMBER_BYTES,
    MEMORY_SLOTS = 1024
};

/* From the entry of the piece before, or from 0. */
static int64_t step_to(const piece_list *list, size_t piece) {
    return (int64_t)list->held[piece] - (piece > 0 ? list->held[piece - 1] : 0);
}

/* ---- Encoding ---- */

typedef struct encoder {
    const shared_list *list;
    blob *by_rank;
    uint32_t region_count;
    /* By the hash of a step and a region: the last piece with those that was not within a repeat.
     */
    uint32_t seen[MEMORY_SLOTS];
} encoder;

static char *put_number(char *at, uint64_t value) {
    for (; value >= 0x80; value >>= 7) {
        *at++ = (char)(value | 0x80);
    }
    *at++ = (char)value;
    return at;
}

/* Appends the numbers to every rank's list, and then the region of `piece` unless that is
 * NO_TENSOR. False if memory runs out. */
static bool put_for_all(const encoder *self, const uint64_t *numbers, size_t count,
                        uint32_t piece) {
    for (uint32_t member = 0; member < self->list->rank_count; member++) {
        blob *out = &self->by_rank[self->list->ranks[member]];
        if (!array_reserve(&out->data, &out->capacity, out->size + PIECE_BYTES, 1)) {
            return false;
        }
        char *at = out->data + out->size;
        for (size_t i = 0; i < count; i++) {
            at = put_number(at, numbers[i]);
        }
        region part = piece != NO_TENSOR ? rank_list_region((rank_list){self->list, member}, piece)
                                         : (region){0};
        for (int axis = 0; axis < part.ndim; axis++) {
            at = put_number(at, (uint64_t)part.offset[axis]);
            at = put_number(at, (uint64_t)part.shape[axis]);
        }
        out->size = (size_t)(at - out->data);
    }
    return true;
}

/* How many pieces from `piece` on are like those from `earlier` on. */
static uint32_t count_repeated(const shared_list *list, uint32_t earlier, uint32_t piece) {
    uint32_t count = 0;
    while (piece + count < list->first.pieces.count &&
           list->region_of[earlier + count] == list->region_of[piece + count] &&
           step_to(&list->first, earlier + count) == step_to(&list->first, piece + count)) {
        count++;
    }
    return count;
}

/* Gives how many pieces it has written, or 0 if memory runs out. */
static uint32_t put_pieces(encoder *self, uint32_t piece) {
    int64_t step = step_to(&self->list->first, piece);
    uint64_t numbers[] = {(uint64_t)(step >= 0 ? 2 * step : -2 * step - 1),
                          self->list->region_of[piece]};
    bool is_new = numbers[1] == self->region_count;
    uint32_t *seen = &self->seen[hash_mix(numbers[0] << 32 | numbers[1]) % MEMORY_SLOTS];
    uint32_t count = is_new ? 0 : count_repeated(self->list, *seen, piece);
    if (count > 1) {
        numbers[0] = piece - *seen;
        numbers[1] = (uint64_t)self->region_count + count;
    }
    *seen = piece;
    self->region_count += is_new;
    return put_for_all(self, numbers, COUNT_OF(numbers), is_new ? piece : NO_TENSOR)
               ? LARGER(count, 1)
               : 0;
}

wsync_status shared_list_encode(const shared_list *self, blob *by_rank, wsync_error *error) {
    encoder work = {.list = self, .by_rank = by_rank};
    uint64_t count = self->first.pieces.count;
    bool has_room = put_for_all(&work, &count, 1, NO_TENSOR);
    for (uint32_t piece = 0; has_room && piece < count;) {
        uint32_t written = put_pieces(&work, piece);
        has_room = written > 0;
        piece += written;
    }
    return has_room ? WSYNC_OK : error_no_memory(error);
}

/* ---- Decoding ---- */

typedef struct decoder {
    piece_list *made;
    const manifest *held;
    span rest;
    size_t count;          /* of pieces, as the list says */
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

static wsync_status take_step(decoder *self, int64_t step, wsync_error *error) {
    self->entry += step;
    return (uint64_t)self->entry < self->held->count
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_PROTOCOL,
                           "a piece is of no tensor that this rank holds");
}

static wsync_status add_piece(decoder *self, const box *place, wsync_error *error) {
    uint32_t entry = (uint32_t)self->entry;
    region own = manifest_region(self->held, entry);
    region part = {own.ndim, place->offset, place->shape};
    if (!region_contains(own, part) || region_elements(part) == 0 ||
        (wsync_dtype_bits(self->held->entries[entry].dtype) < 8 && !regions_equal(own, part))) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "%s cannot be cut from this rank's %s of %.300s",
                         region_describe(part).text, region_describe(own).text,
                         manifest_name(self->held, entry));
    }
    return piece_list_add(self->made, self->held, entry, part, entry, 0, error);
}

static wsync_status add_with_new_region(decoder *self, wsync_error *error) {
    self->first_piece[self->region_count++] = (uint32_t)self->made->pieces.count;
    box place;
    for (int axis = 0; axis < self->held->entries[self->entry].ndim; axis++) {
        TRY(take_number(self, &place.offset[axis], error));
        TRY(take_number(self, &place.shape[axis], error));
    }
    return add_piece(self, &place, error);
}

static wsync_status add_with_region_of(decoder *self, size_t piece, wsync_error *error) {
    region earlier = manifest_region(&self->made->pieces, piece);
    if (earlier.ndim != self->held->entries[self->entry].ndim) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "a piece has no region that fits its tensor");
    }
    /* A copy, since adding the piece may move the earlier one's. */
    box place;
    box_intersect(&place, earlier, earlier);
    return add_piece(self, &place, error);
}

static wsync_status repeat(decoder *self, uint64_t distance, uint64_t count, wsync_error *error) {
    size_t first = self->made->pieces.count;
    if (distance == 0 || distance > first || count > self->count - first) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "a repeat begins before the first piece, or ends after the last");
    }
    for (size_t earlier = first - distance; earlier < first - distance + count; earlier++) {
        TRY(take_step(self, step_to(self->made, earlier), error));
        TRY(add_with_region_of(self, earlier, error));
    }
    return WSYNC_OK;
}

static wsync_status take_pieces(decoder *self, wsync_error *error) {
    int64_t step = 0;
    int64_t number = 0;
    TRY(take_number(self, &step, error));
    TRY(take_number(self, &number, error));
    if ((uint64_t)number > self->region_count) {
        return repeat(self, (uint64_t)step, (uint64_t)number - self->region_count, error);
    }
    TRY(take_step(self, step % 2 == 0 ? step / 2 : -(step / 2) - 1, error));
    return (uint64_t)number == self->region_count
               ? add_with_new_region(self, error)
               : add_with_region_of(self, self->first_piece[number], error);
}

static wsync_status decode(decoder *self, wsync_error *error) {
    int64_t count = 0;
    TRY(take_number(self, &count, error));
    if (count > WSYNC_MAX_TENSORS) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "there are over %d", WSYNC_MAX_TENSORS);
    }
    self->count = (size_t)count;
    self->first_piece =
        calloc(SMALLER(self->count, self->rest.size) + 1, sizeof(*self->first_piece));
    if (self->first_piece == NULL) {
        return error_no_memory(error);
    }
    while (self->made->pieces.count < self->count) {
        TRY(take_pieces(self, error));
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
