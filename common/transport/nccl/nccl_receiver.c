/* A consumer's end of the nccl transport. docs/internals/nccl.md has the messages. */
#include "common/transport/nccl/nccl_receiver.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/transport/nccl/nccl_message.h"
#include "common/transport/nccl/nccl_peer_info.h"
#include "common/transport/nccl/nccl_turns.h"

/* A rank that aborts passes garbage on, and ends others' connecting. So a consumer that leaves by
 * itself first gives the producer time to halt the others. */
#define GRACE SECOND
/* A broadcast is finished here while its last bytes are still on their way to the next rank. */
#define LINGER (250 * MILLISECOND)

struct receiver {
    receiver_owner owner;
    char endpoint[SETTINGS_TEXT_BYTES];
    nccl_worker worker;
    nccl_turns turns;
    bool is_closing;

    /* From the last join. */
    uint64_t generation;
    nccl_membership membership;
    uint64_t first_broadcast;
    bool takes_turns;
    bool must_open;

    bool is_usable;   /* the communicator is open, and has met no error */
    uint64_t resets;  /* what NCCL did counts only if this has not changed meanwhile */
    int64_t close_at; /* 0 to keep the communicator */

    uint64_t epoch;
    uint64_t update;
    bool is_in_update; /* until it stops or fails */
    bool has_joined;   /* in this update */
    bool is_halted;    /* since the last join */
    uint64_t sizes[SETTINGS_MAX_SLOTS];
    uint64_t expected;
    uint64_t posted;
    uint64_t arrived;
    int64_t arrived_at;
    int64_t deadline; /* for the next sign of progress, while a chunk is expected */
    wsync_error failure;
};

static int64_t timeout_of(const receiver *self) {
    return self->owner.resources->values.timeout;
}

static void set_deadline(receiver *self, int64_t duration) {
    self->deadline = clock_now() + duration + NCCL_CONSUMER_MARGIN;
}

/* From now on `arrived` stays as it is, until a new communicator is open. */
static void mark_unusable(receiver *self, int64_t interrupt_at) {
    self->is_usable = false;
    self->must_open = false;
    self->resets++;
    self->posted = self->arrived;
    nccl_turns_restart(&self->turns, self->epoch, self->arrived);
    nccl_worker_interrupt(&self->worker, interrupt_at);
}

static void send_to_producer(receiver *self, nccl_message sent) {
    message envelope = {
        .epoch = self->epoch, .update = self->update, .consumer = self->owner.consumer};
    sent.generation = self->generation;
    nccl_message_send(&sent, envelope, &self->owner.resources->event_loop, self->owner.socket);
}

/* It must not wait for the thread or the GPU, since other consumers hold back calls meanwhile. */
static void propose_turns(receiver *self) {
    while (self->takes_turns && self->is_in_update && self->has_joined && !self->is_halted &&
           self->turns.proposed < self->expected) {
        nccl_message proposal = {.type = NCCL_PROPOSAL, .index = self->turns.proposed};
        proposal.turn = nccl_turns_propose(&self->turns);
        send_to_producer(self, proposal);
    }
}

static void halt(receiver *self, const wsync_error *cause) {
    self->is_halted = true;
    mark_unusable(self, clock_now());
    set_deadline(self, timeout_of(self));
    nccl_message halted = {.type = NCCL_HALTED, .index = self->arrived};
    if (cause != NULL) {
        halted.status = cause->status;
        halted.reason = span_of_text(cause->message);
    }
    send_to_producer(self, halted);
}

static void stop(receiver *self) {
    self->is_in_update = false;
    nccl_turns_restart(&self->turns, self->epoch, self->arrived);
    if (self->close_at == 0 && (!self->is_usable || self->posted > self->arrived)) {
        self->close_at = clock_now() + (self->membership.ranks > 2 ? GRACE : 0);
        mark_unusable(self, self->close_at);
    }
}

/* An error of NCCL's may be another rank's doing, so it only asks for a new communicator. Any other
 * error ends the update. */
static void fail_with(receiver *self, const wsync_error *cause) {
    halt(self, cause);
    if (cause->status != WSYNC_ERR_TRANSPORT) {
        (void)error_copy(&self->failure, cause);
        stop(self);
        event_loop_wake(&self->owner.resources->event_loop);
    }
}

static bool is_waiting(const receiver *self) {
    return self->is_in_update && self->arrived < self->expected;
}

static void check_deadline(receiver *self, int64_t now) {
    if (is_waiting(self) && now >= self->deadline) {
        wsync_error cause = WSYNC_ERROR_INIT;
        error_write(&cause, WSYNC_ERR_TIMEOUT,
                    "NCCL brought nothing from the producer on endpoint %s for more than %g s",
                    self->endpoint, clock_seconds(timeout_of(self)));
        fail_with(self, &cause);
    }
}

/* Whether work that began when `resets` had that value has succeeded, and still matters. */
static bool note_result(receiver *self, uint64_t resets, wsync_status status, wsync_error *error) {
    if (self->resets == resets && status != WSYNC_OK) {
        /* A consumer that awaits no chunk may have been left out for that reason, so the error does
         * not end its update. */
        error->status = is_waiting(self) ? status : WSYNC_ERR_TRANSPORT;
        fail_with(self, error);
    }
    return self->resets == resets;
}

static void open_communicator(receiver *self) {
    uint64_t resets = self->resets;
    wsync_error error = WSYNC_ERROR_INIT;
    self->must_open = false;
    set_deadline(self, nccl_time_to_connect(timeout_of(self)));
    if (note_result(self, resets, nccl_worker_open(&self->worker, self->membership, &error),
                    &error)) {
        self->is_usable = true;
        set_deadline(self, timeout_of(self));
    }
}

static void post(receiver *self) {
    uint64_t index = self->posted++;
    nccl_call call = {.verb =
                          index >= self->first_broadcast ? NCCL_CALL_BROADCAST : NCCL_CALL_RECEIVE,
                      .output = ring_slot(self->owner.ring, index),
                      .size = self->sizes[index % SETTINGS_MAX_SLOTS]};
    uint64_t resets = self->resets;
    wsync_error error = WSYNC_ERROR_INIT;
    set_deadline(self, nccl_time_to_connect(timeout_of(self)));
    if (note_result(self, resets, nccl_worker_queue(&self->worker, &call, 1, &error), &error)) {
        set_deadline(self, timeout_of(self));
        nccl_turns_note_posted(&self->turns);
    }
}

static void watch(receiver *self) {
    uint64_t resets = self->resets;
    uint64_t before = self->worker.finished;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = nccl_worker_watch(&self->worker, self->deadline, &error);
    if (note_result(self, resets, status, &error) && self->worker.finished > before) {
        self->arrived += self->worker.finished - before;
        self->arrived_at = clock_now();
        set_deadline(self, timeout_of(self));
        event_loop_wake(&self->owner.resources->event_loop);
    }
}

static int64_t run_step(void *context) {
    receiver *self = context;
    int64_t now = clock_now();
    check_deadline(self, now);
    bool can_receive = is_waiting(self) && self->has_joined && self->is_usable;
    if (self->must_open) {
        open_communicator(self);
    } else if (self->close_at != 0 && (now >= self->close_at || !self->worker.communicator)) {
        self->close_at = 0;
        nccl_worker_close(&self->worker);
    } else if (self->close_at != 0) {
        return self->close_at - now;
    } else if (self->is_closing) {
        return NCCL_WORKER_DONE;
    } else if (!can_receive) {
        return is_waiting(self) ? self->deadline - now : LONGEST_DURATION;
    } else if (self->takes_turns ? nccl_turns_is_due(&self->turns)
                                 : self->posted < self->expected) {
        post(self);
    } else if (self->arrived < self->posted) {
        watch(self);
    } else {
        return self->deadline - now;
    }
    return 0;
}

static wsync_status show_peer_info(receiver *self, resources *own, blob *peer_info,
                                   wsync_error *error) {
    nccl_peer_info shown;
    TRY(nccl_peer_info_own(&shown, own->gpu, error));
    if (self != NULL) {
        event_loop_lock(&own->event_loop);
        shown.generation = self->is_usable ? self->generation : 0;
        event_loop_unlock(&own->event_loop);
    }
    return nccl_peer_info_encode(&shown, peer_info, error);
}

static void destroy(receiver *self) {
    event_loop_lock(&self->owner.resources->event_loop);
    stop(self);
    if (self->close_at == 0) {
        self->close_at = LARGER(self->arrived_at + (self->membership.ranks > 2 ? LINGER : 0), 1);
    }
    self->is_closing = true;
    nccl_turns_leave(&self->turns);
    nccl_worker_wake(&self->worker);
    event_loop_unlock(&self->owner.resources->event_loop);
    nccl_worker_join(&self->worker);
    free(self);
}

static wsync_status create(receiver **made, receiver_owner owner, wsync_error *error) {
    receiver *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->owner = owner;
    self->failure = (wsync_error)WSYNC_ERROR_INIT;
    (void)snprintf(self->endpoint, sizeof(self->endpoint), "%s", owner.endpoint);
    wsync_status status = nccl_worker_start(&self->worker, owner.resources, NCCL_CONSUMER_MARGIN,
                                            run_step, self, error);
    event_loop_lock(&owner.resources->event_loop);
    nccl_turns_join(&self->turns, &self->worker);
    event_loop_unlock(&owner.resources->event_loop);
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

static void start(receiver *self, uint64_t epoch, uint64_t update) {
    self->epoch = epoch;
    self->update = update;
    self->is_in_update = true;
    self->has_joined = false;
    self->expected = self->posted = self->arrived = 0;
    self->deadline = 0;
    self->failure.status = WSYNC_OK;
    nccl_turns_restart(&self->turns, epoch, 0);
}

static void expect(receiver *self, uint64_t index, uint64_t size) {
    if (!is_waiting(self)) {
        self->deadline =
            LARGER(self->deadline, clock_now() + timeout_of(self) + NCCL_CONSUMER_MARGIN);
    }
    self->sizes[index % SETTINGS_MAX_SLOTS] = size;
    self->expected = index + 1;
    propose_turns(self);
    nccl_worker_wake(&self->worker);
}

static wsync_status count_arrived(receiver *self, int64_t now, uint64_t *count,
                                  wsync_error *error) {
    check_deadline(self, now);
    *count = self->arrived;
    return self->failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &self->failure);
}

static bool is_worth_keeping(const receiver *self) {
    return self->is_usable && !self->is_in_update;
}

static wsync_status take_invitation(receiver *self, const nccl_message *join, wsync_error *error) {
    if (join->id.size == 0) {
        return self->is_usable && !self->has_joined && join->generation == self->generation
                   ? WSYNC_OK
                   : error_set(error, WSYNC_ERR_TRANSPORT, "it has left that NCCL communicator");
    }
    if (join->id.size != sizeof(nccl_id) || join->rank == 0 || join->rank >= join->ranks ||
        join->ranks > NCCL_MAX_RANKS || join->most_blocks > NCCL_MAX_BLOCKS) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's NCCL invitation is malformed");
    }
    mark_unusable(self, clock_now());
    self->membership = (nccl_membership){.rank = (int)join->rank,
                                         .ranks = (int)join->ranks,
                                         .most_blocks = (int)join->most_blocks,
                                         .stays_on_host = join->stays_on_host};
    memcpy(self->membership.id.bytes, join->id.data, sizeof(nccl_id));
    self->must_open = true;
    self->close_at = 0;
    return WSYNC_OK;
}

static void receive_turn(receiver *self, const nccl_message *told) {
    if (!self->is_halted && !nccl_turns_agree(&self->turns, told->index, told->turn)) {
        wsync_error cause = WSYNC_ERROR_INIT;
        error_write(&cause, WSYNC_ERR_PROTOCOL,
                    "the producer's order of NCCL's calls is malformed");
        fail_with(self, &cause);
    }
}

static void receive(receiver *self, const message *envelope) {
    nccl_message received;
    if (!self->is_in_update ||
        codec_decode(&nccl_message_schema, envelope->body, &received, NULL) != WSYNC_OK) {
        return;
    }
    if (received.type == NCCL_HALT) {
        self->generation = received.generation;
        halt(self, NULL);
    } else if (received.type == NCCL_TURN) {
        receive_turn(self, &received);
    } else if (received.type == NCCL_JOIN) {
        wsync_error error = WSYNC_ERROR_INIT;
        wsync_status status = take_invitation(self, &received, &error);
        self->generation = received.generation;
        self->first_broadcast = received.index;
        self->takes_turns = received.takes_turns;
        self->has_joined = true;
        self->is_halted = false;
        set_deadline(self, timeout_of(self));
        nccl_worker_wake(&self->worker);
        if (status != WSYNC_OK) {
            fail_with(self, &error);
        }
        propose_turns(self);
    }
}

const receiver_ops nccl_receiver = {.peer_info = show_peer_info,
                                    .create = create,
                                    .destroy = destroy,
                                    .start = start,
                                    .expect = expect,
                                    .arrived = count_arrived,
                                    .stop = stop,
                                    .is_worth_keeping = is_worth_keeping,
                                    .receive = receive};
