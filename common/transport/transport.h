/* How bytes move between a producer and a consumer: memory that both can reach, or a ring at each
 * end with a sender and a receiver between them.
 *
 * The producer serves a route and gets a ticket for it; a consumer opens the route by that
 * ticket. */
#ifndef COMMON_TRANSPORT_TRANSPORT_H
#define COMMON_TRANSPORT_TRANSPORT_H

#include "common/memory/shared_buffer.h"
#include "common/plan/plan.h"
#include "common/settings/settings.h"
#include "common/tensor/view_list.h"
#include "common/transport/sender_receiver.h"

/* Starts zeroed. */
typedef struct route {
    uint64_t generation; /* the producer's name for it; 0 if it is closed */
    wsync_device device; /* that reaches its memory */
    shared_buffer *buffers;
    size_t buffer_count;
    uint64_t chunk_bytes; /* every chunk but the last has this size */
    uint64_t slots;

    /* A ring. One in host memory is pinned for the first GPU that uses it. */
    uint64_t slot_stride;
    wsync_device pinned_for;
    void *pinned;

    /* A consumer's ring of its own is filled by this. */
    const receiver_ops *receiver_ops;
    receiver *receiver;

    /* cuda-direct. */
    device_allocation *allocations; /* the producer's, one for each buffer */
    wsync_view *sources;            /* a consumer's views of the producer's tensors, unnamed */
    int64_t *strides;
    bool casts;   /* some source's dtype is not the manifest's */
    void *scales; /* a consumer's own, for the tensors that it quantises */
} route;

/* What the producer has to offer. */
typedef struct route_request {
    const settings *values;
    wsync_device gpu;       /* WSYNC_CPU if it has none */
    const manifest *sent;   /* of the registered tensors */
    const wsync_view *held; /* one for each of its entries */
    const manifest *pieces; /* all that the route will ever carry; NULL if that is not known */
} route_request;

/* Both may leave the route partly made when they fail: close it. */
typedef struct transport_ops {
    wsync_status (*serve)(route *self, const route_request *supply, blob *ticket,
                          wsync_error *error);
    /* The ticket is not trusted. `gpu` is the consumer's, or WSYNC_CPU. */
    wsync_status (*open)(route *self, span ticket, const manifest *tensors, wsync_device gpu,
                         wsync_error *error);
    bool needs_gpus;
    /* Both NULL if the ends share memory, and so must share a host. */
    const sender_ops *sender;
    const receiver_ops *receiver;
    /* Wrong bytes can seem to have arrived, so they are checked whatever the settings say. */
    bool needs_digests;
} transport_ops;

extern const transport_ops cuda_direct_transport;
extern const transport_ops cuda_ipc_transport;
extern const transport_ops nccl_transport;
extern const transport_ops shm_transport;
extern const transport_ops tcp_transport;

const transport_ops *transport_ops_of(transport_kind kind);
/* TRANSPORT_AUTO for a name that is no transport's. */
transport_kind transport_from_name(span name);
/* The transport whose sender or receiver a message is for; TRANSPORT_AUTO if it is for a state
 * machine. */
transport_kind transport_of_message(const message *received);

/* After the device has finished with it, and without the event loop's lock. Leaves it zeroed. */
void route_close(route *self);

/* How many chunks a stream of this size is cut into, and the part of it that one of them holds. */
static inline uint64_t route_chunk_count(const route *self, uint64_t payload_bytes) {
    return round_up(payload_bytes, self->chunk_bytes) / self->chunk_bytes;
}

static inline byte_range route_chunk_range(const route *self, uint64_t chunk,
                                           uint64_t payload_bytes) {
    uint64_t begin = chunk * self->chunk_bytes;
    return byte_range_overlap((byte_range){begin, begin + self->chunk_bytes},
                              (byte_range){0, payload_bytes});
}

/* Where a chunk lies in a ring. */
typedef struct route_slot {
    char *data;
    wsync_device device;
    uint64_t gpu_address; /* for the kernels of the GPU that it was asked for */
} route_slot;

/* `gpu` is WSYNC_CPU if no kernel of a GPU will touch the slot. */
WSYNC_MUST_USE wsync_status ring_slot(route *self, uint64_t chunk, wsync_device gpu,
                                      route_slot *slot, wsync_error *error);

/* On a consumer: where entry `index` of the manifest that the route was opened with lies. */
plan_side direct_side(const route *self, const manifest *tensors, size_t index);

/* On the producer: sets *moved if an allocation behind the route was freed and another took its
 * address. Fails if nothing did. */
WSYNC_MUST_USE wsync_status direct_check(const route *self, const view_list *registered,
                                         bool *moved, wsync_error *error);

#endif
