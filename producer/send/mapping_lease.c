#include "producer/send/mapping_lease.h"

#include "common/transport/transport.h"

/* A consumer that takes longer still unmaps when it can. */
#define LONGEST_UNMAP_WAIT (2 * SECOND)
#define UNMAP_POLL_INTERVAL (200 * MICROSECOND)

void mapping_lease_start(mapping_lease *self) {
    event_loop_lock(&self->own->event_loop);
    self->publishes = 0;
    self->are_kept = false;
    event_loop_unlock(&self->own->event_loop);
}

static bool is_anyone_unmapping(const producer_machine *machine) {
    FOR_PEERS(next, machine) {
        if (!next->silent && (next->mapped & machine->detaching) != 0) {
            return true;
        }
    }
    return false;
}

/* With the lock held. The update has its outcome, so this wait is not one that a cancel ends. */
static void end_mappings(const mapping_lease *self) {
    event_loop *loop = &self->own->event_loop;
    int64_t deadline = clock_now() + SMALLER(self->own->values.timeout, LONGEST_UNMAP_WAIT);
    /* A consumer whose goodbye is still unread would otherwise be taken for dead. */
    event_loop_deliver(loop);
    producer_machine_detach(self->machine, transports_where(transport_maps_tensors));
    while (is_anyone_unmapping(self->machine) && clock_now() < deadline) {
        event_loop_unlock(loop);
        clock_sleep(UNMAP_POLL_INTERVAL);
        event_loop_lock(loop);
        event_loop_deliver(loop);
    }
    producer_machine_detach(self->machine, 0);
}

void mapping_lease_end_publish(mapping_lease *self, bool has_pages) {
    event_loop_lock(&self->own->event_loop);
    /* Allocators map pages in order to give them back. Other memory is meant to stay. */
    self->are_kept = ++self->publishes > LARGER(self->trial, (uint64_t)has_pages);
    if (!self->are_kept) {
        end_mappings(self);
    }
    event_loop_unlock(&self->own->event_loop);
}

void mapping_lease_recall(void *context) {
    mapping_lease *self = context;
    event_loop_lock(&self->own->event_loop);
    self->trial = self->are_kept ? LARGER(2 * self->trial, 2) : self->trial;
    self->publishes = 0;
    self->are_kept = false;
    event_loop_deliver(&self->own->event_loop);
    producer_machine_recall_tensors(self->machine);
    event_loop_unlock(&self->own->event_loop);
}
