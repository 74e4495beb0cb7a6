#include "producer/ranks/copies.h"

#include <stdlib.h>

#include "common/shard/partition.h"
#include "common/tensor/name_sample.h"
#include "producer/ranks/rank_update.h"

void copies_release(copies *self) {
    kept_plan_destroy(&self->plan);
    plan_runner_release(&self->plan_runner);
    free(self->own);
    *self = (copies){.plan_runner = self->plan_runner};
}

static const partition *partition_of(const shard_map *holders, uint32_t tensor) {
    return &holders->partitions->all[holders->partitions->of_tensor[tensor]];
}

static const cell *cell_of(const shard_map *holders, uint32_t tensor, uint32_t index) {
    return &holders->partitions->cells[partition_of(holders, tensor)->first_cell + index];
}

static wsync_status list_cell(wsync_producer *producer, uint32_t tensor, uint32_t index,
                              wsync_error *error) {
    copies *self = &producer->copies;
    const partitions *divided = producer->rank_update.holders.partitions;
    const cell *shared = cell_of(&producer->rank_update.holders, tensor, index);
    self->exist |= shared->holder_count > 1;
    for (uint32_t i = 0; shared->holder_count > 1 && i < shared->holder_count; i++) {
        const cell_holder *holder = &divided->holders[shared->first_holder + i];
        uint32_t entry = divided->mentions[divided->first_mention[tensor] + holder->mention].entry;
        if (holder->rank != (uint32_t)producer->resources.values.rank) {
            continue;
        }
        if (!array_reserve(&self->own, &self->capacity, self->count + 1, sizeof(shared_region))) {
            return error_no_memory(error);
        }
        self->own[self->count++] =
            (shared_region){tensor, index, entry, i == 0 ? 1 - (int64_t)shared->holder_count : 1};
    }
    return WSYNC_OK;
}

static wsync_status list_shared(wsync_producer *producer, wsync_error *error) {
    copies *self = &producer->copies;
    const shard_map *holders = &producer->rank_update.holders;
    if (self->shard_map_id == producer->rank_update.shard_map_id) {
        return WSYNC_OK;
    }
    self->shard_map_id = self->count = 0;
    self->exist = self->plan.is_built = false;
    for (uint32_t tensor = 0; tensor < holders->tensors.count; tensor++) {
        for (uint32_t i = 0; i < partition_of(holders, tensor)->cell_count; i++) {
            TRY(list_cell(producer, tensor, i, error));
        }
    }
    self->shard_map_id = producer->rank_update.shard_map_id;
    return WSYNC_OK;
}

/* ---- This rank's digests ---- */

typedef struct planning {
    const source *listed;
    uint32_t *entries; /* for each of the caller's views: in `sent`, or NO_TENSOR to pass over it */
    plan *built;
} planning;

/* The digest is of the values as they are sent, since the ranks may hold them as different dtypes.
 * FP8 values and their scales are equal if the floats are. */
static wsync_status plan_view(void *context, uint32_t index, byte_range range, wsync_error *error) {
    const planning *job = context;
    const wsync_view *view = &job->listed->list.views[index];
    uint32_t entry = job->entries[index];
    if (entry == NO_TENSOR) {
        return WSYNC_OK;
    }
    plan_copy copy = {.tensors = &job->listed->list.described,
                      .tensor = index,
                      .device = view->device,
                      .source = plan_side_of_view(view),
                      .target = {.dtype = source_quantizes(job->listed, entry)
                                              ? WSYNC_FLOAT32
                                              : job->listed->sent.entries[entry].dtype},
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = entry};
    return plan_add(job->built, &copy, range, error);
}

/* `is_shared` is zeroed, with room for each entry. */
static void choose_views(const copies *self, const source *listed, bool *is_shared,
                         uint32_t *entries) {
    for (size_t i = 0; i < self->count; i++) {
        is_shared[listed->sent.entries[self->own[i].entry].holder] = true;
    }
    for (uint32_t index = 0, entry = 0; index < listed->list.described.count; index++) {
        entries[index] = is_shared[entry] ? entry : NO_TENSOR;
        entry += source_quantizes(listed, entry) ? 2 : 1;
    }
}

static wsync_status plan_digests(copies *self, const source *listed, wsync_error *error) {
    bool *is_shared = calloc(listed->sent.count, sizeof(bool));
    planning job = {listed, calloc(listed->sent.count, sizeof(uint32_t)), &self->plan.plan};
    bool has_room = is_shared != NULL && job.entries != NULL;
    if (has_room) {
        choose_views(self, listed, is_shared, job.entries);
    }
    self->plan.is_built = false;
    self->planned_source = listed->id;
    wsync_status status = has_room
                              ? plan_runner_keep(&self->plan_runner, &self->plan, NULL,
                                                 &listed->list.described, plan_view, &job, error)
                              : error_no_memory(error);
    free(is_shared);
    free(job.entries);
    return status;
}

static wsync_status take_digests(wsync_producer *producer, wsync_error *error) {
    copies *self = &producer->copies;
    const source *listed = producer->update.listed;
    TRY(plan_runner_use(&self->plan_runner, producer->resources.gpu,
                        producer->update.options.stream, error));
    digests_reset(&self->plan_runner.digests);
    TRY(digests_extend(&self->plan_runner.digests, listed->sent.count, error));
    if (!self->plan.is_built || self->planned_source != listed->id) {
        TRY(plan_digests(self, listed, error));
    }
    TRY(plan_runner_replay(&self->plan_runner, &self->plan, NULL, 0, error));
    TRY(plan_runner_fetch_digests(&self->plan_runner, error));
    return plan_runner_drain(&self->plan_runner, error);
}

/* ---- Comparing them ---- */

/* Mixed with the region's place, so that the differences of two regions do not cancel. */
static uint64_t mark_of(const wsync_producer *producer, const shared_region *part) {
    uint32_t holder = producer->update.listed->sent.entries[part->entry].holder;
    return hash_mix(producer->copies.plan_runner.digests.sums[holder] +
                    hash_mix((uint64_t)part->tensor << 32 | part->cell));
}

/* Over the holders of a region these add up to 0, if its copies are equal. */
static void add_term(const wsync_producer *producer, const shared_region *part, int64_t *sum) {
    *sum = (int64_t)((uint64_t)*sum + mark_of(producer, part) * (uint64_t)part->weight);
}

static wsync_status add_up(wsync_producer *producer, int64_t *sums, size_t count,
                           wsync_error *error) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    return rank_group_agree(producer->rank_group, &outcome, sums, count, error);
}

static uint32_t first_nonzero(const int64_t *sums, size_t count) {
    uint32_t index = 0;
    while (index + 1 < count && sums[index] == 0) {
        index++;
    }
    return index;
}

/* Narrows it down to a tensor, a region and two ranks. `sums` is zeroed, with room for each tensor
 * and then each rank; `cells` too, for each cell. */
static wsync_status name_difference(wsync_producer *producer, int64_t *sums, int64_t *cells,
                                    wsync_error *error) {
    const shard_map *holders = &producer->rank_update.holders;
    const shared_region *own = producer->copies.own;
    size_t count = producer->copies.count;
    for (size_t i = 0; i < count; i++) {
        add_term(producer, &own[i], &sums[own[i].tensor]);
    }
    TRY(add_up(producer, sums, holders->tensors.count, error));
    uint32_t tensor = first_nonzero(sums, holders->tensors.count);
    name_sample others = {0};
    for (uint32_t i = tensor + 1; i < holders->tensors.count; i++) {
        if (sums[i] != 0) {
            name_sample_add(&others, manifest_name(&holders->tensors, i));
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (own[i].tensor == tensor) {
            add_term(producer, &own[i], &cells[own[i].cell]);
        }
    }
    TRY(add_up(producer, cells, partition_of(holders, tensor)->cell_count, error));
    uint32_t index = first_nonzero(cells, partition_of(holders, tensor)->cell_count);
    int64_t *marks = sums + holders->tensors.count;
    for (size_t i = 0; i < count; i++) {
        if (own[i].tensor == tensor && own[i].cell == index) {
            marks[producer->resources.values.rank] = (int64_t)mark_of(producer, &own[i]);
        }
    }
    TRY(add_up(producer, marks, holders->rank_count, error));
    const cell *shared = cell_of(holders, tensor, index);
    const cell_holder *first = &holders->partitions->holders[shared->first_holder];
    const cell_holder *other = first + 1;
    while (other + 1 < first + shared->holder_count && marks[other->rank] == marks[first->rank]) {
        other++;
    }
    rank_update_end_together(producer);
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "producer ranks %u and %u hold different values for %.300s %s%s%s; if they "
                     "are parts of one tensor, publish them as shards, and otherwise give each a "
                     "name of its own or publish it from one rank only",
                     first->rank, other->rank, manifest_name(&holders->tensors, tensor),
                     region_describe(shared->part).text,
                     others.count > 0 ? ", and ranks also differ in " : "",
                     name_sample_text(&others).text);
}

static wsync_status explain(wsync_producer *producer, wsync_error *error) {
    const shard_map *holders = &producer->rank_update.holders;
    int64_t *sums = calloc(holders->tensors.count + holders->rank_count, sizeof(*sums));
    int64_t *cells = calloc(holders->partitions->cell_count, sizeof(*cells));
    wsync_status status = sums != NULL && cells != NULL
                              ? name_difference(producer, sums, cells, error)
                              : error_no_memory(error);
    free(sums);
    free(cells);
    return status;
}

wsync_status copies_compare(wsync_producer *producer, wsync_error *error) {
    copies *self = &producer->copies;
    /* A catch-up sends again what has been compared. */
    if (producer->resources.values.world_size == 1 || producer->offer_policy.catches_up ||
        !rank_group_wants_digests(producer->rank_group)) {
        return WSYNC_OK;
    }
    TRY(list_shared(producer, error));
    if (!self->exist) {
        return WSYNC_OK;
    }
    device_trace_begin("weightsync compare");
    wsync_status status = self->count > 0 ? take_digests(producer, error) : WSYNC_OK;
    device_trace_end();
    if (status != WSYNC_OK) {
        plan_runner_drain_after_failure(&self->plan_runner);
        return status;
    }
    int64_t sum = 0;
    for (size_t i = 0; i < self->count; i++) {
        add_term(producer, &self->own[i], &sum);
    }
    TRY(add_up(producer, &sum, 1, error));
    return sum == 0 ? WSYNC_OK : explain(producer, error);
}
