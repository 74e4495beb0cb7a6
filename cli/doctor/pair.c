#include "cli/doctor/pair.h"

#include <stdio.h>
#include <string.h>

#include "cli/interrupt.h"
#include "cli/trial/local_job.h"
#include "common/transport/remedy.h"
#include "common/transport/transport.h"

#define GPU_SAMPLE_BYTES (UINT64_C(128) << 20)
#define HOST_SAMPLE_BYTES (UINT64_C(16) << 20)

enum {
    PRODUCER,
    CONSUMER,
    ALL_TURNS = -1,
    LONGEST_REASON = 700
};

/* One step, of some ends of some pairs. */
typedef struct stage {
    probe_step step;
    int first_end;
    int last_end;
    int turn;
} stage;

/* Making connections takes seconds, so all pairs do that together. A consumer closes first, since
 * it may map the producer's memory. */
static const stage stages[] = {
    {PROBE_OPEN, PRODUCER, PRODUCER, ALL_TURNS},
    {PROBE_OPEN, CONSUMER, CONSUMER, ALL_TURNS},
    {PROBE_CONNECT, PRODUCER, CONSUMER, ALL_TURNS},
    {PROBE_TIME, PRODUCER, CONSUMER, 0},
    {PROBE_TIME, PRODUCER, CONSUMER, 1},
    {PROBE_CLOSE, CONSUMER, CONSUMER, ALL_TURNS},
    {PROBE_CLOSE, PRODUCER, PRODUCER, ALL_TURNS},
};

static uint64_t sample_bytes(const pair *self) {
    bool has_gpus =
        self->ends[PRODUCER].device != WSYNC_CPU && self->ends[CONSUMER].device != WSYNC_CPU;
    return self->bytes != 0 ? round_up(self->bytes, sizeof(uint64_t))
           : has_gpus       ? GPU_SAMPLE_BYTES
                            : HOST_SAMPLE_BYTES;
}

static void choose_endpoint(const pair *self, int end, transport_kind kind, probe_order *order) {
    local_endpoint private = local_job_endpoint();
    const char *chosen = self->endpoint != NULL ? self->endpoint : private.name;
    if (end == CONSUMER && self->hosts == NULL) {
        chosen = self->ends[PRODUCER].answer.endpoint;
    } else if (self->endpoint == NULL && transport_has_receiver(kind) &&
               !transport_ops_of(kind)->is_unencrypted) {
        /* Over a local socket it would try neither the network nor the key. */
        chosen = "tcp://127.0.0.1:0";
    }
    snprintf(order->endpoint, sizeof order->endpoint, "%s", chosen);
}

static void give_order(const pair *self, int end, transport_kind kind, probe_step step) {
    const pair_end *own = &self->ends[end];
    /* Where there is no GPU, opening one gives the reason. */
    bool lacks_gpu = own->device == WSYNC_CPU && transport_ops_of(kind)->needs_gpus;
    probe_order order = {.step = step,
                         .role = end == PRODUCER ? WSYNC_ROLE_PRODUCER : WSYNC_ROLE_CONSUMER,
                         .kind = kind,
                         .device = lacks_gpu ? WSYNC_CUDA(0) : own->device,
                         .bytes = sample_bytes(self),
                         .seed = hash_mix(self->seed + (uint64_t)kind * COUNT_OF(stages) + step)};
    choose_endpoint(self, end, kind, &order);
    worker_order(own->runner, &order);
}

wsync_status pair_share(const pair *self, int source, void *bytes, size_t size,
                        wsync_error *error) {
    int64_t length = (int64_t)size;
    wsync_view view = WSYNC_VIEW_INIT;
    view.data = bytes;
    view.ndim = 1;
    view.shape = &length;
    return wsync_group_broadcast(self->hosts, &view, source, NULL, error);
}

static wsync_status take_answer(pair *self, int end, wsync_error *error) {
    probe_answer *answer = &self->ends[end].answer;
    if (self->ends[end].runner != NULL) {
        worker_wait(self->ends[end].runner, answer);
    }
    TRY(interrupt_check(error));
    TRY(self->hosts != NULL ? pair_share(self, end, answer, sizeof *answer, error) : WSYNC_OK);
    answer->error.message[sizeof answer->error.message - 1] = '\0';
    return WSYNC_OK;
}

/* An end whose failure only follows from the other's has less to tell. */
static bool only_follows(const probe_answer *answer) {
    wsync_status status = answer->error.status;
    return status == WSYNC_OK || status == WSYNC_ERR_PEER || status == WSYNC_ERR_ABORTED;
}

/* It is the doctor that names each transport, so the advice not to name one is left out. */
static int length_of_reason(const char *text) {
    const char *remedy = strstr(text, TRANSPORT_REMEDY);
    size_t length = remedy != NULL ? (size_t)(remedy - text) : strlen(text);
    return length < LONGEST_REASON ? (int)length : LONGEST_REASON;
}

static void note_answers(pair *self, transport_kind kind, stage done) {
    const probe_answer *producer = &self->ends[PRODUCER].answer;
    const probe_answer *consumer = &self->ends[CONSUMER].answer;
    finding *found = &self->findings[kind];
    if (done.step == PROBE_TIME && producer->seconds > 0) {
        found->bytes_per_second = (double)sample_bytes(self) / producer->seconds;
    }
    bool blames_consumer = done.step == PROBE_OPEN
                               ? done.first_end == CONSUMER
                               : producer->error.status == WSYNC_OK || !only_follows(consumer);
    const wsync_error *cause = blames_consumer ? &consumer->error : &producer->error;
    bool blames_link = done.step != PROBE_OPEN && producer->was_accepted &&
                       cause->status != WSYNC_ERR_CORRUPT && cause->status != WSYNC_ERR_RESOURCE;
    const char *advice = blames_link ? transport_ops_of(kind)->advice : NULL;
    if (cause->status != WSYNC_OK) {
        found->bytes_per_second = 0;
        error_write(&found->failure, cause->status, "%s: %.*s%s%s",
                    blames_consumer ? "consumer" : "producer", length_of_reason(cause->message),
                    cause->message, advice != NULL ? "; " : "", advice != NULL ? advice : "");
    }
}

static bool takes_part(const pair *self, transport_kind kind, stage next) {
    return next.step == PROBE_CLOSE || (self->findings[kind].failure.status == WSYNC_OK &&
                                        (next.turn == ALL_TURNS || next.turn == self->turn));
}

static wsync_status run_stage(pair *all, size_t count, transport_kind kind, stage next,
                              wsync_error *error) {
    for (pair *each = all; each < all + count; each++) {
        for (int end = next.first_end; takes_part(each, kind, next) && end <= next.last_end;
             end++) {
            if (each->ends[end].runner != NULL) {
                give_order(each, end, kind, next.step);
            }
        }
    }
    for (pair *each = all; each < all + count; each++) {
        if (!takes_part(each, kind, next)) {
            continue;
        }
        for (int end = next.first_end; end <= next.last_end; end++) {
            TRY(take_answer(each, end, error));
        }
        if (next.step != PROBE_CLOSE) {
            note_answers(each, kind, next);
        }
    }
    return WSYNC_OK;
}

wsync_status pairs_try(pair *all, size_t count, transport_kind kind, wsync_error *error) {
    for (pair *each = all; each < all + count; each++) {
        each->findings[kind] = (finding){.was_tried = true, .failure = WSYNC_ERROR_INIT};
    }
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        TRY(run_stage(all, count, kind, stages[i], error));
    }
    return WSYNC_OK;
}
