#include "common/shard/source_choice.h"

#include <stdlib.h>

#include "common/shard/holder_choice.h"

#define NO_REGION UINT32_MAX

/* The numbers of some items, sorted by a key. */
typedef struct index_by_key {
    uint32_t *items;
    uint32_t *starts; /* of each key in `items`, and then their count */
} index_by_key;

/* A part that the first rank of a shared list sends. */
typedef struct listed_part {
    uint32_t part;
    uint32_t place;  /* among that rank's parts */
    uint32_t region; /* its number in the list, or NO_REGION until it has appeared */
} listed_part;

typedef struct builder {
    source_choice *made;
    want_patterns patterns;
    holder_choice chosen;
    index_by_key parts_by_rank;
    listed_part *listed;
    size_t listed_count, listed_capacity;
    index_by_key listed_by_series;
    index_by_key series_by_want;
} builder;

typedef uint32_t key_function(const builder *self, size_t item);

/* Items with one key keep their order. False if memory runs out. */
static bool sort_by_key(const builder *self, index_by_key *made, size_t count, size_t key_count,
                        key_function *key_of) {
    made->items = calloc(count + 1, sizeof(uint32_t));
    made->starts = calloc(key_count + 1, sizeof(uint32_t));
    if (made->items == NULL || made->starts == NULL) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        made->starts[key_of(self, i)]++;
    }
    for (size_t key = 1; key <= key_count; key++) {
        made->starts[key] += made->starts[key - 1];
    }
    for (size_t i = count; i-- > 0;) {
        made->items[--made->starts[key_of(self, i)]] = (uint32_t)i;
    }
    return true;
}

static uint32_t rank_of_part(const builder *self, size_t part) {
    return self->chosen.parts[part].holder.rank;
}

static uint32_t series_of_listed(const builder *self, size_t listed) {
    return self->chosen.parts[self->listed[listed].part].series;
}

static uint32_t want_of_series(const builder *self, size_t index) {
    return self->chosen.wants[index].want;
}

static uint32_t count_parts(const builder *self, uint32_t rank) {
    return self->parts_by_rank.starts[rank + 1] - self->parts_by_rank.starts[rank];
}

static uint32_t part_of(const builder *self, uint32_t rank, uint32_t place) {
    return self->parts_by_rank.items[self->parts_by_rank.starts[rank] + place];
}

/* ---- Which ranks share a list ---- */

static int order_of(uint32_t a, uint32_t b) {
    return (a > b) - (a < b);
}

/* By everything but their ranks and offsets. */
static int compare_parts(const holder_choice *chosen, uint32_t a, uint32_t b) {
    const series_part *left = &chosen->parts[a];
    const series_part *right = &chosen->parts[b];
    int order = order_of(left->series, right->series);
    order = order != 0 ? order : order_of(left->holder.reference, right->holder.reference);
    return order != 0 ? order
                      : memcmp(holder_choice_region(chosen, a).shape,
                               holder_choice_region(chosen, b).shape,
                               (size_t)left->ndim * sizeof(int64_t));
}

static int compare_lists(const builder *self, uint32_t a, uint32_t b) {
    int order = order_of(count_parts(self, a), count_parts(self, b));
    for (uint32_t i = 0; order == 0 && i < count_parts(self, a); i++) {
        order = compare_parts(&self->chosen, part_of(self, a, i), part_of(self, b, i));
    }
    return order;
}

static int compare_ranks(const void *left, const void *right, void *context) {
    uint32_t a = *(const uint32_t *)left;
    uint32_t b = *(const uint32_t *)right;
    int order = compare_lists(context, a, b);
    return order != 0 ? order : order_of(a, b);
}

static wsync_status add_list(builder *self, const uint32_t *ranks, uint32_t count,
                             wsync_error *error) {
    shared_list *added = &self->made->lists[self->made->list_count++];
    TRY(shared_list_set_ranks(added, ranks, count, error));
    for (uint32_t member = 0; member < count; member++) {
        self->made->ranks[ranks[member]] = (rank_list){added, member};
    }
    uint32_t parts = count_parts(self, ranks[0]);
    if (!array_reserve(&self->listed, &self->listed_capacity, self->listed_count + parts,
                       sizeof(listed_part))) {
        return error_no_memory(error);
    }
    for (uint32_t place = 0; place < parts; place++) {
        self->listed[self->listed_count++] =
            (listed_part){part_of(self, ranks[0], place), place, NO_REGION};
    }
    return WSYNC_OK;
}

static wsync_status add_lists(builder *self, uint32_t rank_count, wsync_error *error) {
    uint32_t *order = calloc(rank_count + 1, sizeof(*order));
    if (order == NULL) {
        return error_no_memory(error);
    }
    for (uint32_t rank = 0; rank < rank_count; rank++) {
        order[rank] = rank;
    }
    qsort_r(order, rank_count, sizeof(*order), compare_ranks, self);
    wsync_status status = WSYNC_OK;
    for (uint32_t first = 0, end = 0; status == WSYNC_OK && first < rank_count; first = end) {
        while (end < rank_count && compare_lists(self, order[first], order[end]) == 0) {
            end++;
        }
        status = add_list(self, order + first, end - first, error);
    }
    free(order);
    return status;
}

/* ---- Filling the lists ---- */

static bool add_region(const builder *self, shared_list *list, listed_part *listed) {
    size_t ndim = (size_t)self->chosen.parts[listed->part].ndim;
    listed->region = (uint32_t)list->region_count;
    int64_t *offsets = shared_list_add_region(list, (int)ndim);
    for (size_t member = 0; offsets != NULL && member < list->rank_count; member++) {
        uint32_t part = part_of(self, list->ranks[member], listed->place);
        memcpy(offsets + member * ndim, holder_choice_region(&self->chosen, part).offset,
               ndim * sizeof(*offsets));
    }
    return offsets != NULL;
}

static wsync_status add_piece(builder *self, uint32_t wanted, listed_part *listed,
                              wsync_error *error) {
    const shard_map *map = self->patterns.map;
    source_choice *made = self->made;
    cell_holder holder = self->chosen.parts[listed->part].holder;
    shared_list *list = &made->lists[made->ranks[holder.rank].shared - made->lists];
    if (listed->region == NO_REGION && !add_region(self, list, listed)) {
        return error_no_memory(error);
    }
    uint32_t tensor = self->patterns.wants[wanted].tensor;
    const reference *references =
        map->partitions->references + map->partitions->first_reference[tensor];
    return shared_list_add(list, &map->tensors, tensor, listed->region,
                           holder_choice_region(&self->chosen, listed->part).shape,
                           references[holder.reference].entry, wanted, error);
}

static wsync_status add_pieces(builder *self, wsync_error *error) {
    const holder_choice *chosen = &self->chosen;
    const index_by_key *listed = &self->listed_by_series;
    if (!sort_by_key(self, &self->listed_by_series, self->listed_count, chosen->series_count,
                     series_of_listed) ||
        !sort_by_key(self, &self->series_by_want, chosen->want_count, self->patterns.want_count,
                     want_of_series)) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < chosen->want_count; i++) {
        series_want next = chosen->wants[self->series_by_want.items[i]];
        for (uint32_t at = listed->starts[next.series]; at < listed->starts[next.series + 1];
             at++) {
            TRY(add_piece(self, next.want, &self->listed[listed->items[at]], error));
        }
    }
    return WSYNC_OK;
}

static wsync_status build(builder *self, const uint8_t *distances, wsync_error *error) {
    source_choice *made = self->made;
    TRY(holder_choice_build(&self->chosen, &self->patterns, distances, error));
    made->rank_count = self->patterns.map->rank_count;
    made->ranks = calloc(made->rank_count + 1, sizeof(rank_list));
    made->lists = calloc(made->rank_count + 1, sizeof(shared_list));
    if (made->ranks == NULL || made->lists == NULL ||
        !sort_by_key(self, &self->parts_by_rank, self->chosen.part_count, made->rank_count,
                     rank_of_part)) {
        return error_no_memory(error);
    }
    TRY(add_lists(self, (uint32_t)made->rank_count, error));
    return add_pieces(self, error);
}

wsync_status source_choice_build(source_choice *self, const shard_map *map, const want *wants,
                                 size_t count, const uint8_t *distances, wsync_error *error) {
    source_choice_destroy(self);
    builder work = {.made = self};
    wsync_status status = want_patterns_find(&work.patterns, map, wants, count, error);
    status = status == WSYNC_OK ? build(&work, distances, error) : status;
    const index_by_key indices[] = {work.parts_by_rank, work.listed_by_series, work.series_by_want};
    for (size_t i = 0; i < COUNT_OF(indices); i++) {
        free(indices[i].items);
        free(indices[i].starts);
    }
    free(work.listed);
    holder_choice_destroy(&work.chosen);
    want_patterns_destroy(&work.patterns);
    if (status != WSYNC_OK) {
        source_choice_destroy(self);
    }
    return status;
}

void source_choice_destroy(source_choice *self) {
    for (size_t i = 0; i < self->list_count; i++) {
        shared_list_destroy(&self->lists[i]);
    }
    free(self->lists);
    free(self->ranks);
    *self = (source_choice){0};
}
