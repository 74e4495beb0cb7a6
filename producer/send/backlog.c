#include "producer/send/backlog.h"

#include <stdlib.h>

/* The largest batch of a load, which its consumer reads from one rank before it turns to the next.
 */
#define FIRST_ALLOWANCE (UINT64_C(256) << 20)
#define SMALLEST_BLOCK (UINT64_C(16) << 20)

bool backlog_has_room(const backlog *self, uint64_t bytes) {
    return self->held == 0 || self->held + bytes <= LARGER(self->allowance, FIRST_ALLOWANCE);
}

static bool fits(const backlog_block *block, wsync_device writer, uint64_t room) {
    return block->writer == writer && block->memory.size - block->used >= room;
}

/* Goes on in the newest block or starts an empty one, so that older blocks fall empty in turn. */
static wsync_status choose_block(backlog *self, wsync_device writer, uint64_t room,
                                 wsync_error *error) {
    if (self->count > 0 && fits(&self->blocks[self->newest], writer, room)) {
        return WSYNC_OK;
    }
    size_t index = 0;
    while (index < self->count &&
           (self->blocks[index].used > 0 || !fits(&self->blocks[index], writer, room))) {
        index++;
    }
    if (index == self->count) {
        if (!array_reserve(&self->blocks, &self->capacity, index + 1, sizeof(backlog_block))) {
            return error_no_memory(error);
        }
        self->blocks[index] = (backlog_block){.writer = writer};
        TRY(block_allocate(&self->blocks[index].memory, WSYNC_CPU, LARGER(room, SMALLEST_BLOCK),
                           error));
        self->count++;
    }
    self->newest = index;
    return WSYNC_OK;
}

wsync_status backlog_keep(backlog *self, tensor_list *list, uint32_t entry, wsync_error *error) {
    wsync_view *view = &list->views[entry];
    uint32_t index = list->origins[entry].view;
    const manifest_entry *given = &list->given.described.entries[index];
    uint64_t room = round_up(given->bytes, 256);
    if (!backlog_has_room(self, given->bytes)) {
        self->allowance = 2 * (self->held + room);
    }
    TRY(choose_block(self, view->device, room, error));
    backlog_block *block = &self->blocks[self->newest];
    TRY(view->device != WSYNC_CPU ? block_pin(&block->memory, view->device, error) : WSYNC_OK);
    char *place =
        (view->device != WSYNC_CPU ? block->memory.mapped : block->memory.data) + block->used;
    block->used += room;
    block->last_entry = entry;
    self->held += room;
    plan_copy copy = {.tensors = &list->given.described,
                      .tensor = index,
                      .device = view->device,
                      .source = plan_side_of_view(view),
                      .target = {.address = (uintptr_t)place, .dtype = view->dtype},
                      .store = true,
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = COPY_NO_DIGEST};
    TRY(plan_add(plan_runner_start_once(&self->runner, NULL), &copy, payload_range_of(given),
                 error));
    view->data = place;
    view->strides = NULL;
    return plan_runner_run_once(&self->runner, NULL, 0, error);
}

void backlog_forget_before(backlog *self, uint32_t entry) {
    for (size_t i = 0; self->held > 0 && i < self->count; i++) {
        if (self->blocks[i].last_entry < entry) {
            self->held -= self->blocks[i].used;
            self->blocks[i].used = 0;
        }
    }
}

void backlog_trim(backlog *self) {
    size_t kept = 0;
    for (uint64_t bytes = 0; kept < self->count && bytes < 2 * FIRST_ALLOWANCE; kept++) {
        bytes += self->blocks[kept].memory.size;
    }
    backlog_forget_before(self, NO_TENSOR);
    while (self->count > kept) {
        block_free(&self->blocks[--self->count].memory);
    }
    self->newest = 0;
}

void backlog_release(backlog *self) {
    for (size_t i = 0; i < self->count; i++) {
        block_free(&self->blocks[i].memory);
    }
    free(self->blocks);
    plan_runner_release(&self->runner);
    *self = (backlog){.runner = self->runner};
}
