#include "producer/ranks/exchange.h"

#include <inttypes.h>

#include "common/base/identity.h"
#include "common/protocol/shard_map_codec.h"
#include "producer/ranks/endpoints.h"

/* The ranks take the maximum of each. That of a number's complement gives its minimum. */
enum {
    VOTE_VERSION,
    VOTE_NOT_VERSION,
    VOTE_PARTIAL,
    VOTE_WHOLE,
    VOTE_ADDS,
    VOTE_NOT_ADDS,
    VOTE_MEETS,
    VOTE_NOT_MEETS,
    VOTE_FP8,
    VOTE_NOT_FP8,
    VOTE_DIGEST,
    VOTE_CHANGED,
    VOTE_FAILED,
    VOTE_COUNT
};

/* ---- This rank's part ---- */

static bool is_as_described(const rank_exchange *self, const rank_header *header) {
    return self->is_described && self->manifest_id == header->manifest_id &&
           self->info.has_gpu == header->has_gpu &&
           (!header->has_gpu || memcmp(self->info.gpu, header->gpu, sizeof(header->gpu)) == 0);
}

static wsync_status describe(rank_exchange *self, const rank_header *header, wsync_error *error) {
    if (header->failure != NULL) {
        return error_copy(error, header->failure);
    }
    if (header->only_meets || is_as_described(self, header)) {
        return WSYNC_OK;
    }
    self->is_described = false;
    self->has_shard_map = false;
    const manifest nothing = {0};
    TRY(shard_map_encode_holdings(header->held != NULL ? header->held : &nothing, &self->name_list,
                                  &self->regions, error));
    TRY(rank_endpoint_advertised(self->group->join.own, self->endpoint, error));
    self->info = (shard_map_rank_info){self->endpoint, identity_of_host(), header->has_gpu, {0}};
    memcpy(self->info.gpu, header->gpu, sizeof(header->gpu));
    self->manifest_id = header->manifest_id;
    self->is_described = true;
    return WSYNC_OK;
}

static wsync_status check_shard_map(const rank_exchange *self, wsync_error *error) {
    shard_map decoded = {0};
    wsync_status status = shard_map_decode(&decoded, blob_span(&self->shard_map), error);
    shard_map_destroy(&decoded);
    return status;
}

/* ---- Exchanging holdings ---- */

typedef struct name_list_hash {
    uint64_t hash;
    uint64_t size;
} name_list_hash;

typedef struct part_sizes {
    uint64_t record;
    uint64_t name_list; /* 0 if the rank is like an earlier one */
} part_sizes;

typedef struct holdings_work {
    uint32_t like;
    blob record;
    blob sizes;          /* part_sizes, by rank */
    blob records;        /* by rank, each padded to the size of `record` */
    span used_name_list; /* that the shard map gives this rank */
} holdings_work;

static wsync_status find_like(rank_exchange *self, holdings_work *work, wsync_error *error) {
    name_list_hash own = {span_hash(blob_span(&self->name_list)), self->name_list.size};
    TRY(rank_group_resize(self->group, &self->scratch, (size_t)self->group->ranks * sizeof(own),
                          error));
    TRY(rank_group_gather(self->group, &own, sizeof(own), self->scratch.data, error));
    const name_list_hash *hashes = (void *)self->scratch.data;
    work->like = NO_RANK;
    for (int32_t rank = 0; rank < self->group->rank && work->like == NO_RANK; rank++) {
        if (hashes[rank].hash == own.hash && hashes[rank].size == own.size) {
            work->like = (uint32_t)rank;
        }
    }
    return WSYNC_OK;
}

static wsync_status encode_own(rank_exchange *self, holdings_work *work, wsync_error *error) {
    wsync_error failure = WSYNC_ERROR_INIT;
    self->shard_map.size = 0;
    if (shard_map_encode_header((size_t)self->group->ranks, &self->shard_map, &failure) !=
            WSYNC_OK ||
        shard_map_encode_rank(&self->info, work->like, blob_span(&self->regions), &work->record,
                              &failure) != WSYNC_OK) {
        rank_group_fail(self->group, &failure);
        return error_copy(error, &failure);
    }
    return WSYNC_OK;
}

/* Gives the size of all records and name lists. */
static wsync_status gather_records(rank_exchange *self, holdings_work *work, uint64_t *total,
                                   wsync_error *error) {
    size_t ranks = (size_t)self->group->ranks;
    part_sizes own = {work->record.size, work->like == NO_RANK ? self->name_list.size : 0};
    TRY(rank_group_resize(self->group, &work->sizes, ranks * sizeof(own), error));
    TRY(rank_group_gather(self->group, &own, sizeof(own), work->sizes.data, error));
    const part_sizes *sizes = (void *)work->sizes.data;
    uint64_t longest = 0;
    *total = 0;
    for (size_t rank = 0; rank < ranks; rank++) {
        longest = LARGER(longest, SMALLER(sizes[rank].record, SHARD_MAP_MAX_BYTES));
        *total += SMALLER(sizes[rank].record, SHARD_MAP_MAX_BYTES) +
                  SMALLER(sizes[rank].name_list, SHARD_MAP_MAX_BYTES);
    }
    if (*total >= SHARD_MAP_MAX_BYTES || longest * ranks > SHARD_MAP_MAX_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the names and shapes of the producer's ranks take more than %d MiB",
                         (int)(SHARD_MAP_MAX_BYTES >> 20));
    }
    longest = LARGER(longest, own.record);
    TRY(rank_group_resize(self->group, &work->record, longest, error));
    memset(work->record.data + own.record, 0, longest - own.record);
    TRY(rank_group_resize(self->group, &work->records, longest * ranks, error));
    return rank_group_gather(self->group, work->record.data, longest, work->records.data, error);
}

/* Name lists are few and large, so each is broadcast into its place rather than padded. */
static wsync_status assemble(rank_exchange *self, holdings_work *work, uint64_t total,
                             wsync_error *error) {
    size_t start = self->shard_map.size;
    TRY(rank_group_resize(self->group, &self->shard_map, start + total, error));
    const part_sizes *sizes = (void *)work->sizes.data;
    char *next = self->shard_map.data + start;
    for (int32_t rank = 0; rank < self->group->ranks; rank++) {
        memcpy(next, work->records.data + (size_t)rank * work->record.size, sizes[rank].record);
        next += sizes[rank].record;
        size_t size = sizes[rank].name_list;
        if (size == 0) {
            continue;
        }
        if (rank == self->group->rank) {
            memcpy(next, self->name_list.data, SMALLER(size, self->name_list.size));
        }
        if (rank == self->group->rank || (uint32_t)rank == work->like) {
            work->used_name_list = (span){next, size};
        }
        TRY(rank_group_spread(self->group, next, size, rank, error));
        next += size;
    }
    return WSYNC_OK;
}

static wsync_status exchange_holdings(rank_exchange *self, holdings_work *work,
                                      wsync_error *error) {
    uint64_t total = 0;
    TRY(find_like(self, work, error));
    TRY(encode_own(self, work, error));
    TRY(gather_records(self, work, &total, error));
    TRY(assemble(self, work, total, error));
    wsync_error outcome = WSYNC_ERROR_INIT;
    if (!span_equals(work->used_name_list, blob_span(&self->name_list))) {
        error_write(&outcome, WSYNC_ERR_CORRUPT,
                    "its names and shapes differ from rank %u's, but have the same hash",
                    work->like);
    } else if (self->group->rank == 0) {
        outcome.status = check_shard_map(self, &outcome);
    }
    TRY(rank_group_agree(self->group, &outcome, NULL, 0, error));
    return outcome.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &outcome);
}

static wsync_status renew_shard_map(rank_exchange *self, wsync_error *error) {
    self->has_shard_map = false;
    holdings_work work = {0};
    wsync_status status = exchange_holdings(self, &work, error);
    blob_destroy(&work.record);
    blob_destroy(&work.sizes);
    blob_destroy(&work.records);
    return status;
}

/* ---- Comparing headers ---- */

static wsync_status explain_failure(rank_exchange *self, wsync_error *outcome, wsync_error *error) {
    if (self->group->rank == 0 && self->group->ranks > 1 && outcome->status != WSYNC_OK) {
        error_add_context(outcome, "producer rank 0");
    }
    TRY(rank_group_agree(self->group, outcome, NULL, 0, error));
    return error_copy(error, outcome);
}

static wsync_status explain_difference(rank_exchange *self, const rank_header *header,
                                       wsync_error *error) {
    struct summary {
        int64_t version;
        int64_t partial;
    } own = {header->version, header->partial};
    TRY(rank_group_resize(self->group, &self->scratch, (size_t)self->group->ranks * sizeof(own),
                          error));
    TRY(rank_group_gather(self->group, &own, sizeof(own), self->scratch.data, error));
    const struct summary *all = (void *)self->scratch.data;
    int other = 1;
    while (other < self->group->ranks - 1 && memcmp(&all[other], all, sizeof(own)) == 0) {
        other++;
    }
    const char *const extents[] = {"", " as a partial update"};
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "producer rank 0 publishes version %" PRId64
                     "%s, but rank %d publishes version %" PRId64
                     "%s; all ranks must publish the same",
                     all->version, extents[all->partial != 0], other, all[other].version,
                     extents[all[other].partial != 0]);
}

typedef struct voting {
    rank_exchange *exchange;
    const rank_header *header;
    wsync_error outcome;
    int64_t votes[VOTE_COUNT];
} voting;

static wsync_status vote(void *context, wsync_error *error) {
    voting *job = context;
    rank_exchange *self = job->exchange;
    const rank_header *header = job->header;
    int64_t *votes = job->votes;
    job->outcome.status = describe(self, header, &job->outcome);
    self->has_shard_map = self->has_shard_map && self->formed == self->group->formed;
    self->formed = self->group->formed;
    votes[VOTE_VERSION] = header->version;
    votes[VOTE_NOT_VERSION] = ~header->version;
    votes[VOTE_PARTIAL] = header->partial;
    votes[VOTE_WHOLE] = !header->partial;
    votes[VOTE_ADDS] = header->adds;
    votes[VOTE_NOT_ADDS] = !header->adds;
    votes[VOTE_MEETS] = header->only_meets;
    votes[VOTE_NOT_MEETS] = !header->only_meets;
    votes[VOTE_FP8] = (int64_t)span_hash(span_of_text(self->group->join.own->values.fp8));
    votes[VOTE_NOT_FP8] = ~votes[VOTE_FP8];
    votes[VOTE_DIGEST] = self->group->join.own->values.digest;
    votes[VOTE_CHANGED] = !self->has_shard_map;
    votes[VOTE_FAILED] = job->outcome.status != WSYNC_OK;
    TRY(rank_group_reduce(self->group, votes, VOTE_COUNT, WSYNC_MAX, error));
    /* A rank that gave up waiting may have left its votes in the allreduce. A second, empty round
     * proves that every rank is still here. */
    rank_group_begin_wait(self->group);
    return rank_group_spread(self->group, NULL, 0, 0, error);
}

static wsync_status compare_headers(rank_exchange *self, const rank_header *header, bool *changed,
                                    wsync_error *error) {
    voting job = {self, header, WSYNC_ERROR_INIT, {0}};
    const int64_t *votes = job.votes;
    /* An agreement ends with its group. In a new group the other ranks may have gone on to a later
     * publish of the same version, and consumers would get a mix of the two. */
    TRY(rank_group_arrive(self->group, !header->is_agreed, vote, &job, error));
    if (votes[VOTE_FAILED] != 0) {
        return explain_failure(self, &job.outcome, error);
    }
    if (votes[VOTE_MEETS] != 0) {
        return votes[VOTE_NOT_MEETS] == 0
                   ? WSYNC_OK
                   : error_set(error, WSYNC_ERR_MISMATCH,
                               "some producer ranks compute their tensors together, as to merge a "
                               "LoRA, and others do not; give every rank the same kind of source");
    }
    if (votes[VOTE_VERSION] != ~votes[VOTE_NOT_VERSION] ||
        votes[VOTE_PARTIAL] == votes[VOTE_WHOLE]) {
        return explain_difference(self, header, error);
    }
    if (votes[VOTE_ADDS] == votes[VOTE_NOT_ADDS]) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "some producer ranks give their tensors one at a time, and others all at "
                         "once; if one rank has an iterator or a transform, give every rank one");
    }
    if (votes[VOTE_FP8] != ~votes[VOTE_NOT_FP8]) {
        return error_set(
            error, WSYNC_ERR_MISMATCH,
            "the producer's ranks must have the same fp8 setting; rank %d has \"%.300s\"",
            (int)self->group->rank, self->group->join.own->values.fp8);
    }
    self->wants_digests = votes[VOTE_DIGEST] != 0;
    *changed = votes[VOTE_CHANGED] != 0;
    return *changed ? renew_shard_map(self, error) : WSYNC_OK;
}

wsync_status rank_exchange_run(rank_exchange *self, const rank_header *header, span *encoded,
                               bool *changed, wsync_error *error) {
    TRY(compare_headers(self, header, changed, error));
    self->has_shard_map = true;
    *encoded = blob_span(&self->shard_map);
    return WSYNC_OK;
}

wsync_status rank_exchange_meet(rank_exchange *self, wsync_error *error) {
    bool changed = false;
    return compare_headers(self, &(rank_header){.only_meets = true}, &changed, error);
}

void rank_exchange_destroy(rank_exchange *self) {
    blob_destroy(&self->name_list);
    blob_destroy(&self->regions);
    blob_destroy(&self->shard_map);
    blob_destroy(&self->scratch);
}
