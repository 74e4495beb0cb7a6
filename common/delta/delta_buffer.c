#include "common/delta/delta_buffer.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/memory/pinned.h"

static delta_changes lay_out(char *memory, uint64_t bytes) {
    return (delta_changes){(uint16_t *)(memory + bytes), memory};
}

wsync_status delta_buffer_reserve(delta_buffer *self, wsync_device gpu, uint64_t tiles,
                                  uint64_t bytes, wsync_error *error) {
    if (self->on_host.bytes != NULL && gpu == self->gpu && tiles <= self->tiles &&
        bytes <= self->bytes) {
        return WSYNC_OK;
    }
    tiles = round_up(LARGER(2 * tiles, self->tiles) + 1, 2048);
    bytes = round_up(LARGER(bytes, self->bytes), 4096);
    delta_buffer_destroy(self);
    uint64_t size = bytes + tiles * sizeof(uint16_t);
    void *memory = NULL;
    void *mapped = NULL;
    if (gpu != WSYNC_CPU) {
        TRY(pinned_allocate_mapped(gpu, size, &memory, &mapped, error));
    } else if ((mapped = memory = aligned_alloc(4096, size)) == NULL) {
        return error_no_memory(error);
    }
    *self = (delta_buffer){gpu, tiles, bytes, lay_out(memory, bytes), lay_out(mapped, bytes)};
    return WSYNC_OK;
}

void delta_buffer_destroy(delta_buffer *self) {
    if (self->gpu != WSYNC_CPU) {
        pinned_release(self->gpu, self->on_host.bytes);
    } else {
        free(self->on_host.bytes);
    }
    *self = (delta_buffer){0};
}
