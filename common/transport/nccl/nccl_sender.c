/* The producer's end of the nccl transport. docs/internals/nccl.md has the messages.
 *
 * A rank that aborts may pass on garbage that looks complete. So when anything goes wrong, every
 * member is first halted, and says how many chunks it has; only then is the communicator
 * replaced. */
#include "common/transport/nccl/nccl_sender.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/transport/nccl/nccl_members.h"
#include "common/transport/nccl/nccl_message.h"
#include "common/transport/nccl/nccl_worker.h"

enum {
    MOST_RETRIES = 2 /* in a row, with the same members */
};

typedef enum sender_phase {
    SENDER_DOWN, /* no communicator, until a chunk needs one */
    SENDER_OPENING,
    SENDER_UP,
    SENDER_HALTING
} sender_phase;

struct sender {
    sender_owner owner;
    nccl_peer_info peer_info;
    nccl_worker worker;
    bool is_closing;

    sender_phase phase;
    uint64_t generation;
    bool is_busy; /* NCCL has work that reads a ring, or will */

    uint64_t epoch;
    uint64_t update;
    nccl_members members;

    int64_t halted_at;
    bool has_shrunk;         /* since the communicator was made */
    wsync_error first_error; /* NCCL's first error since then */
    nccl_member *reporter;   /* the member that met it; NULL for this end */
    int retries;

    /* The thread's alone. */
    nccl_id id;
    bool has_id;
    nccl_call *calls;
    size_t call_capacity;
};

static int64_t timeout_of(const sender *self) {
    return self->owner.resources->values.timeout;
}

static void send_to(sender *self, const nccl_member *to, nccl_message sent) {
    sent.generation = self->generation;
    nccl_message_send(&sent, (message){.epoch = self->epoch, .update = self->update},
                      &self->owner.resources->event_loop, to->address);
}

static void halt(sender *self) {
    if (self->phase != SENDER_OPENING && self->phase != SENDER_UP) {
        return;
    }
    self->phase = SENDER_HALTING;
    self->halted_at = clock_now();
    nccl_worker_interrupt(&self->worker, self->halted_at);
    for (size_t i = 0; i < self->members.count; i++) {
        self->members.all[i].has_halted = false;
        if (self->members.all[i].is_live) {
            send_to(self, &self->members.all[i], (nccl_message){.type = NCCL_HALT});
        }
    }
}

/* A member that needed no chunk can finish while the communicator is still being made, and will
 * then never complete it. So that also calls for a new communicator. */
static void remove_member(sender *self, nccl_member *gone, bool finished) {
    gone->is_live = false;
    if (gone->rank != 0 && (!finished || self->phase != SENDER_UP)) {
        self->has_shrunk = true;
        halt(self);
    }
    nccl_worker_wake(&self->worker);
}

static void lose(sender *self, nccl_member *lost, const wsync_error *cause) {
    if (lost->is_live) {
        remove_member(self, lost, false);
        self->owner.lose(self->owner.context, lost->consumer, cause);
        event_loop_wake(&self->owner.resources->event_loop);
    }
}

static void give_up(sender *self, const wsync_error *cause) {
    for (size_t i = 0; i < self->members.count; i++) {
        lose(self, &self->members.all[i], cause);
    }
    halt(self);
}

/* No member is lost for this yet. NCCL often sees a death before the state machine does, and one
 * that goes on over tcp must first have stopped trusting the communicator. */
static void note_error(sender *self, nccl_member *reporter, const wsync_error *cause) {
    if (self->first_error.status == WSYNC_OK) {
        (void)error_copy(&self->first_error, cause);
        self->reporter = reporter;
    }
    halt(self);
}

/* Whether work that began in that phase has succeeded, and still matters. */
static bool note_result(sender *self, sender_phase phase, wsync_status status, wsync_error *error) {
    error->status = status;
    if (self->phase == phase && status != WSYNC_OK) {
        note_error(self, NULL, error);
    }
    return self->phase == phase && status == WSYNC_OK;
}

/* A consumer runs one kernel for each producer, and all must fit on its GPU at once. */
static int most_blocks(const sender *self) {
    int producers = self->owner.resources->values.world_size;
    return producers > 2 ? LARGER(NCCL_MAX_BLOCKS / producers, 1) : 0;
}

/* Only with several producers does a consumer have the calls of several communicators to order. */
static bool takes_turns(const sender *self) {
    return self->owner.resources->values.world_size > 1;
}

/* It must not wait for the thread, which may be inside a call that a consumer has put behind these.
 */
static void tell_turns(sender *self) {
    if (!takes_turns(self) || (self->phase != SENDER_OPENING && self->phase != SENDER_UP)) {
        return;
    }
    nccl_members_agree(&self->members, true);
    for (nccl_member *next = self->members.all; next < self->members.all + self->members.count;
         next++) {
        for (; next->told < next->agreed; next->told++) {
            send_to(self, next,
                    (nccl_message){.type = NCCL_TURN,
                                   .index = next->told,
                                   .turn = next->chunks[next->told % SETTINGS_MAX_SLOTS].turn});
        }
    }
    nccl_worker_wake(&self->worker);
}

/* Tells each member with a rank to join. An empty id stands for the communicator that it is in. */
static void invite(sender *self, span id) {
    self->has_shrunk = false;
    self->first_error.status = WSYNC_OK;
    for (size_t i = 0; i < self->members.count; i++) {
        const nccl_member *invited = &self->members.all[i];
        if (invited->rank != 0) {
            send_to(self, invited,
                    (nccl_message){.type = NCCL_JOIN,
                                   .id = id,
                                   .rank = (uint64_t)invited->rank,
                                   .ranks = self->members.ranked_count + 1,
                                   .most_blocks = (uint64_t)most_blocks(self),
                                   .stays_on_host = self->members.stays_on_host,
                                   .takes_turns = takes_turns(self),
                                   .index = self->members.first_broadcast});
        }
    }
}

static void make_id(sender *self) {
    wsync_error error = WSYNC_ERROR_INIT;
    event_loop_unlock(&self->owner.resources->event_loop);
    self->has_id = nccl_make_id(self->owner.resources->gpu, &self->id, &error) == WSYNC_OK;
    event_loop_lock(&self->owner.resources->event_loop);
    if (!self->has_id) {
        give_up(self, &error);
    }
}

static void open_communicator(sender *self) {
    self->phase = SENDER_OPENING;
    self->generation = identity_random();
    self->has_id = false;
    nccl_members_assign_ranks(&self->members);
    log_write(WSYNC_LOG_DEBUG, "making an NCCL communicator of %zu ranks",
              self->members.ranked_count + 1);
    invite(self, (span){self->id.bytes, sizeof(self->id)});
    nccl_membership membership = {self->id, 0, (int)self->members.ranked_count + 1,
                                  most_blocks(self), self->members.stays_on_host};
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = nccl_worker_open(&self->worker, membership, &error);
    self->is_busy = false;
    if (note_result(self, SENDER_OPENING, status, &error)) {
        self->phase = SENDER_UP;
    }
}

static void post(sender *self) {
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = WSYNC_OK;
    if (array_reserve(&self->calls, &self->call_capacity, self->members.count, sizeof(nccl_call))) {
        self->is_busy = true;
        size_t count = nccl_members_plan(&self->members, self->calls);
        status = nccl_worker_queue(&self->worker, self->calls, count, &error);
    } else {
        status = error_no_memory(&error);
    }
    (void)note_result(self, SENDER_UP, status, &error);
}

static void watch(sender *self) {
    nccl_worker *worker = &self->worker;
    int64_t allowed = timeout_of(self) + NCCL_PRODUCER_MARGIN;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = nccl_worker_watch(worker, worker->moved_at + allowed, &error);
    if (status == WSYNC_OK && clock_now() - worker->moved_at > allowed) {
        status = error_set(&error, WSYNC_ERR_TIMEOUT, "NCCL moved nothing for more than %g s",
                           clock_seconds(timeout_of(self)));
    }
    if (note_result(self, SENDER_UP, status, &error)) {
        self->is_busy = worker->finished < worker->queued;
    }
}

/* With everyone halted. A broken connection that no departure explains is retried, but not for
 * ever. */
static void retry_or_give_up(sender *self) {
    self->phase = SENDER_DOWN;
    if (self->has_shrunk || self->first_error.status == WSYNC_OK) {
        self->retries = 0;
    } else if (self->first_error.status == WSYNC_ERR_TRANSPORT && self->retries++ < MOST_RETRIES) {
        log_write(WSYNC_LOG_WARNING, "trying a new communicator: %s", self->first_error.message);
    } else if (self->reporter != NULL) {
        self->retries = 0;
        lose(self, self->reporter, &self->first_error);
    } else {
        give_up(self, &self->first_error);
    }
}

static int64_t await_halts(sender *self) {
    int64_t left = self->halted_at + timeout_of(self) - clock_now();
    for (size_t i = 0; i < self->members.count; i++) {
        nccl_member *asked = &self->members.all[i];
        if (asked->is_live && !asked->has_halted) {
            if (left > 0) {
                return left;
            }
            wsync_error cause = WSYNC_ERROR_INIT;
            error_write(&cause, WSYNC_ERR_TIMEOUT, "it did not answer for %g s",
                        clock_seconds(timeout_of(self)));
            lose(self, asked, &cause);
        }
    }
    retry_or_give_up(self);
    return 0;
}

static int64_t run_step(void *context) {
    sender *self = context;
    nccl_worker *worker = &self->worker;
    bool has_chunks = nccl_members_lack_chunks(&self->members);
    if (self->phase == SENDER_HALTING) {
        return await_halts(self);
    }
    if (self->phase == SENDER_UP && !takes_turns(self)) {
        nccl_members_agree(&self->members, false);
    }
    if (self->phase == SENDER_DOWN && has_chunks) {
        (self->has_id ? open_communicator : make_id)(self);
    } else if (self->phase == SENDER_DOWN && worker->communicator != NULL) {
        nccl_worker_close(worker);
        self->is_busy = false;
    } else if (nccl_members_have_call(&self->members) &&
               worker->queued - worker->finished < NCCL_WORKER_DEPTH) {
        post(self);
    } else if (worker->finished < worker->queued) {
        watch(self);
    } else {
        return self->is_closing ? NCCL_WORKER_DONE : LONGEST_DURATION;
    }
    return 0;
}

static void forget_communicator(sender *self) {
    self->phase = SENDER_DOWN;
    nccl_worker_interrupt(&self->worker, clock_now());
}

static void destroy(sender *self) {
    event_loop_lock(&self->owner.resources->event_loop);
    self->members.count = 0;
    self->is_closing = true;
    forget_communicator(self);
    event_loop_unlock(&self->owner.resources->event_loop);
    nccl_worker_join(&self->worker);
    free(self->calls);
    nccl_members_destroy(&self->members);
    free(self);
}

static wsync_status create(sender **made, sender_owner owner, wsync_error *error) {
    nccl_peer_info peer_info;
    TRY(nccl_peer_info_own(&peer_info, owner.resources->gpu, error));
    sender *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->owner = owner;
    self->peer_info = peer_info;
    self->first_error = (wsync_error)WSYNC_ERROR_INIT;
    wsync_status status = nccl_worker_start(&self->worker, owner.resources, NCCL_PRODUCER_MARGIN,
                                            run_step, self, error);
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

static wsync_status read_peer_info(const sender *self, span bytes, nccl_peer_info *shown,
                                   wsync_error *error) {
    TRY(nccl_peer_info_decode(shown, bytes, error));
    return nccl_peer_info_compare(shown, &self->peer_info, "the producer", error);
}

static wsync_status admit(sender *self, span peer_info, const span *admitted, size_t count,
                          wsync_error *error) {
    nccl_peer_info shown;
    TRY(read_peer_info(self, peer_info, &shown, error));
    for (size_t i = 0; i < count; i++) {
        nccl_peer_info other;
        if (read_peer_info(self, admitted[i], &other, NULL) == WSYNC_OK) {
            TRY(nccl_peer_info_compare(&shown, &other, "another consumer", error));
        }
    }
    return WSYNC_OK;
}

static wsync_status start(sender *self, uint64_t epoch, uint64_t update,
                          const recipient *recipients, size_t count, wsync_error *error) {
    if (count >= NCCL_MAX_RANKS) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED, "NCCL serves at most %d consumers",
                         NCCL_MAX_RANKS - 1);
    }
    TRY(nccl_members_reset(&self->members, count, error));
    self->epoch = epoch;
    self->update = update;
    self->retries = 0;
    for (size_t i = 0; i < count; i++) {
        wsync_error cause = WSYNC_ERROR_INIT;
        if (nccl_members_add(&self->members, &recipients[i], &self->peer_info, &cause) !=
            WSYNC_OK) {
            lose(self, &self->members.all[i], &cause);
        }
    }
    if (self->phase == SENDER_UP && !self->is_busy &&
        nccl_members_restore_ranks(&self->members, self->generation)) {
        invite(self, (span){0});
    } else {
        forget_communicator(self);
    }
    return WSYNC_OK;
}

static void send_chunk(sender *self, const outgoing_chunk *chunk) {
    /* A new member forces a new communicator only at its first chunk, so a member that wants
     * nothing never does. */
    if (!nccl_members_add_chunk(&self->members, chunk)) {
        halt(self);
    }
    nccl_worker_wake(&self->worker);
}

static void drop(sender *self, uint64_t consumer, bool finished) {
    nccl_member *gone = nccl_members_find(&self->members, consumer);
    if (gone != NULL) {
        remove_member(self, gone, finished);
        tell_turns(self);
    }
}

static void finish(sender *self) {
    event_loop *lock = &self->owner.resources->event_loop;
    for (int64_t start = clock_now(), now = start; now - start < timeout_of(self);
         now = clock_now()) {
        event_loop_lock(lock);
        bool is_busy = self->is_busy;
        nccl_worker_wake(&self->worker);
        event_loop_unlock(lock);
        if (!is_busy) {
            return;
        }
        clock_sleep(SMALLER(now - start, MILLISECOND));
    }
}

static bool is_worth_keeping(const sender *self) {
    return self->phase == SENDER_UP && !self->is_busy;
}

static void receive_proposal(sender *self, nccl_member *from, const nccl_message *proposal) {
    if (proposal->generation != self->generation ||
        (self->phase != SENDER_OPENING && self->phase != SENDER_UP)) {
        return;
    }
    if (proposal->turn > NCCL_MAX_TURN ||
        !nccl_member_propose(from, proposal->index, proposal->turn)) {
        wsync_error cause = WSYNC_ERROR_INIT;
        error_write(&cause, WSYNC_ERR_PROTOCOL, "it miscounted its chunks");
        lose(self, from, &cause);
    }
    tell_turns(self);
}

static void receive_halted(sender *self, nccl_member *from, const nccl_message *halted) {
    wsync_error cause = WSYNC_ERROR_INIT;
    if (halted->status != WSYNC_OK && nccl_message_failure(halted, &cause) != WSYNC_ERR_TRANSPORT) {
        lose(self, from, &cause);
        return;
    }
    if (halted->generation != self->generation || self->phase == SENDER_DOWN ||
        (self->phase == SENDER_HALTING && from->has_halted)) {
        return;
    }
    if (halted->index > from->sent || from->announced - halted->index > SETTINGS_MAX_SLOTS) {
        error_write(&cause, WSYNC_ERR_PROTOCOL, "it miscounted its chunks");
        lose(self, from, &cause);
        return;
    }
    if (self->phase != SENDER_HALTING) {
        (void)nccl_message_failure(halted, &cause);
        note_error(self, from, &cause);
    }
    from->has_halted = true;
    from->sent = halted->index;
    nccl_worker_wake(&self->worker);
}

static void receive(sender *self, channel_peer from, const message *received) {
    nccl_message told;
    if (codec_decode(&nccl_message_schema, received->body, &told, NULL) != WSYNC_OK) {
        return;
    }
    for (nccl_member *next = self->members.all; next < self->members.all + self->members.count;
         next++) {
        if (next->is_live && next->address == from && told.type == NCCL_HALTED) {
            receive_halted(self, next, &told);
        } else if (next->is_live && next->address == from && told.type == NCCL_PROPOSAL) {
            receive_proposal(self, next, &told);
        }
    }
}

const sender_ops nccl_sender = {.create = create,
                                .destroy = destroy,
                                .admit = admit,
                                .start = start,
                                .send = send_chunk,
                                .drop = drop,
                                .finish = finish,
                                .is_worth_keeping = is_worth_keeping,
                                .receive = receive};
