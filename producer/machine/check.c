/* Finding the tensors that no rank of a replica uses. Each rank names those that it does not use,
 * and all are answered together once the last has asked. */
#include <inttypes.h>

#include "producer/machine/machine.h"

/* Leaves in `common` the bits that `other` has too. */
static void intersect(blob *common, span other) {
    common->size = SMALLER(common->size, other.size);
    for (size_t i = 0; i < common->size; i++) {
        common->data[i] = (char)(common->data[i] & other.data[i]);
    }
    while (common->size > 0 && common->data[common->size - 1] == 0) {
        common->size--;
    }
}

static void answer(producer_machine *self, peer *last, int64_t now) {
    blob *common = &last->check.unused;
    FOR_SIBLINGS(sibling, self, last) {
        if (sibling->check.is_waiting) {
            intersect(common, blob_span(&sibling->check.unused));
        }
    }
    FOR_SIBLINGS(sibling, self, last) {
        if (!sibling->check.is_waiting) {
            continue;
        }
        sibling->check.is_waiting = false;
        sibling->check.has_passed = common->size == 0;
        sibling->progress_at = now;
        /* A consumer that is in no replica does not wait: the answer is its own question. */
        if (sibling->ranks > 1) {
            peer_send_in_update(self, sibling,
                                (message){.type = MESSAGE_CHECKED, .unused = blob_span(common)});
        }
    }
}

void check_receive(producer_machine *self, peer *from, const message *received, int64_t now) {
    if (from->phase != PEER_OFFERED && from->phase != PEER_READING) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it spoke out of turn");
        return;
    }
    if (received->unused.size > WSYNC_MAX_TENSORS / 8 ||
        !blob_assign(&from->check.unused, received->unused)) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "its request was too large");
        return;
    }
    if (!replica_has_place(self, from)) {
        return;
    }
    from->check.is_waiting = true;
    from->check.has_passed = false;
    from->check.asked_at = now;
    uint64_t waiting = 0;
    FOR_SIBLINGS(sibling, self, from) {
        waiting += sibling->check.is_waiting;
    }
    if (waiting >= from->ranks) {
        answer(self, from, now);
    }
}

static bool has_asked(const peer *sibling) {
    return sibling->check.is_waiting;
}

void check_review(producer_machine *self, peer *member, int64_t now) {
    if (!member->check.is_waiting) {
        return;
    }
    /* After the accept, a rank that makes no progress is dropped, and the others fail with it. */
    bool is_overdue = member->phase == PEER_OFFERED &&
                      now - member->check.asked_at > self->values->accept_timeout;
    FOR_SIBLINGS(sibling, self, member) {
        if (!peer_is_in_update(sibling) || sibling->check.is_waiting) {
            continue;
        }
        if (sibling->phase > member->phase) {
            peer_drop(self, member, WSYNC_ERR_INVALID,
                      "rank %" PRIu64 " of replica %s went on without looking for unused tensors",
                      sibling->rank, sibling->replica);
            return;
        }
        is_overdue = is_overdue && now - sibling->progress_at > self->values->timeout;
    }
    if (is_overdue) {
        peer_drop(self, member, WSYNC_ERR_TIMEOUT,
                  "it waited %.1f s for rank %" PRIu64 " of replica %s to name its unused tensors",
                  clock_seconds(now - member->check.asked_at),
                  replica_missing_rank(self, member, has_asked), member->replica);
    }
}
