#include "producer/concert.h"

#include <stdlib.h>

#include "common/protocol/atlas_codec.h"
#include "common/protocol/codec.h"
#include "producer/report.h"

/* A roster is one of these with `epoch` and `update`, and then one for each consumer. */
typedef struct roster_item {
    uint64_t epoch;
    uint64_t update;
    uint64_t consumer;
    span sources;
} roster_item;

static const codec_field item_fields[] = {
    CODEC_FIELD(roster_item, epoch, CODEC_UINT),
    CODEC_FIELD(roster_item, update, CODEC_UINT),
    CODEC_FIELD(roster_item, consumer, CODEC_UINT),
    CODEC_FIELD(roster_item, sources, CODEC_BYTES),
};
static const codec_schema item_schema = {item_fields, COUNT_OF(item_fields)};

static bool is_alone(const wsync_producer *self) {
    return self->party.values.world_size == 1;
}

wsync_status concert_check_alone(const wsync_producer *self, const char *way, wsync_error *error) {
    return is_alone(self)
               ? WSYNC_OK
               : error_set(
                     error, WSYNC_ERR_UNSUPPORTED,
                     "a producer of several ranks plans from a list of all its tensors, so it "
                     "cannot publish %s",
                     way);
}

static wsync_status note_atlas(wsync_producer *self, wsync_error *error) {
    wsync_status status = atlas_decode(&self->concert.holders, self->update.atlas, error);
    self->concert.atlas_id = status == WSYNC_OK ? ++self->last_id : 0;
    return status;
}

wsync_status concert_meet(wsync_producer *self, const source *listed, wsync_status status) {
    sending *update = &self->update;
    if (is_alone(self) && (status != WSYNC_OK || !listed->sent.has_shards)) {
        return status;
    }
    wsync_error own = update->failure;
    gpu_uuid uuid = {0};
    crew_intent intent = {.version = update->options.version,
                          .partial = update->options.partial,
                          .held = status == WSYNC_OK ? &listed->sent : NULL,
                          .manifest_id = status == WSYNC_OK ? listed->manifest_id : 0,
                          .has_gpu = self->party.gpu != WSYNC_CPU};
    if (status == WSYNC_OK && intent.has_gpu) {
        status = device_gpus()->describe(self->party.gpu, &uuid, NULL, 0, &own);
    }
    memcpy(intent.gpu, uuid.bytes, sizeof(intent.gpu));
    own.status = status;
    intent.failure = status != WSYNC_OK ? &own : NULL;
    bool changed = false;
    int64_t started_at = clock_now();
    wsync_status met = crew_meet(self->crew, &intent, &update->atlas, &changed, &update->failure);
    update->waiting += clock_now() - started_at;
    TRY(status != WSYNC_OK ? error_copy(&update->failure, &own) : met);
    self->concert.count = 0;
    update->duty = is_alone(self) ? DUTY_NONE : DUTY_ROSTER;
    bool is_new = changed || self->concert.atlas_id == 0;
    return is_new ? note_atlas(self, &update->failure) : WSYNC_OK;
}

void concert_end_together(wsync_producer *self) {
    self->update.duty = DUTY_NONE;
}

/* With the lock held. */
static wsync_status write_roster(const producer_machine *machine, blob *out, wsync_error *error) {
    roster_item head = {.epoch = machine->epoch, .update = machine->offer.update};
    TRY(codec_encode(&item_schema, &head, out, error));
    for (const peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        if (next->phase == PEER_READING) {
            roster_item item = {.consumer = next->id, .sources = blob_span(&next->sources)};
            TRY(codec_encode(&item_schema, &item, out, error));
        }
    }
    return WSYNC_OK;
}

static wsync_status read_roster(wsync_producer *self, message *offer, size_t *expected,
                                wsync_error *error) {
    concert *shared = &self->concert;
    size_t rank = (size_t)self->party.values.rank;
    span rest = blob_span(&shared->encoded);
    roster_item item;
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

wsync_status concert_share_roster(wsync_producer *self, message *offer, wsync_error *error) {
    concert *shared = &self->concert;
    if (self->update.duty != DUTY_ROSTER) {
        return WSYNC_OK;
    }
    shared->encoded.size = 0;
    if (self->party.values.rank == 0) {
        pump_lock(&self->party.pump);
        wsync_status status = write_roster(&self->machine, &shared->encoded, error);
        pump_unlock(&self->party.pump);
        TRY(status);
    }
    size_t expected = 0;
    TRY(crew_broadcast(self->crew, &shared->encoded, error));
    TRY(read_roster(self, offer, &expected, error));
    self->update.duty = DUTY_OUTCOME;
    pump_lock(&self->party.pump);
    self->machine.roster = shared->expected;
    self->machine.roster_count = expected;
    pump_unlock(&self->party.pump);
    return WSYNC_OK;
}

/* With the lock held. `sums` has one place for each consumer of the roster. */
static void exchange_bytes(wsync_producer *self, int64_t *sums, bool takes) {
    producer_machine *machine = &self->machine;
    for (peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        for (size_t i = 0; next->transport != TRANSPORT_AUTO && i < self->concert.count; i++) {
            if (self->concert.consumers[i] == next->id && takes) {
                next->bytes = (uint64_t)sums[i];
            } else if (self->concert.consumers[i] == next->id) {
                sums[i] += (int64_t)next->bytes;
            }
        }
    }
}

static wsync_status add_up(wsync_producer *self, wsync_error *error) {
    sending *update = &self->update;
    size_t count = self->concert.count;
    int64_t *sums = calloc(count + 1, sizeof(*sums));
    if (sums == NULL) {
        return error_no_memory(error);
    }
    pump_lock(&self->party.pump);
    exchange_bytes(self, sums, false);
    pump_unlock(&self->party.pump);
    sums[count] = (int64_t)update->wire_bytes;
    wsync_status status = crew_agree(self->crew, &update->failure, sums, count + 1, error);
    if (status == WSYNC_OK) {
        update->wire_bytes = (uint64_t)sums[count];
        pump_lock(&self->party.pump);
        exchange_bytes(self, sums, true);
        pump_unlock(&self->party.pump);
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
    crew_fail(self->crew, &update->failure);
    update->duty = DUTY_NONE;
}

void concert_agree(wsync_producer *self) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (self->update.duty == DUTY_ROSTER ||
        (self->update.duty == DUTY_OUTCOME && add_up(self, &cause) != WSYNC_OK)) {
        break_off(self, &cause);
    }
}

/* An empty one says that another round follows. */
static wsync_status share_report(wsync_producer *self, wsync_error *error) {
    sending *update = &self->update;
    blob *encoded = &self->concert.encoded;
    encoded->size = 0;
    if (self->party.values.rank == 0) {
        TRY(update->resumes ? WSYNC_OK
                            : report_encode(update->report, &update->failure, encoded, error));
        return crew_broadcast(self->crew, encoded, error);
    }
    TRY(crew_broadcast(self->crew, encoded, error));
    update->resumes = encoded->size == 0;
    return update->resumes
               ? WSYNC_OK
               : report_decode(blob_span(encoded), &update->report, &update->failure, error);
}

void concert_share_report(wsync_producer *self) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (self->update.duty == DUTY_OUTCOME && share_report(self, &cause) != WSYNC_OK) {
        break_off(self, &cause);
    }
}

void concert_destroy(concert *self) {
    atlas_destroy(&self->holders);
    free(self->consumers);
    free(self->expected);
    blob_destroy(&self->encoded);
}
