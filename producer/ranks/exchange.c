/* The start of an update: two rounds in which the ranks compare what they publish, and more only if
 * they differ or their holdings have changed. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/identity.h"
#include "common/collective/link_deadline.h"
#include "common/protocol/shard_map_codec.h"
#include "producer/ranks/rank_group_parts.h"

/* The ranks take the maximum of each. That of a number's complement gives its minimum. */
enum {
    VOTE_VERSION,
    VOTE_NOT_VERSION,
    VOTE_PARTIAL,
    VOTE_WHOLE,
    VOTE_ADDS,
    VOTE_NOT_ADDS,
    VOTE_FP8,
    VOTE_NOT_FP8,
    VOTE_DIGEST,
    VOTE_CHANGED,
    VOTE_FAILED,
    VOTE_COUNT
};

/* ---- This rank's part ---- */

static bool is_as_described(const rank_group *self, const rank_header *header) {
    return self->is_described && self->manifest_id == header->manifest_id &&
           self->info.has_gpu == header->has_gpu &&
           (!header->has_gpu || memcmp(self->info.gpu, header->gpu, sizeof(header->gpu)) == 0);
}

static wsync_status describe(rank_group *self, const rank_header *header, wsync_error *error) {
    if (header->failure != NULL) {
        return error_copy(error, header->failure);
    }
    if (is_as_described(self, header)) {
        return WSYNC_OK;
    }
    self->is_described = false;
    self->has_shard_map = false;
    const manifest nothing = {0};
    TRY(shard_map_encode_holdings(header->held != NULL ? header->held : &nothing, &self->catalog,
                                  &self->regions, error));
    TRY(rank_group_advertised_endpoint(self, self->endpoint, error));
    self->info = (shard_map_rank_info){self->endpoint, identity_of_host(), header->has_gpu, {0}};
    memcpy(self->info.gpu, header->gpu, sizeof(header->gpu));
    self->manifest_id = header->manifest_id;
    self->is_described = true;
    return WSYNC_OK;
}

static wsync_status check_shard_map(const rank_group *self, wsync_error *error) {
    shard_map decoded = {0};
    wsync_status status = shard_map_decode(&decoded, blob_span(&self->shard_map), error);
    shard_map_destroy(&decoded);
    return status;
}

static wsync_status exchange_alone(rank_group *self, const rank_header *header, bool *changed,
                                   wsync_error *error) {
    TRY(describe(self, header, error));
    *changed = !self->has_shard_map;
    if (!*changed) {
        return WSYNC_OK;
    }
    self->shard_map.size = 0;
    TRY(shard_map_encode_header(1, &self->shard_map, error));
    TRY(shard_map_encode_rank(&self->info, NO_RANK, blob_span(&self->regions), &self->shard_map,
                              error));
    if (!blob_append(&self->shard_map, self->catalog.data, self->catalog.size)) {
        return error_no_memory(error);
    }
    return header->held != NULL && header->held->has_shards ? check_shard_map(self, error)
                                                            : WSYNC_OK;
}

/* ---- Exchanging holdings ---- */

typedef struct catalog_hash {
    uint64_t hash;
    uint64_t size;
} catalog_hash;

typedef struct part_sizes {
    uint64_t record;
    uint64_t catalog; /* 0 if the rank is like an earlier one */
} part_sizes;

typedef struct exchange {
    uint32_t like;
    blob record;
    blob sizes;        /* part_sizes, by rank */
    blob records;      /* by rank, each padded to the size of `record` */
    span used_catalog; /* that the shard map gives this rank */
} exchange;

static wsync_status find_like(rank_group *self, exchange *work, wsync_error *error) {
    catalog_hash own = {span_hash(blob_span(&self->catalog)), self->catalog.size};
    TRY(rank_group_resize(self, &self->scratch, (size_t)self->ranks * sizeof(own), error));
    TRY(rank_group_gather(self, &own, sizeof(own), self->scratch.data, error));
    const catalog_hash *hashes = (void *)self->scratch.data;
    work->like = NO_RANK;
    for (int32_t rank = 0; rank < self->rank && work->like == NO_RANK; rank++) {
        if (hashes[rank].hash == own.hash && hashes[rank].size == own.size) {
            work->like = (uint32_t)rank;
        }
    }
    return WSYNC_OK;
}

static wsync_status encode_own(rank_group *self, exchange *work, wsync_error *error) {
    wsync_error failure = WSYNC_ERROR_INIT;
    self->shard_map.size = 0;
    if (shard_map_encode_header((size_t)self->ranks, &self->shard_map, &failure) != WSYNC_OK ||
        shard_map_encode_rank(&self->info, work->like, blob_span(&self->regions), &work->record,
                              &failure) != WSYNC_OK) {
        rank_group_fail(self, &failure);
        return error_copy(error, &failure);
    }
    return WSYNC_OK;
}

/* Gives the size of all records and catalogs. */
static wsync_status gather_records(rank_group *self, exchange *work, uint64_t *total,
                                   wsync_error *error) {
    size_t ranks = (size_t)self->ranks;
    part_sizes own = {work->record.size, work->like == NO_RANK ? self->catalog.size : 0};
    TRY(rank_group_resize(self, &work->sizes, ranks * sizeof(own), error));
    TRY(rank_group_gather(self, &own, sizeof(own), work->sizes.data, error));
    const part_sizes *sizes = (void *)work->sizes.data;
    uint64_t longest = 0;
    *total = 0;
    for (size_t rank = 0; rank < ranks; rank++) {
        longest = LARGER(longest, SMALLER(sizes[rank].record, SHARD_MAP_MAX_BYTES));
        *total += SMALLER(sizes[rank].record, SHARD_MAP_MAX_BYTES) +
                  SMALLER(sizes[rank].catalog, SHARD_MAP_MAX_BYTES);
    }
    if (*total >= SHARD_MAP_MAX_BYTES || longest * ranks > SHARD_MAP_MAX_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the names and shapes of the producer's ranks take more than %d MiB",
                         (int)(SHARD_MAP_MAX_BYTES >> 20));
    }
    longest = LARGER(longest, own.record);
    TRY(rank_group_resize(self, &work->record, longest, error));
    memset(work->record.data + own.record, 0, longest - own.record);
    TRY(rank_group_resize(self, &work->records, longest * ranks, error));
    return rank_group_gather(self, work->record.data, longest, work->records.data, error);
}

/* Catalogs are few and large, so each is broadcast into its place rather than padded. */
static wsync_status assemble(rank_group *self, exchange *work, uint64_t total, wsync_error *error) {
    size_t start = self->shard_map.size;
    TRY(rank_group_resize(self, &self->shard_map, start + total, error));
    const part_sizes *sizes = (void *)work->sizes.data;
    char *next = self->shard_map.data + start;
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        memcpy(next, work->records.data + (size_t)rank * work->record.size, sizes[rank].record);
        next += sizes[rank].record;
        size_t size = sizes[rank].catalog;
        if (size == 0) {
            continue;
        }
        if (rank == self->rank) {
            memcpy(next, self->catalog.data, SMALLER(size, self->catalog.size));
        }
        if (rank == self->rank || (uint32_t)rank == work->like) {
            work->used_catalog = (span){next, size};
        }
        TRY(rank_group_spread(self, next, size, rank, error));
        next += size;
    }
    return WSYNC_OK;
}

static wsync_status exchange_holdings(rank_group *self, exchange *work, wsync_error *error) {
    uint64_t total = 0;
    TRY(find_like(self, work, error));
    TRY(encode_own(self, work, error));
    TRY(gather_records(self, work, &total, error));
    TRY(assemble(self, work, total, error));
    wsync_error outcome = WSYNC_ERROR_INIT;
    if (!span_equals(work->used_catalog, blob_span(&self->catalog))) {
        error_write(&outcome, WSYNC_ERR_CORRUPT,
                    "its names and shapes differ from rank %u's, but have the same hash",
                    work->like);
    } else if (self->rank == 0) {
        outcome.status = check_shard_map(self, &outcome);
    }
    TRY(rank_group_agree(self, &outcome, NULL, 0, error));
    return outcome.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &outcome);
}

static wsync_status renew_shard_map(rank_group *self, wsync_error *error) {
    self->has_shard_map = false;
    exchange work = {0};
    wsync_status status = exchange_holdings(self, &work, error);
    blob_destroy(&work.record);
    blob_destroy(&work.sizes);
    blob_destroy(&work.records);
    return status;
}

/* ---- Comparing headers ---- */

static wsync_status explain_failure(rank_group *self, wsync_error *outcome, wsync_error *error) {
    if (self->rank == 0 && outcome->status != WSYNC_OK) {
        error_add_context(outcome, "producer rank 0");
    }
    TRY(rank_group_agree(self, outcome, NULL, 0, error));
    return error_copy(error, outcome);
}

static wsync_status explain_difference(rank_group *self, const rank_header *header,
                                       wsync_error *error) {
    struct summary {
        int64_t version;
        int64_t partial;
    } own = {header->version, header->partial};
    TRY(rank_group_resize(self, &self->scratch, (size_t)self->ranks * sizeof(own), error));
    TRY(rank_group_gather(self, &own, sizeof(own), self->scratch.data, error));
    const struct summary *all = (void *)self->scratch.data;
    int other = 1;
    while (other < self->ranks - 1 && memcmp(&all[other], all, sizeof(own)) == 0) {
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

static wsync_status vote(rank_group *self, const rank_header *header, wsync_error *outcome,
                         int64_t *votes, wsync_error *error) {
    outcome->status = describe(self, header, outcome);
    votes[VOTE_VERSION] = header->version;
    votes[VOTE_NOT_VERSION] = ~header->version;
    votes[VOTE_PARTIAL] = header->partial;
    votes[VOTE_WHOLE] = !header->partial;
    votes[VOTE_ADDS] = header->adds;
    votes[VOTE_NOT_ADDS] = !header->adds;
    votes[VOTE_FP8] = (int64_t)span_hash(span_of_text(self->own->values.fp8));
    votes[VOTE_NOT_FP8] = ~votes[VOTE_FP8];
    votes[VOTE_DIGEST] = self->own->values.digest;
    votes[VOTE_CHANGED] = !self->has_shard_map;
    votes[VOTE_FAILED] = outcome->status != WSYNC_OK;
    link_begin_wait(&self->group->link, true);
    wsync_status status = rank_group_reduce(self, votes, VOTE_COUNT, WSYNC_MAX, error);
    link_begin_wait(&self->group->link, false);
    TRY(status);
    /* A rank that gave up waiting may have left its votes in the allreduce. A second, empty round
     * proves that every rank is still here. */
    return rank_group_spread(self, NULL, 0, 0, error);
}

static wsync_status gather_votes(rank_group *self, const rank_header *header, wsync_error *outcome,
                                 int64_t *votes, wsync_error *error) {
    if (self->group != NULL && link_check(&self->group->link, true, NULL) == WSYNC_OK) {
        /* If the vote fails within two pings, a rank had probably left before it began, and the
         * news had not arrived. That rank may be back, so form a new group and vote again. */
        int64_t news_due = clock_now() + 2 * link_ping_interval(&self->group->link);
        wsync_status status = vote(self, header, outcome, votes, error);
        if ((status != WSYNC_ERR_PEER && status != WSYNC_ERR_MISMATCH) || clock_now() > news_due) {
            return status;
        }
    }
    self->has_shard_map = false;
    TRY(rank_group_form(self, error));
    return vote(self, header, outcome, votes, error);
}

static wsync_status exchange_together(rank_group *self, const rank_header *header, bool *changed,
                                      wsync_error *error) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    int64_t votes[VOTE_COUNT] = {0};
    TRY(gather_votes(self, header, &outcome, votes, error));
    if (votes[VOTE_FAILED] != 0) {
        return explain_failure(self, &outcome, error);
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
            (int)self->rank, self->own->values.fp8);
    }
    self->wants_digests = votes[VOTE_DIGEST] != 0;
    *changed = votes[VOTE_CHANGED] != 0;
    return *changed ? renew_shard_map(self, error) : WSYNC_OK;
}

wsync_status rank_group_exchange(rank_group *self, const rank_header *header, span *encoded,
                                 bool *changed, wsync_error *error) {
    TRY((self->ranks == 1 ? exchange_alone : exchange_together)(self, header, changed, error));
    self->has_shard_map = true;
    *encoded = blob_span(&self->shard_map);
    return WSYNC_OK;
}

bool rank_group_wants_digests(const rank_group *self) {
    return self->wants_digests;
}
