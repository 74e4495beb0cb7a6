#include "producer/ranks/rank_update.h"

#include "common/control/codec.h"
#include "common/protocol/shard_map_codec.h"
#include "producer/ranks/report_codec.h"

/* A consumer list is one of these with `epoch` and `update`, and then one for each consumer. */
typedef struct consumer_list_item {
    uint64_t epoch;
    uint64_t update;
    uint64_t consumer;
    span sources;
} consumer_list_item;

static const codec_field item_fields[] = {
    CODEC_FIELD(consumer_list_item, epoch, CODEC_UINT),
    CODEC_FIELD(consumer_list_item, update, CODEC_UINT),
    CODEC_FIELD(consumer_list_item, consumer, CODEC_UINT),
    CODEC_FIELD(consumer_list_item, sources, CODEC_BYTES),
};
static const codec_schema item_schema = {item_fields, COUNT_OF(item_fields)};

void rank_update_init(rank_update *self, resources *own) {
    self->own = own;
    self->exchange.group = &self->group;
    rank_group_init(&self->group, own);
}

void rank_update_destroy(rank_update *self) {
    rank_group_destroy(&self->group);
    rank_exchange_destroy(&self->exchange);
    shard_map_destroy(&self->map);
    blob_destroy(&self->consumers);
    blob_destroy(&self->readers);
    blob_destroy(&self->scratch);
}

wsync_status rank_update_exchange(rank_update *self, rank_header header, uint64_t fresh_id,
                                  wsync_error *failure) {
    bool is_alone = self->own->values.world_size == 1;
    if (is_alone && (failure->status != WSYNC_OK || !header.held->has_shards)) {
        self->encoded_map = (span){0};
        return failure->status;
    }
    wsync_error own = *failure;
    gpu_uuid uuid = {0};
    header.has_gpu = self->own->gpu != WSYNC_CPU;
    if (own.status == WSYNC_OK && header.has_gpu) {
        own.status = device_gpus()->describe(self->own->gpu, &uuid, NULL, 0, &own);
    }
    memcpy(header.gpu, uuid.bytes, sizeof(header.gpu));
    header.failure = own.status != WSYNC_OK ? &own : NULL;
    bool changed = false;
    wsync_status status =
        rank_exchange_run(&self->exchange, &header, &self->encoded_map, &changed, failure);
    TRY(own.status != WSYNC_OK ? error_copy(failure, &own) : status);
    self->expected = is_alone ? RANKS_EXPECT_NOTHING : RANKS_EXPECT_PROGRESS;
    self->adds = header.adds;
    if (changed || self->map_id == 0) {
        self->map_id = 0;
        TRY(shard_map_decode(&self->map, self->encoded_map, failure));
        self->map_id = fresh_id;
    }
    return WSYNC_OK;
}

/* With the lock held. */
static wsync_status write_consumer_list(const producer_machine *machine, blob *out,
                                        wsync_error *error) {
    consumer_list_item head = {.epoch = machine->epoch, .update = machine->offer.update};
    TRY(codec_encode(&item_schema, &head, out, error));
    FOR_PEERS(next, machine) {
        if (next->phase == PEER_READING) {
            consumer_list_item item = {.consumer = next->id, .sources = blob_span(&next->sources)};
            TRY(codec_encode(&item_schema, &item, out, error));
        }
    }
    return WSYNC_OK;
}

static wsync_status read_consumer_list(rank_update *self, span rest, wsync_error *error) {
    size_t rank = (size_t)self->own->values.rank;
    consumer_list_item item;
    TRY(codec_decode_next(&item_schema, &rest, &item, error));
    self->rank0_epoch = item.epoch;
    self->rank0_update = item.update;
    while (rest.size > 0) {
        TRY(codec_decode_next(&item_schema, &rest, &item, error));
        bool reads = rank / 8 < item.sources.size && (item.sources.data[rank / 8] >> rank % 8 & 1);
        if (!blob_append(&self->consumers, &item.consumer, sizeof(item.consumer)) ||
            (reads && !blob_append(&self->readers, &item.consumer, sizeof(item.consumer)))) {
            return error_no_memory(error);
        }
    }
    return WSYNC_OK;
}

wsync_status rank_update_share_consumer_list(rank_update *self, const producer_machine *machine,
                                             wsync_error *error) {
    if (self->expected == RANKS_EXPECT_NOTHING) {
        return WSYNC_OK;
    }
    self->scratch.size = self->consumers.size = self->readers.size = 0;
    if (self->own->values.rank == 0) {
        event_loop_lock(&self->own->event_loop);
        wsync_status status = write_consumer_list(machine, &self->scratch, error);
        event_loop_unlock(&self->own->event_loop);
        TRY(status);
    }
    TRY(rank_group_broadcast(&self->group, &self->scratch, error));
    TRY(read_consumer_list(self, blob_span(&self->scratch), error));
    /* If nobody has accepted, the update ends at once, and nothing is added. */
    self->expected =
        self->adds && self->consumers.size > 0 ? RANKS_EXPECT_PROGRESS : RANKS_EXPECT_OUTCOME;
    return WSYNC_OK;
}

wsync_status rank_update_note_work(rank_update *self, wsync_error *error) {
    if (self->expected == RANKS_EXPECT_NOTHING) {
        return WSYNC_OK;
    }
    rank_group_keep_waiting(&self->group);
    return rank_group_check(&self->group, error);
}

wsync_status rank_update_end_adding(rank_update *self, wsync_error *error) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    TRY(rank_group_agree(&self->group, &outcome, NULL, 0, error));
    self->expected = RANKS_EXPECT_OUTCOME;
    return WSYNC_OK;
}

void rank_update_fail_together(rank_update *self) {
    self->expected = RANKS_EXPECT_NOTHING;
}

/* The consumer's place in rank 0's list; the list's length if it is not there. */
static size_t find_consumer(const rank_update *self, uint64_t consumer) {
    const uint64_t *ids = (const void *)self->consumers.data;
    size_t index = 0;
    while (index < self->consumers.size / sizeof(*ids) && ids[index] != consumer) {
        index++;
    }
    return index;
}

static wsync_status add_up(rank_update *self, consumer_bytes *sent, size_t count,
                           uint64_t *wire_bytes, wsync_error *outcome, wsync_error *error) {
    /* Bytes and failed ranks for each consumer of the list and for all others, and the wire's
     * bytes. */
    size_t listed = self->consumers.size / sizeof(uint64_t);
    size_t total = 2 * (listed + 1) + 1;
    if (!array_reserve(&self->scratch.data, &self->scratch.capacity, total * sizeof(int64_t), 1)) {
        return error_no_memory(error);
    }
    int64_t *bytes = memset(self->scratch.data, 0, total * sizeof(int64_t));
    int64_t *failed_ranks = bytes + listed + 1;
    int64_t *wire = failed_ranks + listed + 1;
    for (size_t i = 0; i < count; i++) {
        size_t index = find_consumer(self, sent[i].consumer);
        bytes[index] += (int64_t)sent[i].bytes;
        failed_ranks[index] += (int64_t)sent[i].failed_ranks;
    }
    *wire = (int64_t)*wire_bytes;
    TRY(rank_group_agree(&self->group, outcome, bytes, total, error));
    for (size_t i = 0; i < count; i++) {
        size_t index = find_consumer(self, sent[i].consumer);
        if (index < listed) {
            sent[i].bytes = (uint64_t)bytes[index];
            sent[i].failed_ranks = (uint64_t)failed_ranks[index];
        }
    }
    *wire_bytes = (uint64_t)*wire;
    return WSYNC_OK;
}

/* This rank makes no more of the update's collective calls, so it fails those of the others. */
static void break_off(rank_update *self, const wsync_error *cause, wsync_error *failure) {
    if (failure->status == WSYNC_OK) {
        (void)error_copy(failure, cause);
    }
    rank_group_fail(&self->group, failure);
    self->expected = RANKS_EXPECT_NOTHING;
}

void rank_update_add_up(rank_update *self, consumer_bytes *sent, size_t count, uint64_t *wire_bytes,
                        wsync_error *failure) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (self->expected == RANKS_EXPECT_PROGRESS ||
        (self->expected == RANKS_EXPECT_OUTCOME &&
         add_up(self, sent, count, wire_bytes, failure, &cause) != WSYNC_OK)) {
        break_off(self, &cause, failure);
    }
}

/* An empty broadcast says that another round follows. */
static wsync_status share_report(rank_update *self, bool *resumes, wsync_report **report,
                                 wsync_error *outcome, wsync_error *error) {
    blob *encoded = &self->scratch;
    encoded->size = 0;
    if (self->own->values.rank == 0) {
        TRY(*resumes ? WSYNC_OK : report_encode(*report, outcome, encoded, error));
        return rank_group_broadcast(&self->group, encoded, error);
    }
    TRY(rank_group_broadcast(&self->group, encoded, error));
    *resumes = encoded->size == 0;
    return *resumes ? WSYNC_OK : report_decode(blob_span(encoded), report, outcome, error);
}

void rank_update_share_report(rank_update *self, bool *resumes, wsync_report **report,
                              wsync_error *failure) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (self->expected == RANKS_EXPECT_OUTCOME &&
        share_report(self, resumes, report, failure, &cause) != WSYNC_OK) {
        break_off(self, &cause, failure);
    }
    self->expected = RANKS_EXPECT_NOTHING;
}
