/* Copies of added tensors that cannot be packed before the caller takes them back. They are in host
 * memory, which a GPU reaches by pinning, and the memory is kept for later updates. */
#ifndef PRODUCER_SEND_BACKLOG_H
#define PRODUCER_SEND_BACKLOG_H

#include "common/copy/plan_runner.h"
#include "producer/send/tensor_list.h"

typedef struct backlog_block {
    memory_block memory;
    wsync_device writer; /* only one device uses it, so that its stream orders every reuse */
    uint64_t used;
    uint32_t last_entry; /* that it has a copy of */
} backlog_block;

/* Starts zeroed, but for its runner. */
typedef struct backlog {
    plan_runner runner;
    backlog_block *blocks;
    size_t count;
    size_t capacity;
    size_t newest;      /* the block of the last copy */
    uint64_t held;      /* bytes in use */
    uint64_t allowance; /* that it has grown to; 0 at first */
} backlog;

/* Whether that many more bytes are within its allowance. */
bool backlog_has_room(const backlog *self, uint64_t bytes);
/* Queues a copy of the entry on the runner's stream, and points the list's view at that. If there
 * is no room, the allowance doubles. */
WSYNC_MUST_USE wsync_status backlog_keep(backlog *self, tensor_list *list, uint32_t entry,
                                         wsync_error *error);
/* The packing of all entries before this one has been queued. */
void backlog_forget_before(backlog *self, uint32_t entry);
/* After an update: frees what it has grown to far beyond its first allowance. */
void backlog_trim(backlog *self);
/* Frees its memory; it can be used again. */
void backlog_release(backlog *self);

#endif
