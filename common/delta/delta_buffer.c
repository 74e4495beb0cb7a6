#include "common/delta/delta_buffer.h"

#include "common/base/memory.h"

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
    TRY(gpu != WSYNC_CPU ? block_allocate_pinned(&self->memory, gpu, size, error)
                         : block_allocate(&self->memory, WSYNC_CPU, size, error));
    char *mapped = gpu != WSYNC_CPU ? self->memory.mapped : self->memory.data;
    *self = (delta_buffer){
        gpu, tiles, bytes, lay_out(self->memory.data, bytes), lay_out(mapped, bytes), self->memory};
    return WSYNC_OK;
}

void delta_buffer_destroy(delta_buffer *self) {
    block_free(&self->memory);
    *self = (delta_buffer){0};
}
