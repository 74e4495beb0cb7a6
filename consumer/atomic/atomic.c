/* The engine's side: its life, its polls and the ends of its updates. */
#include <stdlib.h>

#include "common/base/log.h"
#include "consumer/atomic/atomic_parts.h"
#include "consumer/reading.h"

/* What the engine's machine takes for its producer's epoch, its update and its manifest. */
#define FROM_SPARE 1

/* A rank hears of the others' spares only by voting again. */
#define BUSY_REVOTE_INTERVAL MILLISECOND

wsync_status atomic_start(wsync_consumer *consumer, const wsync_settings *chosen,
                          wsync_error *error) {
    party *own = &consumer->party;
    atomic_side *self = consumer->atomic = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    TRY(pump_start_alone(&own->pump, &own->values, error));
    if (own->values.spare_device == PLACEMENT_CUDA) {
        wsync_status status = own->values.device == WSYNC_CPU
                                  ? error_set(error, WSYNC_ERR_SETTINGS, "`device` is cpu")
                                  : party_claim_current_gpu(own, error);
        if (status != WSYNC_OK) {
            error_add_context(error, "spare_device = cuda needs a GPU");
            return status;
        }
    }
    TRY(council_init(&self->council, own, error));
    return stager_start(&self->stager, chosen, own, error);
}

void atomic_close(wsync_consumer *consumer) {
    const char *reason = "the consumer was closed";
    if (consumer->update.stage != UPDATE_OVER) {
        council_walk_out(&consumer->atomic->council, reason);
    }
    wsync_update_abort(&consumer->update, reason);
}

void atomic_destroy(atomic_side *self) {
    if (self != NULL) {
        council_destroy(&self->council);
        stager_destroy(&self->stager);
        free(self->sources);
        free(self);
    }
}

void atomic_release(wsync_consumer *consumer) {
    stager_release(&consumer->atomic->stager);
}

/* `is_settled` lets a worker start that has been waiting to hear what the engine wants. */
static wsync_status tell_worker(wsync_consumer *consumer, bool is_settled, wsync_error *error) {
    atomic_side *self = consumer->atomic;
    stager *worker = &self->stager;
    if (self->wishes != consumer->wishes) {
        TRY(stager_wish(worker, &consumer->binding, &consumer->selection, error));
        self->wishes = consumer->wishes;
    }
    pthread_mutex_lock(&worker->lock);
    worker->next_gpu = consumer->party.gpu;
    worker->starts_at = is_settled ? 0 : worker->starts_at;
    stager_wake(worker);
    pthread_mutex_unlock(&worker->lock);
    return WSYNC_OK;
}

wsync_status atomic_note_wishes(wsync_consumer *consumer, wsync_error *error) {
    return consumer->atomic != NULL && consumer->update.stage == UPDATE_OVER
               ? tell_worker(consumer, consumer->binding.list.views != NULL, error)
               : WSYNC_OK;
}

/* An update that `has_ended` is not offered again, so an engine that it leaves dirty needs another.
 */
static void show_state(wsync_consumer *consumer, bool has_ended) {
    int64_t version = 0;
    wsync_state state = wsync_consumer_state(consumer, &version);
    wsync_consumer *inner = consumer->atomic->stager.inner;
    pump_lock(&inner->party.pump);
    inner->machine->is_spent |=
        state == WSYNC_DIRTY && (has_ended || inner->machine->engine_state != state);
    inner->machine->engine_state = state;
    inner->machine->engine_version = version;
    pump_unlock(&inner->party.pump);
}

void atomic_show_state(wsync_consumer *consumer) {
    if (consumer->atomic != NULL) {
        show_state(consumer, false);
    }
}

/* ---- Polls ---- */

/* Pins what is staged, unless this rank has a `failure`, which it may take over from the worker. */
static ballot vote(wsync_consumer *consumer, wsync_error *failure) {
    stager *worker = &consumer->atomic->stager;
    ballot cast = {0};
    pthread_mutex_lock(&worker->lock);
    if (failure->status == WSYNC_OK && worker->failure.status != WSYNC_OK) {
        *failure = worker->failure;
        worker->failure.status = WSYNC_OK;
    }
    if (failure->status == WSYNC_OK) {
        turns_vote(&worker->turns, &cast, clock_now());
    } else {
        ballot_set_failure(&cast, failure);
    }
    consumer->party.pump.waiter.progress = worker->progress;
    pthread_mutex_unlock(&worker->lock);
    return cast;
}

static void settle(stager *worker, const poll_verdict *verdict) {
    pthread_mutex_lock(&worker->lock);
    turns_settle(&worker->turns, verdict, clock_now());
    stager_wake(worker);
    pthread_mutex_unlock(&worker->lock);
}

static void let_worker_start(stager *worker) {
    pthread_mutex_lock(&worker->lock);
    if (worker->starts_at != 0) {
        worker->starts_at = 0;
        stager_wake(worker);
    }
    pthread_mutex_unlock(&worker->lock);
}

/* Votes until there is an offer, a failure, or a rank whose time is up. */
static wsync_status deliberate(wsync_consumer *consumer, int64_t patience, bool *is_offered,
                               wsync_error *error) {
    council *ranks = &consumer->atomic->council;
    const settings *values = &consumer->party.values;
    int64_t deadline = clock_now() + patience;
    int64_t for_ranks = LARGER(patience, values->timeout);
    TRY(council_convene(ranks, for_ranks, error));
    for (wsync_error failure = WSYNC_ERROR_INIT;; for_ranks = values->timeout) {
        ballot cast = vote(consumer, &failure);
        int64_t left = deadline - clock_now();
        cast.waits = left > 0;
        wsync_status status = council_exchange(ranks, &cast, for_ranks, error);
        if (status == WSYNC_OK &&
            ballots_decide_poll(ranks->votes, ranks->ranks).result == POLL_OFFER) {
            status = council_confirm(ranks, error);
        }
        poll_verdict verdict = status == WSYNC_OK ? ballots_decide_poll(ranks->votes, ranks->ranks)
                                                  : (poll_verdict){.result = POLL_FAILED};
        settle(&consumer->atomic->stager, &verdict);
        TRY(failure.status != WSYNC_OK ? error_copy(error, &failure) : WSYNC_OK);
        TRY(status);
        if (verdict.result == POLL_FAILED) {
            return ballot_failure(&ranks->votes[verdict.culprit], verdict.culprit, values->replica,
                                  error);
        }
        if (verdict.result != POLL_AGAIN) {
            *is_offered = verdict.result == POLL_OFFER;
            return WSYNC_OK;
        }
        int64_t pause = ranks->ranks > 1 && update_id_is_set(verdict.awaited) ? BUSY_REVOTE_INTERVAL
                                                                              : WAITER_INTERVAL;
        /* A cancel goes into the next vote, so that the group outlives it. */
        failure.status = pump_rest(&consumer->party.pump, SMALLER(left, pause), &failure);
    }
}

/* The engine's own copy, since the worker changes the spare's as soon as the update ends. */
static wsync_status list_tensors(wsync_consumer *consumer, bool only_new, wsync_error *error) {
    const spare *copy = &consumer->atomic->stager.spare;
    if (!only_new && manifests_equal(&consumer->listed, &copy->listed)) {
        return WSYNC_OK;
    }
    manifest made = consumer->streamed;
    manifest_clear(&made);
    wsync_status status = spare_list(copy, only_new, &made, error);
    bool differs = status == WSYNC_OK && !manifests_equal(&consumer->listed, &made);
    consumer->streamed = differs ? consumer->listed : made;
    consumer->listed = differs ? made : consumer->listed;
    consumer->listings += differs;
    return status;
}

static wsync_status open_update(wsync_consumer *consumer, wsync_error *error) {
    const spare *copy = &consumer->atomic->stager.spare;
    consumer_machine *machine = consumer->machine;
    pump_lock(&consumer->party.pump);
    /* The spare has the whole version even after a partial update, and so mends a dirty engine. */
    bool is_partial = !copy->full_is_new && (machine->state == WSYNC_READY || !copy->has_full);
    machine->pending = (offer){.epoch = FROM_SPARE,
                               .update = FROM_SPARE,
                               .manifest = FROM_SPARE,
                               .version = copy->last.version,
                               .partial = is_partial,
                               .disjoint = copy->last.disjoint,
                               .chunk_size = copy->last.chunk_size,
                               .transport = TRANSPORT_AUTO,
                               .has_gpu = copy->last.has_gpu};
    (void)consumer_machine_take(machine);
    wsync_update *update = &consumer->update;
    *update = (wsync_update){.consumer = consumer,
                             .offer = machine->taken,
                             .tensors = &consumer->listed,
                             .lead = consumer->feeds.feeds[0],
                             .stage = UPDATE_UNREAD,
                             .failure = WSYNC_ERROR_INIT};
    pump_unlock(&consumer->party.pump);
    consumer->transport = copy->transport;
    consumer->atomic->has_voted = false;
    return reading_conclude(update, list_tensors(consumer, is_partial, &update->failure), error);
}

wsync_status atomic_poll(wsync_consumer *consumer, int64_t patience, wsync_error *error) {
    let_worker_start(&consumer->atomic->stager);
    bool is_offered = false;
    TRY(deliberate(consumer, patience, &is_offered, error));
    return is_offered ? open_update(consumer, error) : WSYNC_OK;
}

bool atomic_has_joined(wsync_consumer *consumer) {
    wsync_consumer *inner = consumer->atomic->stager.inner;
    pump_lock(&inner->party.pump);
    bool has_joined = inner->machine->epoch != 0;
    pump_unlock(&inner->party.pump);
    return has_joined;
}

/* ---- The end of an update ---- */

void atomic_touch(wsync_update *update) {
    bool is_first = !update->is_touched;
    reading_touch(update);
    if (is_first) {
        atomic_show_state(update->consumer);
    }
}

/* Every rank votes once on each update, with its `failure` if it has one. Makes the consumer dirty
 * if that is the verdict, and fails unless it is to be ready. */
static wsync_status agree(wsync_update *update, const wsync_error *failure, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    const settings *values = &consumer->party.values;
    council *ranks = &consumer->atomic->council;
    ballot cast = {.touched = consumer->machine->touched};
    if (failure != NULL) {
        ballot_set_failure(&cast, failure);
    }
    consumer->atomic->has_voted = true;
    wsync_status status = council_exchange(ranks, &cast, values->timeout, error);
    status = status == WSYNC_OK ? council_confirm(ranks, error) : status;
    end_verdict verdict =
        ballots_decide_end(status == WSYNC_OK ? ranks->votes : NULL, ranks->ranks);
    if (verdict.result == END_DIRTY) {
        consumer_spoil(consumer);
    }
    return status != WSYNC_OK || verdict.result == END_READY
               ? status
               : ballot_failure(&ranks->votes[verdict.culprit], verdict.culprit, values->replica,
                                error);
}

wsync_status atomic_commit(wsync_update *update, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    TRY(agree(update, NULL, error));
    pump_lock(&consumer->party.pump);
    consumer_machine_commit_alone(consumer->machine);
    pump_unlock(&consumer->party.pump);
    spare_clear_news(&consumer->atomic->stager.spare);
    return WSYNC_OK;
}

void atomic_end(wsync_update *update) {
    wsync_consumer *consumer = update->consumer;
    atomic_side *self = consumer->atomic;
    if (!self->has_voted) {
        if (update->failure.status == WSYNC_ERR_CANCELLED) {
            council_walk_out(&self->council, update->failure.message);
        }
        (void)agree(update, &update->failure, NULL);
    }
    show_state(consumer, true);
    /* Destinations that did not match would keep every later version from being staged. */
    wsync_error error = WSYNC_ERROR_INIT;
    if (update->failure.status != WSYNC_ERR_MISMATCH &&
        tell_worker(consumer, true, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_WARNING, "the spare copy keeps its layout: %s", error.message);
    }
    pthread_mutex_lock(&self->stager.lock);
    turns_end(&self->stager.turns, clock_now());
    stager_wake(&self->stager);
    pthread_mutex_unlock(&self->stager.lock);
}
