#include "producer/send/duplicates.h"

#include <stdlib.h>

#include "common/shard/partition.h"
#include "common/tensor/name_sample.h"

void duplicates_release(duplicates *self) {
    kept_plan_destroy(&self->plan);
    plan_runner_release(&self->runner);
    free(self->own);
    free(self->is_duplicate);
    *self = (duplicates){.runner = self->runner};
}

static const partition *partition_of(const shard_map *map, uint32_t tensor) {
    return &map->partitions->all[map->partitions->of_tensor[tensor]];
}

static const cell *cell_of(const shard_map *map, uint32_t tensor, uint32_t index) {
    return &map->partitions->cells[partition_of(map, tensor)->first_cell + index];
}

/* A cell that this rank holds, and others too. */
typedef struct own_cell {
    uint32_t index; /* in its partition */
    uint32_t reference;
    int64_t weight;
} own_cell;

/* They are found once for each partition, since that may have many tensors and many ranks. */
typedef struct own_cells {
    own_cell *all;
    size_t count;
    size_t capacity;
    size_t *starts; /* of each partition's, and then their count */
} own_cells;

static bool find_cells(duplicates *self, own_cells *found, const rank_update *ranks,
                       size_t number) {
    const partitions *divided = ranks->map.partitions;
    for (uint32_t index = 0; index < divided->all[number].cell_count; index++) {
        const cell *shared = &divided->cells[divided->all[number].first_cell + index];
        self->exist |= shared->holder_count > 1;
        for (uint32_t i = 0; shared->holder_count > 1 && i < shared->holder_count; i++) {
            const cell_holder *copy = &divided->holders[shared->first_holder + i];
            if (copy->rank != (uint32_t)ranks->own->values.rank) {
                continue;
            }
            if (!array_reserve(&found->all, &found->capacity, found->count + 1, sizeof(own_cell))) {
                return false;
            }
            found->all[found->count++] =
                (own_cell){index, copy->reference, i == 0 ? 1 - (int64_t)shared->holder_count : 1};
        }
    }
    found->starts[number + 1] = found->count;
    return true;
}

static bool add_tensor(duplicates *self, const tensor_list *list, const partitions *divided,
                       const own_cells *found, uint32_t tensor) {
    const size_t *starts = &found->starts[divided->of_tensor[tensor]];
    for (size_t i = starts[0]; i < starts[1]; i++) {
        if (!array_reserve(&self->own, &self->capacity, self->count + 1, sizeof(duplicate))) {
            return false;
        }
        own_cell held = found->all[i];
        uint32_t entry =
            divided->references[divided->first_reference[tensor] + held.reference].entry;
        uint32_t original = list->sent.entries[entry].original;
        /* FP8 scales need no digest: they are equal if the floats are. */
        self->is_duplicate[original] = original == 0 || !tensor_list_quantizes(list, original - 1);
        self->own[self->count++] = (duplicate){tensor, held.index, original, held.weight};
    }
    return true;
}

static wsync_status find_all(duplicates *self, const tensor_list *list, const rank_update *ranks,
                             wsync_error *error) {
    const partitions *divided = ranks->map.partitions;
    self->map_id = self->count = 0;
    self->exist = self->plan.is_built = false;
    free(self->is_duplicate);
    self->is_duplicate = calloc(list->sent.count + 1, sizeof(bool));
    own_cells found = {.starts = calloc(divided->count + 1, sizeof(size_t))};
    bool has_room = self->is_duplicate != NULL && found.starts != NULL &&
                    array_reserve(&found.all, &found.capacity, 1, sizeof(own_cell));
    for (size_t number = 0; has_room && number < divided->count; number++) {
        has_room = find_cells(self, &found, ranks, number);
    }
    for (uint32_t tensor = 0; has_room && tensor < ranks->map.tensors.count; tensor++) {
        has_room = add_tensor(self, list, divided, &found, tensor);
    }
    free(found.all);
    free(found.starts);
    self->map_id = has_room ? ranks->map_id : 0;
    return has_room ? WSYNC_OK : error_no_memory(error);
}

wsync_status duplicates_prepare(duplicates *self, const tensor_list *list, const rank_update *ranks,
                                bool are_wanted, wsync_error *error) {
    TRY(are_wanted && self->map_id != ranks->map_id ? find_all(self, list, ranks, error)
                                                    : WSYNC_OK);
    self->are_compared = are_wanted && self->exist;
    digests_reset(&self->runner.digests);
    return digests_extend(&self->runner.digests, self->are_compared ? list->sent.count : 0, error);
}

/* ---- This rank's digests ---- */

typedef struct planning {
    const tensor_list *list;
    const bool *is_duplicate;
    plan *into;
} planning;

/* The digest is of the values as they are sent, since the ranks may hold them as different dtypes.
 * That of a quantised tensor is of its floats. */
static wsync_status plan_entry(void *context, uint32_t entry, byte_range range,
                               wsync_error *error) {
    (void)range;
    const planning *job = context;
    const tensor_list *list = job->list;
    if (!job->is_duplicate[entry]) {
        return WSYNC_OK;
    }
    plan_copy copy = {.tensors = &list->given.described,
                      .tensor = list->origins[entry].view,
                      .device = list->views[entry].device,
                      .source = plan_side_of_view(&list->views[entry]),
                      .target = {.dtype = tensor_list_quantizes(list, entry)
                                              ? WSYNC_FLOAT32
                                              : list->sent.entries[entry].dtype},
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = entry};
    return plan_add(job->into, &copy, payload_range_of(&copy.tensors->entries[copy.tensor]), error);
}

wsync_status duplicates_add(duplicates *self, const tensor_list *list, uint32_t entry,
                            wsync_error *error) {
    if (!self->are_compared || !self->is_duplicate[entry]) {
        return WSYNC_OK;
    }
    planning job = {list, self->is_duplicate, plan_runner_start_once(&self->runner, NULL)};
    TRY(plan_entry(&job, entry, (byte_range){0}, error));
    return plan_runner_run_once(&self->runner, NULL, 0, error);
}

static wsync_status take_digests(duplicates *self, const tensor_list *list, wsync_error *error) {
    if (list->has_data && (!self->plan.is_built || self->planned_list != list->id)) {
        self->planned_list = list->id;
        TRY(plan_runner_keep(&self->runner, &self->plan, NULL, &list->sent, plan_entry,
                             &(planning){list, self->is_duplicate, &self->plan.plan}, error));
    }
    TRY(list->has_data ? plan_runner_replay(&self->runner, &self->plan, NULL, 0, error) : WSYNC_OK);
    TRY(plan_runner_fetch_digests(&self->runner, error));
    return plan_runner_drain(&self->runner, error);
}

/* ---- Comparing them ---- */

/* The digest is mixed with the region's place, so that two regions' differences do not cancel. */
static uint64_t hash_of(const duplicates *self, const duplicate *part) {
    return hash_mix(self->runner.digests.sums[part->original] +
                    hash_mix((uint64_t)part->tensor << 32 | part->cell));
}

/* Over the copies of a region these add up to 0, if the copies are equal. */
static void add_term(const duplicates *self, const duplicate *part, int64_t *sum) {
    *sum = (int64_t)((uint64_t)*sum + hash_of(self, part) * (uint64_t)part->weight);
}

static wsync_status add_up(rank_update *ranks, int64_t *sums, size_t count, wsync_error *error) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    return rank_group_agree(&ranks->group, &outcome, sums, count, error);
}

static uint32_t first_nonzero(const int64_t *sums, size_t count) {
    uint32_t index = 0;
    while (index + 1 < count && sums[index] == 0) {
        index++;
    }
    return index;
}

/* Narrows the difference down to a tensor, a region and two ranks. `sums` is zeroed, with room for
 * each tensor and then each rank; `cells` too, for each cell. */
static wsync_status name_difference(const duplicates *self, rank_update *ranks, int64_t *sums,
                                    int64_t *cells, wsync_error *error) {
    const shard_map *map = &ranks->map;
    const duplicate *own = self->own;
    size_t count = self->count;
    for (size_t i = 0; i < count; i++) {
        add_term(self, &own[i], &sums[own[i].tensor]);
    }
    TRY(add_up(ranks, sums, map->tensors.count, error));
    uint32_t tensor = first_nonzero(sums, map->tensors.count);
    name_sample others = {0};
    for (uint32_t i = tensor + 1; i < map->tensors.count; i++) {
        if (sums[i] != 0) {
            name_sample_add(&others, manifest_name(&map->tensors, i));
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (own[i].tensor == tensor) {
            add_term(self, &own[i], &cells[own[i].cell]);
        }
    }
    TRY(add_up(ranks, cells, partition_of(map, tensor)->cell_count, error));
    uint32_t index = first_nonzero(cells, partition_of(map, tensor)->cell_count);
    int64_t *hashes = sums + map->tensors.count;
    for (size_t i = 0; i < count; i++) {
        if (own[i].tensor == tensor && own[i].cell == index) {
            hashes[ranks->own->values.rank] = (int64_t)hash_of(self, &own[i]);
        }
    }
    TRY(add_up(ranks, hashes, map->rank_count, error));
    const cell *shared = cell_of(map, tensor, index);
    const cell_holder *first = &map->partitions->holders[shared->first_holder];
    const cell_holder *other = first + 1;
    while (other + 1 < first + shared->holder_count && hashes[other->rank] == hashes[first->rank]) {
        other++;
    }
    rank_update_fail_together(ranks);
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "producer ranks %u and %u hold different values for %.300s %s%s%s; if they "
                     "are parts of one tensor, publish them as shards, and otherwise give each a "
                     "name of its own or publish it from one rank only",
                     first->rank, other->rank, manifest_name(&map->tensors, tensor),
                     region_describe(shared->part).text,
                     others.count > 0 ? ", and ranks also differ in " : "",
                     name_sample_text(&others).text);
}

wsync_status duplicates_compare(duplicates *self, const tensor_list *list, rank_update *ranks,
                                wsync_error *error) {
    if (!self->are_compared) {
        return WSYNC_OK;
    }
    device_trace_begin("weightsync compare");
    wsync_status status = self->count > 0 ? take_digests(self, list, error) : WSYNC_OK;
    device_trace_end();
    TRY(status);
    int64_t sum = 0;
    for (size_t i = 0; i < self->count; i++) {
        add_term(self, &self->own[i], &sum);
    }
    TRY(add_up(ranks, &sum, 1, error));
    if (sum == 0) {
        return WSYNC_OK;
    }
    const shard_map *map = &ranks->map;
    int64_t *sums = calloc(map->tensors.count + map->rank_count, sizeof(*sums));
    int64_t *cells = calloc(map->partitions->cell_count, sizeof(*cells));
    status = sums != NULL && cells != NULL ? name_difference(self, ranks, sums, cells, error)
                                           : error_no_memory(error);
    free(sums);
    free(cells);
    return status;
}
