#include "consumer/atomic/receive_thread.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "common/base/thread.h"
#include "consumer/output/pieces.h"
#include "consumer/transfer/reading.h"

/* Long enough for a bind that follows the open, and shorter than a producer's usual
 * accept_grace. */
#define TIME_TO_BIND (500 * MILLISECOND)

static void lock(receive_thread *self) {
    pthread_mutex_lock(&self->lock);
}

static void unlock(receive_thread *self) {
    pthread_mutex_unlock(&self->lock);
}

void receive_thread_wake(receive_thread *self) {
    pthread_cond_broadcast(&self->changed);
}

/* With the lock held. */
static void sleep_until(receive_thread *self, int64_t time) {
    struct timespec limit = clock_timespec(SMALLER(time, clock_now() + SECOND));
    (void)pthread_cond_timedwait(&self->changed, &self->lock, &limit);
}

static void target_spec_destroy(target_spec *self) {
    view_list_destroy(&self->destinations);
    name_filter_destroy(&self->selection);
    *self = (target_spec){0};
}

/* ---- The worker ---- */

/* With the lock held, which keeps the engine from its turn. */
static void release_if_asked(receive_thread *self) {
    if (!self->must_release) {
        return;
    }
    (void)!wsync_consumer_release(self->inner, NULL);
    if (self->spare_owner.holder == TURN_NOBODY && !update_id_is_set(self->spare_owner.staged)) {
        /* The engine declined them, and later partial updates would build on them. */
        if (spare_has_news(&self->spare)) {
            receive_thread_mark_dirty(self);
        }
        receive_thread_note_new_memory(self);
        spare_release(&self->spare);
        self->is_laid_out = false;
    }
    self->must_release = false;
    receive_thread_wake(self);
}

/* False if the worker must stop. */
static bool await_turn(receive_thread *self, const offer *offered) {
    lock(self);
    while (!self->must_stop && clock_now() < self->starts_at) {
        release_if_asked(self);
        sleep_until(self, self->starts_at);
    }
    spare_owner_ask(&self->spare_owner, (update_id){offered->epoch, offered->update}, clock_now());
    while (!self->must_stop && self->spare_owner.holder != TURN_WORKER) {
        release_if_asked(self);
        int64_t due = spare_owner_tick(&self->spare_owner, clock_now());
        if (self->spare_owner.holder != TURN_WORKER) {
            sleep_until(self, due);
        }
    }
    if (self->has_next_target_spec) {
        target_spec_destroy(&self->wanted);
        self->wanted = self->next_target_spec;
        self->next_target_spec = (target_spec){0};
        self->has_next_target_spec = self->is_laid_out = false;
    }
    self->is_laid_out &= self->gpu == self->next_gpu;
    self->gpu = self->next_gpu;
    bool has_turn = !self->must_stop;
    receive_thread_wake(self);
    unlock(self);
    return has_turn;
}

/* `failure` is optional, and is kept for the engine's next poll. */
static void end_turn(receive_thread *self, fill_result result, const wsync_error *failure) {
    lock(self);
    spare_owner_fill(&self->spare_owner, result, clock_now());
    self->progress = (wsync_progress){.struct_size = sizeof(wsync_progress)};
    if (failure != NULL) {
        self->failure = *failure;
    } else if (result == FILL_COMPLETE) {
        self->failure.status = WSYNC_OK;
    }
    unlock(self);
    event_loop_wake_from_any_thread(self->engine);
}

/* Between the grant and its confirmation, so that a poll after the publish finds the version. */
static wsync_status install(void *context, wsync_error *error) {
    receive_thread *self = context;
    const wsync_update *update = &self->inner->update;
    TRY(spare_record(&self->spare, &update->offer, update->tensors, error));
    self->spare.transport = self->inner->transport;
    end_turn(self, FILL_COMPLETE, NULL);
    return WSYNC_OK;
}

static bool may_mend(wsync_status status) {
    return status == WSYNC_ERR_PEER || status == WSYNC_ERR_ABORTED || status == WSYNC_ERR_TIMEOUT ||
           status == WSYNC_ERR_CANCELLED;
}

static void stage(receive_thread *self, wsync_update *update) {
    if (reading_check(update, NULL) != WSYNC_OK) {
        end_turn(self, FILL_UNTOUCHED, NULL); /* it was withdrawn while the engine had the spare */
        return;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = receive_thread_fill(self, update, &error);
    if (status == WSYNC_OK) {
        status = update_commit_through(update, install, self, &error);
    }
    if (status == WSYNC_OK) {
        return;
    }
    error_add_context(&error, "version %" PRId64 " was not staged", update->offer.version);
    bool is_whole = wsync_consumer_state(self->inner, NULL) == WSYNC_READY;
    if (!is_whole) {
        spare_forget(&self->spare);
    }
    log_write(status == WSYNC_ERR_CANCELLED ? WSYNC_LOG_DEBUG : WSYNC_LOG_WARNING, "%s",
              error.message);
    end_turn(self, is_whole ? FILL_UNTOUCHED : FILL_DIRTY, may_mend(status) ? NULL : &error);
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
    release_if_asked(self);
    bool must_stop = self->must_stop;
    unlock(self);
    return !must_stop;
}

static void *work(void *context) {
    receive_thread *self = context;
    wsync_error refusal = WSYNC_ERROR_INIT;
    while (goes_on(self)) {
        wsync_update *update = NULL;
        wsync_error error = WSYNC_ERROR_INIT;
        wsync_status status =
            wsync_consumer_poll(self->inner, clock_seconds(WAITER_INTERVAL), &update, &error);
        if (!may_mend(status) && status != WSYNC_OK) {
            note_refusal(self, &error, &refusal);
        } else if (update != NULL && await_turn(self, &update->offer)) {
            refusal.status = WSYNC_OK;
            stage(self, update);
        }
    }
    return NULL;
}

/* The engine's observer must be called on the engine's thread. */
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
    self->spare_owner.longest_hold = engine->values.timeout;
    self->next_gpu = engine->gpu;
    /* A rank of a replica may have no room for the whole tensors. */
    self->starts_at = engine->values.world_size > 1 ? INT64_MAX : clock_now() + TIME_TO_BIND;
    self->failure = (wsync_error)WSYNC_ERROR_INIT;
    self->progress.struct_size = sizeof(wsync_progress);
    TRY(consumer_open_inner(chosen, observe, self, &self->inner, error));
    if (!thread_start(&self->thread, work, self)) {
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
        receive_thread_wake(self);
        unlock(self);
        wsync_consumer_cancel(self->inner);
        pthread_join(self->thread, NULL);
    }
    wsync_device gpu = self->inner != NULL ? self->inner->resources.gpu : WSYNC_CPU;
    wsync_consumer_close(self->inner);
    if (self->stream != NULL) {
        device_gpus()->stream_destroy(gpu, self->stream);
    }
    spare_release(&self->spare);
    target_spec_destroy(&self->wanted);
    target_spec_destroy(&self->next_target_spec);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
}

static wsync_status copy_target_spec(target_spec *made, const binding *bound,
                                     const name_filter *selection, wsync_error *error) {
    made->flags = bound->flags;
    for (size_t i = 0; i < selection->patterns.count; i++) {
        TRY(name_filter_add(&made->selection, span_of_text(manifest_name(&selection->patterns, i)),
                            error));
    }
    return view_list_create(&made->destinations, bound->list.views, bound->list.described.count,
                            true, error);
}

wsync_status receive_thread_set_target(receive_thread *self, const binding *bound,
                                       const name_filter *selection, wsync_error *error) {
    target_spec made = {0};
    wsync_status status = copy_target_spec(&made, bound, selection, error);
    if (status == WSYNC_OK) {
        lock(self);
        target_spec replaced = self->next_target_spec;
        self->next_target_spec = made;
        self->has_next_target_spec = true;
        unlock(self);
        made = replaced;
    }
    target_spec_destroy(&made);
    return status;
}

void receive_thread_release(receive_thread *self) {
    lock(self);
    self->must_release = true;
    receive_thread_wake(self);
    int64_t deadline = clock_now() + self->spare_owner.longest_hold;
    while (self->must_release && self->spare_owner.holder != TURN_WORKER &&
           clock_now() < deadline) {
        sleep_until(self, deadline);
    }
    self->must_release = false;
    unlock(self);
}
