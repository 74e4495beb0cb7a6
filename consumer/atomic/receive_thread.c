#include "consumer/atomic/receive_thread.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "common/base/thread.h"

/* Long enough for a bind that follows the open, and shorter than a producer's usual accept_grace.
 */
#define TIME_TO_BIND (500 * MILLISECOND)

static void lock(receive_thread *self) {
    pthread_mutex_lock(&self->lock);
}

static void unlock(receive_thread *self) {
    pthread_mutex_unlock(&self->lock);
}

static void wake_and_unlock(receive_thread *self) {
    pthread_cond_broadcast(&self->changed);
    unlock(self);
}

/* With the lock held. */
static void sleep_until(receive_thread *self, int64_t time) {
    struct timespec limit = clock_timespec(SMALLER(time, clock_now() + SECOND));
    (void)pthread_cond_timedwait(&self->changed, &self->lock, &limit);
}

/* ---- On the thread ---- */

/* With the lock held, which keeps the engine from taking the spare meanwhile. */
static void free_memory_if_asked(receive_thread *self) {
    if (self->must_free_memory) {
        spare_writer_free_memory(&self->writer, self->owner.holder == OWNER_NOBODY &&
                                                    !update_id_is_set(self->owner.staged));
        self->must_free_memory = false;
        pthread_cond_broadcast(&self->changed);
    }
}

/* Waits until the thread owns the spare. False if it must stop instead. */
static bool await_spare(receive_thread *self) {
    const offer *offered = &self->writer.input->offer;
    lock(self);
    while (!self->must_stop && clock_now() < self->starts_at) {
        free_memory_if_asked(self);
        sleep_until(self, self->starts_at);
    }
    spare_owner_ask(&self->owner, (update_id){offered->epoch, offered->update}, clock_now());
    while (!self->must_stop && self->owner.holder != OWNER_THREAD) {
        free_memory_if_asked(self);
        int64_t due = spare_owner_tick(&self->owner, clock_now());
        if (self->owner.holder != OWNER_THREAD) {
            sleep_until(self, due);
        }
    }
    spare_writer_set_target(&self->writer, self->has_next_target ? &self->next_target : NULL,
                            self->next_gpu);
    self->has_next_target = false;
    bool owns_spare = !self->must_stop;
    wake_and_unlock(self);
    return owns_spare;
}

/* `failure` is optional, and is kept for the engine's next poll. */
static void end_fill(receive_thread *self, fill_result result, const wsync_error *failure) {
    lock(self);
    spare_owner_fill(&self->owner, result, clock_now());
    self->progress = (wsync_progress){.struct_size = sizeof(wsync_progress)};
    if (failure != NULL) {
        self->failure = *failure;
    } else if (result == FILL_COMPLETE) {
        self->failure.status = WSYNC_OK;
    }
    unlock(self);
    event_loop_wake_from_any_thread(self->engine);
}

/* Before the producer is told, so that a poll that follows its publish finds the version. */
static wsync_status note_staged(void *context, wsync_error *error) {
    (void)error;
    end_fill(context, FILL_COMPLETE, NULL);
    return WSYNC_OK;
}

/* Whether the next update may well succeed, so that the engine need not hear of this failure. */
static bool is_transient(wsync_status status) {
    return status == WSYNC_ERR_PEER || status == WSYNC_ERR_ABORTED || status == WSYNC_ERR_TIMEOUT ||
           status == WSYNC_ERR_CANCELLED;
}

static void fill(receive_thread *self) {
    /* The offer may have been withdrawn while the engine had the spare. */
    if (reader_check_open(&self->writer.reader, NULL) != WSYNC_OK) {
        end_fill(self, FILL_UNTOUCHED, NULL);
        return;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    bool is_whole = false;
    wsync_status status =
        spare_writer_fill(&self->writer, (reader_hook){note_staged, self}, &is_whole, &error);
    if (status != WSYNC_OK) {
        error_add_context(&error, "version %" PRId64 " was not staged",
                          self->writer.input->offer.version);
        log_write(status == WSYNC_ERR_CANCELLED ? WSYNC_LOG_DEBUG : WSYNC_LOG_WARNING, "%s",
                  error.message);
        end_fill(self, is_whole ? FILL_UNTOUCHED : FILL_DIRTY,
                 is_transient(status) ? NULL : &error);
    }
}

/* Such as a wrong key, which fails every poll until the producer changes. */
static void note_refusal(receive_thread *self, const wsync_error *cause, wsync_error *last) {
    if (last->status == WSYNC_OK || strcmp(cause->message, last->message) != 0) {
        log_write(WSYNC_LOG_WARNING, "%s", cause->message);
    }
    lock(self);
    self->failure = *last = *cause;
    unlock(self);
    event_loop_wake_from_any_thread(self->engine);
    clock_sleep(WAITER_INTERVAL);
}

static bool goes_on(receive_thread *self) {
    lock(self);
    free_memory_if_asked(self);
    bool must_stop = self->must_stop;
    unlock(self);
    return !must_stop;
}

static void *run(void *context) {
    receive_thread *self = context;
    wsync_error refusal = WSYNC_ERROR_INIT;
    while (goes_on(self)) {
        bool is_offered = false;
        wsync_error error = WSYNC_ERROR_INIT;
        wsync_status status =
            reader_poll(&self->writer.reader, WAITER_INTERVAL, &is_offered, &error);
        if (!is_transient(status) && status != WSYNC_OK) {
            note_refusal(self, &error, &refusal);
        } else if (is_offered && await_spare(self)) {
            refusal.status = WSYNC_OK;
            fill(self);
        }
    }
    return NULL;
}

/* Keeps the progress for the engine's poll, since its observer must be called on its own thread. */
static bool observe(void *context, const wsync_progress *progress) {
    receive_thread *self = context;
    lock(self);
    self->progress = *progress;
    unlock(self);
    return true;
}

/* ---- For the engine ---- */

wsync_status receive_thread_start(receive_thread *self, const wsync_settings *chosen,
                                  resources *engine, wsync_error *error) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&self->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&self->lock, NULL);
    self->engine = &engine->event_loop;
    spare_owner_init(&self->owner, engine->values.timeout);
    self->next_gpu = engine->gpu;
    /* A rank of a replica may have no room for the whole tensors, so it waits to be told. */
    self->starts_at = engine->values.world_size > 1 ? INT64_MAX : clock_now() + TIME_TO_BIND;
    self->failure = (wsync_error)WSYNC_ERROR_INIT;
    self->progress.struct_size = sizeof(wsync_progress);
    TRY(spare_writer_open(&self->writer, chosen, observe, self, error));
    if (!thread_start(&self->thread, run, self)) {
        return error_from_errno(error, "cannot start the thread that stages updates");
    }
    self->is_running = true;
    return WSYNC_OK;
}

void receive_thread_destroy(receive_thread *self) {
    if (self->engine == NULL) {
        return;
    }
    if (self->is_running) {
        lock(self);
        self->must_stop = true;
        wake_and_unlock(self);
        event_loop_cancel(&self->writer.resources.event_loop);
        pthread_join(self->thread, NULL);
    }
    spare_writer_destroy(&self->writer);
    engine_target_destroy(&self->next_target);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
}

wsync_status receive_thread_set_target(receive_thread *self, const target *wanted, wsync_device gpu,
                                       wsync_error *error) {
    engine_target made = {0};
    wsync_status status = wanted != NULL ? engine_target_copy(&made, wanted, error) : WSYNC_OK;
    lock(self);
    if (wanted != NULL && status == WSYNC_OK) {
        engine_target replaced = self->next_target;
        self->next_target = made;
        self->has_next_target = true;
        made = replaced;
    }
    self->next_gpu = gpu;
    unlock(self);
    engine_target_destroy(&made);
    return status;
}

void receive_thread_allow_start(receive_thread *self) {
    lock(self);
    if (self->starts_at != 0) {
        self->starts_at = 0;
        pthread_cond_broadcast(&self->changed);
    }
    unlock(self);
}

void receive_thread_free_memory(receive_thread *self) {
    lock(self);
    self->must_free_memory = true;
    pthread_cond_broadcast(&self->changed);
    int64_t deadline = clock_now() + self->owner.longest_hold;
    while (self->must_free_memory && self->owner.holder != OWNER_THREAD && clock_now() < deadline) {
        sleep_until(self, deadline);
    }
    self->must_free_memory = false;
    unlock(self);
}

replica_vote receive_thread_vote(receive_thread *self, wsync_error *failure,
                                 wsync_progress *progress) {
    replica_vote vote = {0};
    lock(self);
    if (failure->status == WSYNC_OK && self->failure.status != WSYNC_OK) {
        *failure = self->failure;
        self->failure.status = WSYNC_OK;
    }
    if (failure->status == WSYNC_OK) {
        spare_owner_vote(&self->owner, &vote, clock_now());
    } else {
        replica_vote_set_failure(&vote, failure);
    }
    *progress = self->progress;
    unlock(self);
    return vote;
}

void receive_thread_note_verdict(receive_thread *self, const poll_verdict *verdict) {
    lock(self);
    spare_owner_note_verdict(&self->owner, verdict, clock_now());
    wake_and_unlock(self);
}

void receive_thread_give_back(receive_thread *self) {
    lock(self);
    spare_owner_end(&self->owner, clock_now());
    wake_and_unlock(self);
}

void receive_thread_show_engine(receive_thread *self, wsync_state state, int64_t version,
                                bool has_ended) {
    input *from = self->writer.input;
    INPUT_LOCKED(from, consumer_machine_show_engine(from->machine, state, version, has_ended));
    if (has_ended) {
        INPUT_LOCKED(from, consumer_machine_send(from->machine, (message){.type = MESSAGE_PING}));
    }
}

bool receive_thread_has_joined(receive_thread *self) {
    return input_has_joined(self->writer.input);
}
