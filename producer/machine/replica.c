/* The ranks of a replica start an update together, and are granted their commits together or not at
 * all. A consumer that is in no replica is treated as a replica of one. */
#include <inttypes.h>

#include "producer/machine/machine.h"

bool peer_is_sibling(const peer *a, const peer *b) {
    return a == b || (a->ranks > 1 && b->ranks > 1 && strcmp(a->replica, b->replica) == 0);
}

static bool has_accepted(const peer *member) {
    return member->phase == PEER_READING || member->phase == PEER_PREPARED;
}

peer *replica_next(producer_machine *self, peer *of, peer *after) {
    if (of->ranks <= 1) {
        return after == NULL ? of : NULL;
    }
    for (peer *next = after != NULL ? after + 1 : self->peers;
         next < self->peers + self->peer_count; next++) {
        if (peer_is_sibling(of, next)) {
            return next;
        }
    }
    return NULL;
}

static void explain_loss(wsync_error *failure, const peer *lost) {
    error_write(failure, WSYNC_ERR_PEER, "rank %" PRIu64 " of replica %s (%s) failed: %s",
                lost->rank, lost->replica, lost->name, lost->failure.message);
}

void replica_fail_with(producer_machine *self, peer *member, const peer *lost) {
    explain_loss(&member->failure, lost);
    peer_dismiss(self, member, PEER_FAILED, self->phase == PRODUCER_OFFERING);
    member->answered = true;
}

static bool clashes(peer *joining, const peer *sibling, wsync_error *failure) {
    /* One rank's refusal fails its replica, unless that consumer has gone since, or was itself
     * refused for having another's rank. */
    if (sibling->phase == PEER_FAILED && sibling->answered && !sibling->gone &&
        !sibling->is_duplicate_rank) {
        explain_loss(failure, sibling);
        return true;
    }
    if ((has_accepted(sibling) || sibling->check.is_waiting) &&
        (sibling->rank == joining->rank || sibling->ranks != joining->ranks)) {
        joining->is_duplicate_rank = true;
        error_write(failure, WSYNC_ERR_MISMATCH,
                    "it is rank %" PRIu64 " of %" PRIu64 " in replica %s, but %s is rank %" PRIu64
                    " of %" PRIu64 "; each replica needs a name of its own",
                    joining->rank, joining->ranks, joining->replica, sibling->name, sibling->rank,
                    sibling->ranks);
        return true;
    }
    return false;
}

bool replica_has_place(producer_machine *self, peer *joining) {
    FOR_SIBLINGS(sibling, self, joining) {
        if (sibling != joining && clashes(joining, sibling, &joining->failure)) {
            peer_dismiss(self, joining, PEER_FAILED, true);
            joining->answered = true;
            return false;
        }
    }
    return true;
}

void replica_admit(producer_machine *self, peer *joining) {
    if (!replica_has_place(self, joining)) {
        return;
    }
    uint64_t accepted = 0;
    FOR_SIBLINGS(sibling, self, joining) {
        accepted += has_accepted(sibling);
    }
    FOR_SIBLINGS(sibling, self, joining) {
        sibling->answered |= has_accepted(sibling) && accepted >= joining->ranks;
    }
}

void replica_prepare(producer_machine *self, peer *prepared) {
    prepared->phase = PEER_PREPARED;
    FOR_SIBLINGS(sibling, self, prepared) {
        if (sibling->phase == PEER_READING) {
            return;
        }
    }
    /* Grant all before sending to any. A send that finds a rank dead would otherwise fail the rest,
     * although earlier ranks have already been told to commit. */
    FOR_SIBLINGS(sibling, self, prepared) {
        sibling->phase = sibling->phase == PEER_PREPARED ? PEER_GRANTED : sibling->phase;
    }
    FOR_SIBLINGS(sibling, self, prepared) {
        if (sibling->phase == PEER_GRANTED) {
            sibling->progress_at = prepared->progress_at;
            peer_send_in_update(self, sibling, (message){.type = MESSAGE_COMMIT});
        }
    }
}

void replica_lose(producer_machine *self, peer *lost) {
    bool is_offering = self->phase == PRODUCER_OFFERING;
    FOR_SIBLINGS(sibling, self, lost) {
        if (!has_accepted(sibling)) {
            continue;
        }
        if (is_offering && !lost->answered) {
            sibling->answered = false; /* a replacement may still come */
        } else {
            replica_fail_with(self, sibling, lost);
        }
    }
}

static bool is_replaced(producer_machine *self, peer *lost) {
    FOR_SIBLINGS(sibling, self, lost) {
        if (sibling->rank == lost->rank && peer_is_in_update(sibling)) {
            return true;
        }
    }
    return false;
}

/* Whether `member` must fail because `lost` has. In an update by invitation no replacement can
 * come. But after a mere refusal, a rank that has not answered keeps its offer: its caller is about
 * to poll, and would otherwise wait for an offer that never comes. */
static bool fails_with(const producer_machine *self, const peer *member, const peer *lost) {
    return member->check.is_waiting ||
           (self->rules.by_invitation && (has_accepted(member) || lost->gone || lost->silent));
}

void replica_review(producer_machine *self, peer *member) {
    bool is_offering = self->phase == PRODUCER_OFFERING;
    if (!member->check.is_waiting &&
        !(self->rules.by_invitation && is_offering && peer_is_in_update(member))) {
        return;
    }
    FOR_SIBLINGS(lost, self, member) {
        if (lost->phase == PEER_FAILED && !lost->is_duplicate_rank &&
            fails_with(self, member, lost) && !is_replaced(self, lost)) {
            replica_fail_with(self, member, lost);
            return;
        }
    }
}

uint64_t replica_missing_rank(producer_machine *self, peer *member,
                              bool (*is_there)(const peer *sibling)) {
    for (uint64_t rank = 0;; rank++) {
        bool is_here = false;
        FOR_SIBLINGS(sibling, self, member) {
            is_here = is_here || (sibling->rank == rank && is_there(sibling));
        }
        if (!is_here) {
            return rank;
        }
    }
}
