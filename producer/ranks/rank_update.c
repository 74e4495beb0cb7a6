#include "producer/ranks/rank_update.h"

#include <stdlib.h>

#include "common/control/codec.h"
#include "common/protocol/shard_map_codec.h"
#include "producer/report.h"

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

static bool is_alone(const wsync_producer *self) {
    return self->resources.values.world_size == 1;
}

wsync_status rank_update_check_alone(const wsync_producer *self, const char *way,
                                     wsync_error *error) {
    return is_alone(self)
               ? WSYNC_OK
               : error_set(
                     error, WSYNC_ERR_UNSUPPORTED,
                     "a producer of several ranks plans from a list of all its tensors, so it "
                     "cannot publish %s",
                     way);
}

static wsync_status note_shard_map(wsync_producer *self, wsync_error *error) {
    wsync_status status =
        shard_map_decode(&self->rank_update.holders, self->update.shard_map, error);
    self->rank_update.shard_map_id = status == WSYNC_OK ? ++self->last_id : 0;
    return status;
}

wsync_status rank_update_exchange(wsync_producer *self, const source *listed, wsync_status status) {
    sending *update = &self->update;
    if (is_alone(self) && (status != WSYNC_OK || !listed->sent.has_shards)) {
        return status;
    }
    wsync_error own = update->failure;
    gpu_uuid uuid = {0};
    rank_header intent = {.version = update->options.version,
                          .partial = update->options.partial,
                          .held = status == WSYNC_OK ? &listed->sent : NULL,
                          .manifest_id = status == WSYNC_OK ? listed->manifest_id : 0,
                          .has_gpu = self->resources.gpu != WSYNC_CPU};
    if (status == WSYNC_OK && intent.has_gpu) {
        status = device_gpus()->describe(self->resources.gpu, &uuid, NULL, 0, &own);
    }
    memcpy(intent.gpu, uuid.bytes, sizeof(intent.gpu));
    own.status = status;
    intent.failure = status != WSYNC_OK ? &own : NULL;
    bool changed = false;
    int64_t started_at = clock_now();
    wsync_status met = rank_group_exchange(self->rank_group, &intent, &update->shard_map, &changed,
                                           &update->failure);
    update->waiting += clock_now() - started_at;
    TRY(status != WSYNC_OK ? error_copy(&update->failure, &own) : met);
    self->rank_update.count = 0;
    update->next_step = is_alone(self) ? NEXT_STEP_NONE : NEXT_STEP_CONSUMER_LIST;
    bool is_new = changed || self->rank_update.shard_map_id == 0;
    return is_new ? note_shard_map(self, &update->failure) : WSYNC_OK;
}

void rank_update_end_together(wsync_producer *self) {
    self->update.next_step = NEXT_STEP_NONE;
}

/* With the lock held. */
static wsync_status write_consumer_list(const producer_machine *machine, blob *out,
                                        wsync_error *error) {
    consumer_list_item head = {.epoch = machine->epoch, .update = machine->offer.update};
    TRY(codec_encode(&item_schema, &head, out, error));
    for (const peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        if (next->phase == PEER_READING) {
            consumer_list_item item = {.consumer = next->id, .sources = blob_span(&next->sources)};
            TRY(codec_encode(&item_schema, &item, out, error));
        }
    }
    return WSYNC_OK;
}

static wsync_status read_consumer_list(wsync_producer *self, message *offer, size_t *expected,
                                       wsync_error *error) {
    rank_update *shared = &self->rank_update;
    size_t rank = (size_t)self->resources.values.rank;
    span rest = blob_span(&shared->encoded);
    consumer_list_item item;
    TRY(codec_decode_next(&item_schema, &rest, &item, error));
    if (rank > 0) {
        offer->lead_epoch = item.epoch;
        offer->lead_update = item.update;
    }
    while (rest.size > 0) {
        TRY(codec_decode_next(&item_schema, &rest, &item, error));
        if (!array_reserve(&shared->consumers, &shared->capacity, shared->count + 1,
                           sizeof(uint64_t)) ||
            !array_reserve(&shared->expected, &shared->expected_capacity, *expected + 1,
                           sizeof(uint64_t))) {
            return error_no_memory(error);
        }
        shared->consumers[shared->count++] = item.consumer;
        if (rank / 8 < item.sources.size && (item.sources.data[rank / 8] >> rank % 8 & 1) != 0) {
            shared->expected[(*expected)++] = item.consumer;
        }
    }
    return WSYNC_OK;
}

wsync_status rank_update_share_consumer_list(wsync_producer *self, message *offer,
                                             wsync_error *error) {
    rank_update *shared = &self->rank_update;
    if (self->update.next_step != NEXT_STEP_CONSUMER_LIST) {
        return WSYNC_OK;
    }
    shared->encoded.size = 0;
    if (self->resources.values.rank == 0) {
        event_loop_lock(&self->resources.event_loop);
        wsync_status status = write_consumer_list(&self->machine, &shared->encoded, error);
        event_loop_unlock(&self->resources.event_loop);
        TRY(status);
    }
    size_t expected = 0;
    TRY(rank_group_broadcast(self->rank_group, &shared->encoded, error));
    TRY(read_consumer_list(self, offer, &expected, error));
    self->update.next_step = NEXT_STEP_OUTCOME;
    event_loop_lock(&self->resources.event_loop);
    self->machine.consumer_list = shared->expected;
    self->machine.consumer_list_count = expected;
    event_loop_unlock(&self->resources.event_loop);
    return WSYNC_OK;
}

/* With the lock held. `sums` has one place for each consumer of the consumer list. */
static void exchange_bytes(wsync_producer *self, int64_t *sums, bool takes) {
    producer_machine *machine = &self->machine;
    for (peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        for (size_t i = 0; next->transport != TRANSPORT_AUTO && i < self->rank_update.count; i++) {
            if (self->rank_update.consumers[i] == next->id && takes) {
                next->bytes = (uint64_t)sums[i];
            } else if (self->rank_update.consumers[i] == next->id) {
                sums[i] += (int64_t)next->bytes;
            }
        }
    }
}

static wsync_status add_up(wsync_producer *self, wsync_error *error) {
    sending *update = &self->update;
    size_t count = self->rank_update.count;
    int64_t *sums = calloc(count + 1, sizeof(*sums));
    if (sums == NULL) {
        return error_no_memory(error);
    }
    event_loop_lock(&self->resources.event_loop);
    exchange_bytes(self, sums, false);
    event_loop_unlock(&self->resources.event_loop);
    sums[count] = (int64_t)update->wire_bytes;
    wsync_status status =
        rank_group_agree(self->rank_group, &update->failure, sums, count + 1, error);
    if (status == WSYNC_OK) {
        update->wire_bytes = (uint64_t)sums[count];
        event_loop_lock(&self->resources.event_loop);
        exchange_bytes(self, sums, true);
        event_loop_unlock(&self->resources.event_loop);
    }
    free(sums);
    return status;
}

/* This rank makes no more of the update's collective calls. */
static void break_off(wsync_producer *self, const wsync_error *cause) {
    sending *update = &self->update;
    if (update->failure.status == WSYNC_OK) {
        (void)error_copy(&update->failure, cause);
    }
    rank_group_fail(self->rank_group, &update->failure);
    update->next_step = NEXT_STEP_NONE;
}

void rank_update_agree(wsync_producer *self) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (self->update.next_step == NEXT_STEP_CONSUMER_LIST ||
        (self->update.next_step == NEXT_STEP_OUTCOME && add_up(self, &cause) != WSYNC_OK)) {
        break_off(self, &cause);
    }
}

/* An empty one says that another round follows. */
static wsync_status share_report(wsync_producer *self, wsync_error *error) {
    sending *update = &self->update;
    blob *encoded = &self->rank_update.encoded;
    encoded->size = 0;
    if (self->resources.values.rank == 0) {
        TRY(update->resumes ? WSYNC_OK
                            : report_encode(update->report, &update->failure, encoded, error));
        return rank_group_broadcast(self->rank_group, encoded, error);
    }
    TRY(rank_group_broadcast(self->rank_group, encoded, error));
    update->resumes = encoded->size == 0;
    return update->resumes
               ? WSYNC_OK
               : report_decode(blob_span(encoded), &update->report, &update->failure, error);
}

void rank_update_share_report(wsync_producer *self) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (self->update.next_step == NEXT_STEP_OUTCOME && share_report(self, &cause) != WSYNC_OK) {
        break_off(self, &cause);
    }
}

void rank_update_destroy(rank_update *self) {
    shard_map_destroy(&self->holders);
    free(self->consumers);
    free(self->expected);
    blob_destroy(&self->encoded);
}
