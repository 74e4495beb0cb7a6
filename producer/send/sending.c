#include "producer/send/sending.h"

#include "producer/ranks/rank_update.h"
#include "producer/report.h"
#include "producer/send/deltas.h"
#include "producer/send/dispatch.h"
#include "producer/send/lanes.h"
#include "producer/snapshot/background.h"

#define TENDING_INTERVAL MILLISECOND
/* The options as the first release had them. */
#define FIRST_OPTIONS_BYTES offsetof(wsync_publish_options, before_offer)

wsync_status sending_check_idle(const wsync_producer *self, wsync_error *error) {
    if (resources_is_inherited(&self->resources)) {
        return error_set(error, WSYNC_ERR_INVALID, "a producer cannot be used after a fork");
    }
    if (background_is_active(self) ? background_is_adding(self) : self->update.is_open) {
        return error_set(error, WSYNC_ERR_INVALID, "an update is open; finish or abort it first");
    }
    return WSYNC_OK;
}

static wsync_status check_call(const wsync_producer *self, const wsync_publish_options *given,
                               wsync_publish_options *options, wsync_error *error) {
    *options = (wsync_publish_options)WSYNC_PUBLISH_OPTIONS_INIT;
    TRY(sending_check_idle(self, error));
    if (given == NULL) {
        return WSYNC_OK;
    }
    if (given->struct_size < FIRST_OPTIONS_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the options must start from WSYNC_PUBLISH_OPTIONS_INIT");
    }
    memcpy(options, given, SMALLER(given->struct_size, sizeof(*options)));
    if (options->consumers > SETTINGS_MAX_CONSUMERS) {
        return error_set(error, WSYNC_ERR_INVALID, "consumers must be at most %d, not %u",
                         SETTINGS_MAX_CONSUMERS, options->consumers);
    }
    return WSYNC_OK;
}

wsync_status sending_check(wsync_producer *self, const wsync_publish_options *given,
                           wsync_publish_options *options, uint64_t *revision, wsync_error *error) {
    wsync_status status = check_call(self, given, options, error);
    if (!resources_is_inherited(&self->resources)) {
        event_loop_lock(&self->resources.event_loop);
        /* The worker owns `offer_policy` while it is active, and then no caller catches up. */
        *revision = !background_is_active(self) && self->offer_policy.catches_up
                        ? self->changes.revision
                        : changes_begin(&self->changes, options->partial);
        event_loop_unlock(&self->resources.event_loop);
    }
    return status;
}

wsync_status sending_open(wsync_producer *self, const wsync_publish_options *options,
                          wsync_report **report, wsync_error *error) {
    if (report != NULL) {
        *report = NULL;
    }
    wsync_publish_options checked;
    uint64_t revision = 0;
    TRY(sending_check(self, options, &checked, &revision, error));
    TRY(background_stop(self, checked.partial ? STOP_FOR_PARTIAL : STOP_FOR_PUBLISH, error));
    sending_start(self, &checked, revision);
    self->update.read_check = self->read_check;
    return WSYNC_OK;
}

void sending_start(wsync_producer *self, const wsync_publish_options *options, uint64_t revision) {
    self->first_update = self->offer_policy.catches_up ? self->first_update : 0;
    self->update = (sending){.is_open = true,
                             .options = *options,
                             .revision = revision,
                             .started_at = clock_now(),
                             .failure = WSYNC_ERROR_INIT};
    if (options->consumers == 0) {
        self->update.options.consumers = self->resources.values.consumers;
    }
    self->resources.event_loop.waiter.progress =
        (wsync_progress){.struct_size = sizeof(wsync_progress)};
}

wsync_status sending_note_work(wsync_producer *self, int64_t now, wsync_error *error) {
    self->machine.worked_at = now;
    if (self->update.next_step == NEXT_STEP_NONE) {
        return WSYNC_OK;
    }
    rank_group_keep_waiting(self->rank_group);
    return rank_group_check(self->rank_group, error);
}

/* What one look at every lane came to. */
typedef struct turn {
    int64_t now;
    bool advanced;
    bool awaits_gpu;
} turn;

/* The tensors that were added since the lane's readers last heard. */
static span fresh_entries(wsync_producer *self, lane *tended) {
    size_t sent = tended->entries_sent;
    if (self->update.listed != NULL || sent == self->added_entries.size) {
        return (span){0};
    }
    tended->entries_sent = self->added_entries.size;
    return (span){self->added_entries.data + sent, self->added_entries.size - sent};
}

/* Tells the readers of each chunk, and then of the end, that the device has finished. */
static wsync_status announce(wsync_producer *self, size_t index, turn *result, wsync_error *error) {
    lane *tended = self->lanes[index];
    const lane_state *state = &self->machine.lanes[index];
    while (state->announced < tended->sealed || (tended->is_closed && !state->done)) {
        bool is_chunk = state->announced < tended->sealed;
        bool passed = false;
        TRY(chunk_fences_passed(&tended->marks, is_chunk ? state->announced : tended->last_mark,
                                &passed, error));
        if (!passed) {
            result->awaits_gpu = true;
            break;
        }
        TRY(deltas_advance(self, index, is_chunk, error));
        span entries = fresh_entries(self, tended);
        if (is_chunk) {
            byte_range range = ring_chunk_range(tended->route.ring, state->announced,
                                                lanes_stream(self, tended)->payload_bytes);
            producer_machine_announce(&self->machine, index, range.end - range.begin, entries,
                                      result->now);
            TRY(dispatch_chunk(self, index, state->announced - 1, range.end - range.begin, error));
        } else {
            producer_machine_done(&self->machine, index, entries, lane_digests(tended),
                                  result->now);
        }
        result->advanced = true;
    }
    return WSYNC_OK;
}

/* Without the lock. */
static wsync_status replay(const manifest *stream, lane *tended, wsync_error *error) {
    device_trace_begin("weightsync pack");
    wsync_status status = lane_replay(tended, error);
    device_trace_end();
    if (status == WSYNC_OK &&
        tended->sealed == ring_chunk_count(tended->route.ring, stream->payload_bytes)) {
        status = lane_close(tended, stream, error);
    }
    return status;
}

static wsync_status tend_lane(wsync_producer *self, size_t index, turn *result,
                              wsync_error *error) {
    lane *tended = self->lanes[index];
    tended->has_readers =
        tended->has_readers && producer_machine_readers(&self->machine, index, &tended->acked);
    if (!tended->has_readers) {
        return WSYNC_OK;
    }
    TRY(announce(self, index, result, error));
    if (!self->update.replays || tended->is_closed || !lane_has_free_slot(tended)) {
        return WSYNC_OK;
    }
    event_loop_unlock(&self->resources.event_loop);
    wsync_status status = replay(lanes_stream(self, tended), tended, error);
    event_loop_lock(&self->resources.event_loop);
    result->advanced = true;
    return status;
}

static void note_progress(wsync_producer *self) {
    const manifest *tensors = self->update.tensors;
    wsync_progress *progress = &self->resources.event_loop.waiter.progress;
    uint64_t slowest = tensors->bytes;
    for (size_t i = 0; i < self->lane_count; i++) {
        const lane *used = self->lanes[i];
        if (used->has_readers) {
            slowest = SMALLER(slowest, used->acked * ring_chunk_bytes(used->route.ring));
        }
    }
    progress->bytes_done = slowest;
    progress->bytes_total = self->update.listed != NULL ? tensors->bytes : 0;
}

/* With the lock held, which it lets go of meanwhile. */
static wsync_status check_reads(wsync_producer *self, turn *result, wsync_error *error) {
    const read_check *check = &self->update.read_check;
    if (check->run == NULL || !producer_machine_begin_read_check(&self->machine)) {
        return WSYNC_OK;
    }
    event_loop_unlock(&self->resources.event_loop);
    wsync_status status = check->run(check->context, error);
    event_loop_lock(&self->resources.event_loop);
    TRY(status);
    producer_machine_pass_read_check(&self->machine, clock_now());
    result->advanced = true;
    return WSYNC_OK;
}

/* With the lock held. */
static wsync_status tend(wsync_producer *self, turn *result, wsync_error *error) {
    sending *update = &self->update;
    *result = (turn){.now = clock_now()};
    update->tended_at = result->now;
    TRY(sending_note_work(self, result->now, error));
    for (size_t i = 0; i < self->lane_count; i++) {
        TRY(tend_lane(self, i, result, error));
    }
    TRY(check_reads(self, result, error));
    note_progress(self);
    if (result->advanced || !result->awaits_gpu) {
        update->advanced_at = clock_now();
    } else if (result->now - update->advanced_at > self->resources.values.timeout) {
        return error_set(error, WSYNC_ERR_TIMEOUT, "%s did not finish the queued work within %g s",
                         device_name(self->resources.gpu).text,
                         clock_seconds(self->resources.values.timeout));
    }
    return WSYNC_OK;
}

/* With the lock held. With no lane, it waits for the outcomes. */
static wsync_status tend_until(wsync_producer *self, const lane *filled, wsync_error *error) {
    for (;;) {
        turn last;
        TRY(tend(self, &last, error));
        if (filled != NULL ? !filled->has_readers || lane_has_free_slot(filled)
                           : producer_machine_settled(&self->machine)) {
            return WSYNC_OK;
        }
        if (last.advanced) {
            TRY(event_loop_poll(&self->resources.event_loop, error));
        } else {
            TRY(event_loop_wait(&self->resources.event_loop,
                                last.awaits_gpu ? event_loop_gpu_wait(self->update.advanced_at)
                                                : WAITER_INTERVAL,
                                error));
        }
    }
}

wsync_status sending_await_slot(wsync_producer *self, const lane *filled, wsync_error *error) {
    self->update.advanced_at = clock_now();
    event_loop_lock(&self->resources.event_loop);
    wsync_status status = tend_until(self, filled, error);
    event_loop_unlock(&self->resources.event_loop);
    return status;
}

wsync_status sending_await_outcomes(wsync_producer *self, wsync_error *error) {
    return sending_await_slot(self, NULL, error);
}

wsync_status sending_tend(wsync_producer *self, wsync_error *error) {
    int64_t now = clock_now();
    bool is_due = now - self->update.tended_at > TENDING_INTERVAL;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        /* Only this thread changes `announced`. */
        const lane *used = self->lanes[kind];
        is_due |= used->has_readers && self->machine.lanes[kind].announced < used->sealed;
    }
    if (!is_due) {
        return WSYNC_OK;
    }
    self->update.advanced_at = now;
    turn last;
    event_loop_lock(&self->resources.event_loop);
    wsync_status status = tend(self, &last, error);
    event_loop_unlock(&self->resources.event_loop);
    return status == WSYNC_OK ? waiter_check(&self->resources.event_loop.waiter, now, error)
                              : status;
}

bool sending_has_readers(const wsync_producer *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (self->lanes[kind]->has_readers) {
            return true;
        }
    }
    return false;
}

/* Afterwards no consumer is in the update, and no copy is running. */
static void stop(wsync_producer *self) {
    sending *update = &self->update;
    if (update->is_offered) {
        event_loop_lock(&self->resources.event_loop);
        if (update->failure.status != WSYNC_OK) {
            producer_machine_abort(&self->machine, &update->failure);
        }
        dispatch_review(self);
        report_count_bytes(self);
        event_loop_unlock(&self->resources.event_loop);
        dispatch_finish(self);
    }
    /* That lane only ever watches the caller's work. */
    plan_runner_assume_drained(&self->lanes[TRANSPORT_CUDA_DIRECT]->plan_runner);
    for (size_t i = 0; i < self->lane_count; i++) {
        self->lanes[i]->has_readers = false;
        plan_runner_drain_after_failure(&self->lanes[i]->plan_runner);
    }
    plan_runner_drain_after_failure(&self->quantizer.plan_runner);
}

wsync_status sending_end(wsync_producer *self, wsync_status status) {
    sending *update = &self->update;
    if (update->is_over) {
        return update->failure.status;
    }
    update->is_over = true;
    event_loop_set_eager(&self->resources.event_loop, false, false);
    update->failure.status = status;
    stop(self);
    rank_update_agree(self);
    event_loop_lock(&self->resources.event_loop);
    if (update->failure.status == WSYNC_OK && producer_machine_end_round(&self->machine)) {
        update->resumes = true;
    } else if (update->is_offered) {
        if (self->resources.values.rank == 0) {
            report_make(self);
        }
        producer_machine_close_update(&self->machine);
    }
    event_loop_unlock(&self->resources.event_loop);
    rank_update_share_report(self);
    return update->failure.status;
}

bool sending_resume(wsync_producer *self) {
    sending *update = &self->update;
    if (!update->resumes) {
        return false;
    }
    update->is_over = update->resumes = false;
    update->next_step = NEXT_STEP_NONE;
    update->started_senders = 0;
    update->earlier_wire_bytes += update->wire_bytes;
    update->wire_bytes = 0;
    self->resources.event_loop.waiter.progress =
        (wsync_progress){.struct_size = sizeof(wsync_progress)};
    if (update->failure.status != WSYNC_OK) {
        /* The other ranks could not be told. */
        (void)sending_end(self, update->failure.status);
    }
    return !update->is_over;
}

wsync_status sending_close(wsync_producer *self, wsync_report **report, wsync_error *error) {
    sending *update = &self->update;
    if (report != NULL) {
        *report = update->report;
    } else {
        wsync_report_destroy(update->report);
    }
    update->report = NULL;
    update->is_open = false;
    self->resources.event_loop.waiter.progress =
        (wsync_progress){.struct_size = sizeof(wsync_progress)};
    return update->failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &update->failure);
}
