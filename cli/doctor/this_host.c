#include "cli/doctor/this_host.h"

#include <stdlib.h>

#include "common/transport/transport.h"

wsync_status this_host_try(const options *given, wsync_device device, int gpus, pair *found,
                           wsync_error *error) {
    worker workers[] = {{.given = given, .only_card = WORKER_SEES_ALL},
                        {.given = given, .only_card = WORKER_SEES_ALL}};
    *found = (pair){.ends = {{.runner = &workers[0], .device = device}, {.runner = &workers[1]}},
                    .endpoint = options_text(given, "endpoint"),
                    .bytes = found->bytes,
                    .seed = identity_random()};
    wsync_device other = WSYNC_CUDA(device == WSYNC_CUDA(0) ? 1 : 0);
    wsync_status status = WSYNC_OK;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT && status == WSYNC_OK; kind++) {
        /* With only one GPU, the doctor reports that transport's refusal. */
        bool is_apart = transport_ops_of(kind)->needs_own_gpu && gpus > 1;
        found->ends[1].device = is_apart ? other : device;
        status = pairs_try(found, 1, kind, error);
    }
    workers_stop(workers, COUNT_OF(workers));
    found->ends[0].runner = found->ends[1].runner = NULL;
    return status;
}

/* Each card has two workers: first all that see every card, and then the masked ones. */
typedef struct tournament {
    int gpus;
    uint64_t bytes;
    worker *workers;
    pair *pairs; /* of the present round */
    card_pair *next;
    bool has_timed_out[TRANSPORT_COUNT];
} tournament;

static pair pair_of(const tournament *self, const card_pair *cards) {
    worker *own = self->workers + (cards->is_masked ? self->gpus : 0);
    return (pair){.ends = {{.runner = &own[cards->producer],
                            .device = WSYNC_CUDA(cards->is_masked ? 0 : cards->producer)},
                           {.runner = &own[cards->consumer],
                            .device = WSYNC_CUDA(cards->is_masked ? 0 : cards->consumer)}},
                  .turn = cards->is_masked,
                  .bytes = self->bytes,
                  .seed = identity_random()};
}

/* A round-robin: two cards meet in the round that their numbers add up to, modulo an odd number of
 * rounds. The card that would meet itself meets the last one, if their count is even. */
static size_t draw_round(tournament *self, int round, int rounds) {
    size_t count = 0;
    for (int card = 0; card < rounds; card++) {
        int other = (round + rounds - card) % rounds;
        other = other == card ? rounds : other;
        if (card < other && other < self->gpus) {
            self->next[count++] = (card_pair){.producer = card, .consumer = other};
            self->next[count++] =
                (card_pair){.producer = other, .consumer = card, .is_masked = true};
        }
    }
    for (size_t i = 0; i < count; i++) {
        self->pairs[i] = pair_of(self, &self->next[i]);
    }
    return count;
}

/* The others go through host memory, and so are the same for every pair. */
static bool can_use_gpu_memory(transport_kind kind) {
    const transport_ops *ops = transport_ops_of(kind);
    return ops->needs_gpus || (ops->sender != NULL && ops->sender->expose != NULL);
}

/* A transport that has timed out is left out from then on, or each round could take as long. */
static wsync_status play_round(tournament *self, size_t count, wsync_error *error) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (!can_use_gpu_memory(kind) || self->has_timed_out[kind]) {
            continue;
        }
        TRY(pairs_try(self->pairs, count, kind, error));
        for (size_t i = 0; i < count; i++) {
            self->next[i].findings[kind] = self->pairs[i].findings[kind];
            self->has_timed_out[kind] |=
                self->pairs[i].findings[kind].failure.status == WSYNC_ERR_TIMEOUT;
        }
    }
    self->next += count;
    return WSYNC_OK;
}

wsync_status this_host_try_cards(const options *given, int gpus, uint64_t bytes, card_pair *found,
                                 wsync_error *error) {
    size_t worker_count = 2 * (size_t)gpus;
    tournament self = {.gpus = gpus,
                       .bytes = bytes,
                       .workers = calloc(worker_count, sizeof(worker)),
                       .pairs = calloc((size_t)gpus, sizeof(pair)),
                       .next = found};
    wsync_status status =
        self.workers != NULL && self.pairs != NULL ? WSYNC_OK : error_no_memory(error);
    for (int i = 0; status == WSYNC_OK && i < 2 * gpus; i++) {
        self.workers[i] =
            (worker){.given = given, .only_card = i < gpus ? WORKER_SEES_ALL : i - gpus};
    }
    int rounds = gpus % 2 == 1 ? gpus : gpus - 1;
    for (int round = 0; status == WSYNC_OK && round < rounds; round++) {
        status = play_round(&self, draw_round(&self, round, rounds), error);
    }
    workers_stop(self.workers, self.workers != NULL ? worker_count : 0);
    free(self.workers);
    free(self.pairs);
    return status;
}
