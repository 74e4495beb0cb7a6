/* The engine's side: its life, its polls and the ends of its updates. */
#include <stdlib.h>

#include "common/base/log.h"
#include "consumer/atomic/atomic_parts.h"
#include "consumer/transfer/reading.h"

/* What the engine's machine takes for its producer's epoch, its update and its manifest. */
#define FROM_SPARE 1

/* A rank hears of the others' spares only by voting again. */
#define BUSY_REVOTE_INTERVAL MILLISECOND

wsync_status atomic_start(wsync_consumer *consumer, const wsync_settings *chosen,
                          wsync_error *error) {
    resources *own = &consumer->resources;
    atomic_side *self = consumer->atomic = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    TRY(event_loop_start_alone(&own->event_loop, &own->values, error));
    if (own->values.spare_device == PLACEMENT_CUDA) {
        wsync_status status = own->values.device == WSYNC_CPU
                                  ? error_set(error, WSYNC_ERR_SETTINGS, "`device` is cpu")
                                  : resources_claim_current_gpu(own, error);
        if (status != WSYNC_OK) {
            error_add_context(error, "spare_device = cuda needs a GPU");
            return status;
        }
    }
    TRY(replica_group_init(&self->replica_group, own, error));
    return receive_thread_start(&self->receive_thread, chosen, own, error);
}

void atomic_close(wsync_consumer *consumer) {
    const char *reason = "the consumer was closed";
    if (consumer->update.stage != UPDATE_OVER) {
        replica_group_leave(&consumer->atomic->replica_group, reason);
    }
    wsync_update_abort(&consumer->update, reason);
}

void atomic_destroy(atomic_side *self) {
    if (self != NULL) {
        replica_group_destroy(&self->replica_group);
        receive_thread_destroy(&self->receive_thread);
        free(self->sources);
        free(self);
    }
}

void atomic_release(wsync_consumer *consumer) {
    receive_thread_release(&consumer->atomic->receive_thread);
}

/* `is_settled` lets a worker start that has been waiting to hear what the engine wants. */
static wsync_status tell_worker(wsync_consumer *consumer, bool is_settled, wsync_error *error) {
    atomic_side *self = consumer->atomic;
    receive_thread *worker = &self->receive_thread;
    if (self->binding_generation != consumer->binding_generation) {
        TRY(receive_thread_set_target(worker, &consumer->binding, &consumer->selection, error));
        self->binding_generation = consumer->binding_generation;
    }
    pthread_mutex_lock(&worker->lock);
    worker->next_gpu = consumer->resources.gpu;
    worker->starts_at = is_settled ? 0 : worker->starts_at;
    receive_thread_wake(worker);
    pthread_mutex_unlock(&worker->lock);
    return WSYNC_OK;
}

wsync_status atomic_note_binding(wsync_consumer *consumer, wsync_error *error) {
    return consumer->atomic != NULL && consumer->update.stage == UPDATE_OVER
               ? tell_worker(consumer, consumer->binding.list.views != NULL, error)
               : WSYNC_OK;
}

/* An update that `has_ended` is not offered again, so an engine that it leaves dirty needs
 * another. */
static void show_state(wsync_consumer *consumer, bool has_ended) {
    int64_t version = 0;
    wsync_state state = wsync_consumer_state(consumer, &version);
    wsync_consumer *inner = consumer->atomic->receive_thread.inner;
    event_loop_lock(&inner->resources.event_loop);
    inner->machine->is_spent |=
        state == WSYNC_DIRTY && (has_ended || inner->machine->engine_state != state);
    inner->machine->engine_state = state;
    inner->machine->engine_version = version;
    event_loop_unlock(&inner->resources.event_loop);
}

void atomic_show_state(wsync_consumer *consumer) {
    if (consumer->atomic != NULL) {
        show_state(consumer, false);
    }
}

/* ---- Polls ---- */

/* Pins what is staged, unless this rank has a `failure`, which it may take over from the worker. */
static replica_vote vote(wsync_consumer *consumer, wsync_error *failure) {
    receive_thread *worker = &consumer->atomic->receive_thread;
    replica_vote cast = {0};
    pthread_mutex_lock(&worker->lock);
    if (failure->status == WSYNC_OK && worker->failure.status != WSYNC_OK) {
        *failure = worker->failure;
        worker->failure.status = WSYNC_OK;
    }
    if (failure->status == WSYNC_OK) {
        spare_owner_vote(&worker->spare_owner, &cast, clock_now());
    } else {
        replica_vote_set_failure(&cast, failure);
    }
    consumer->resources.event_loop.waiter.progress = worker->progress;
    pthread_mutex_unlock(&worker->lock);
    return cast;
}

static void settle(receive_thread *worker, const poll_verdict *verdict) {
    pthread_mutex_lock(&worker->lock);
    spare_owner_settle(&worker->spare_owner, verdict, clock_now());
    receive_thread_wake(worker);
    pthread_mutex_unlock(&worker->lock);
}

static void let_worker_start(receive_thread *worker) {
    pthread_mutex_lock(&worker->lock);
    if (worker->starts_at != 0) {
        worker->starts_at = 0;
        receive_thread_wake(worker);
    }
    pthread_mutex_unlock(&worker->lock);
}

/* Votes until there is an offer, a failure, or a rank whose time is up. */
static wsync_status vote_until_decided(wsync_consumer *consumer, int64_t patience, bool *is_offered,
                                       wsync_error *error) {
    replica_group *ranks = &consumer->atomic->replica_group;
    const settings *values = &consumer->resources.values;
    int64_t deadline = clock_now() + patience;
    int64_t for_ranks = LARGER(patience, values->timeout);
    TRY(replica_group_form(ranks, for_ranks, error));
    for (wsync_error failure = WSYNC_ERROR_INIT;; for_ranks = values->timeout) {
        replica_vote cast = vote(consumer, &failure);
        int64_t left = deadline - clock_now();
        cast.waits = left > 0;
        wsync_status status = replica_group_exchange(ranks, &cast, for_ranks, error);
        if (status == WSYNC_OK &&
            replica_votes_decide_poll(ranks->votes, ranks->ranks).result == POLL_OFFER) {
            status = replica_group_confirm(ranks, error);
        }
        poll_verdict verdict = status == WSYNC_OK
                                   ? replica_votes_decide_poll(ranks->votes, ranks->ranks)
                                   : (poll_verdict){.result = POLL_FAILED};
        settle(&consumer->atomic->receive_thread, &verdict);
        TRY(failure.status != WSYNC_OK ? error_copy(error, &failure) : WSYNC_OK);
        TRY(status);
        if (verdict.result == POLL_FAILED) {
            return replica_vote_failure(&ranks->votes[verdict.failed_rank], verdict.failed_rank,
                                        values->replica, error);
        }
        if (verdict.result != POLL_AGAIN) {
            *is_offered = verdict.result == POLL_OFFER;
            return WSYNC_OK;
        }
        int64_t pause = ranks->ranks > 1 && update_id_is_set(verdict.awaited) ? BUSY_REVOTE_INTERVAL
                                                                              : WAITER_INTERVAL;
        /* A cancel goes into the next vote, so that the group outlives it. */
        failure.status =
            event_loop_sleep(&consumer->resources.event_loop, SMALLER(left, pause), &failure);
    }
}

/* The engine's own copy, since the worker changes the spare's as soon as the update ends. */
static wsync_status list_tensors(wsync_consumer *consumer, bool only_new, wsync_error *error) {
    const spare *copy = &consumer->atomic->receive_thread.spare;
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
    const spare *copy = &consumer->atomic->receive_thread.spare;
    consumer_machine *machine = consumer->machine;
    event_loop_lock(&consumer->resources.event_loop);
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
                             .lead = consumer->connections.connections[0],
                             .stage = UPDATE_UNREAD,
                             .failure = WSYNC_ERROR_INIT};
    event_loop_unlock(&consumer->resources.event_loop);
    consumer->transport = copy->transport;
    consumer->atomic->has_voted = false;
    return reading_conclude(update, list_tensors(consumer, is_partial, &update->failure), error);
}

wsync_status atomic_poll(wsync_consumer *consumer, int64_t patience, wsync_error *error) {
    let_worker_start(&consumer->atomic->receive_thread);
    bool is_offered = false;
    TRY(vote_until_decided(consumer, patience, &is_offered, error));
    return is_offered ? open_update(consumer, error) : WSYNC_OK;
}

bool atomic_has_joined(wsync_consumer *consumer) {
    wsync_consumer *inner = consumer->atomic->receive_thread.inner;
    event_loop_lock(&inner->resources.event_loop);
    bool has_joined = inner->machine->epoch != 0;
    event_loop_unlock(&inner->resources.event_loop);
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
    const settings *values = &consumer->resources.values;
    replica_group *ranks = &consumer->atomic->replica_group;
    replica_vote cast = {.touched = consumer->machine->touched};
    if (failure != NULL) {
        replica_vote_set_failure(&cast, failure);
    }
    consumer->atomic->has_voted = true;
    wsync_status status = replica_group_exchange(ranks, &cast, values->timeout, error);
    status = status == WSYNC_OK ? replica_group_confirm(ranks, error) : status;
    end_verdict verdict =
        replica_votes_decide_end(status == WSYNC_OK ? ranks->votes : NULL, ranks->ranks);
    if (verdict.result == END_DIRTY) {
        consumer_mark_dirty(consumer);
    }
    return status != WSYNC_OK || verdict.result == END_READY
               ? status
               : replica_vote_failure(&ranks->votes[verdict.failed_rank], verdict.failed_rank,
                                      values->replica, error);
}

wsync_status atomic_commit(wsync_update *update, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    TRY(agree(update, NULL, error));
    event_loop_lock(&consumer->resources.event_loop);
    consumer_machine_commit_alone(consumer->machine);
    event_loop_unlock(&consumer->resources.event_loop);
    spare_clear_news(&consumer->atomic->receive_thread.spare);
    return WSYNC_OK;
}

void atomic_end(wsync_update *update) {
    wsync_consumer *consumer = update->consumer;
    atomic_side *self = consumer->atomic;
    if (!self->has_voted) {
        if (update->failure.status == WSYNC_ERR_CANCELLED) {
            replica_group_leave(&self->replica_group, update->failure.message);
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
    pthread_mutex_lock(&self->receive_thread.lock);
    spare_owner_end(&self->receive_thread.spare_owner, clock_now());
    receive_thread_wake(&self->receive_thread);
    pthread_mutex_unlock(&self->receive_thread.lock);
}
