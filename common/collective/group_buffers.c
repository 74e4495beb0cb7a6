/* The caller's shared buffers. */
#include "common/collective/group.h"

static wsync_status add_buffer(wsync_group *self, call_kind kind, wsync_device device, void *data,
                               uint64_t size, const wsync_shared_buffer **buffer,
                               wsync_error *error) {
    if (!buffer) {
        return error_set(error, WSYNC_ERR_INVALID, "there is no place for the buffer");
    }
    *buffer = NULL;
    TRY(group_begin(self, kind, device, error));
    group_call call = {.kind = kind, .on_gpu = device != WSYNC_CPU, .size = size};
    wsync_error outcome = WSYNC_ERROR_INIT;
    buffer_set *set = NULL;
    wsync_status status =
        buffer_set_create(&set, &self->rounds, &call, device, data, &outcome, &self->failure);
    TRY(group_finish(self, kind, status, error));
    if (!set) {
        return group_refuse(self, kind, error_copy(error, &outcome), error);
    }
    self->device = call.on_gpu ? device : self->device;
    set->number = ++self->buffers_made;
    set->next = self->buffers;
    self->buffers = set;
    *buffer = &set->shown;
    return WSYNC_OK;
}

wsync_status wsync_group_shared_buffer(wsync_group *group, wsync_device device, uint64_t size,
                                       const wsync_shared_buffer **buffer, wsync_error *error) {
    return add_buffer(group, CALL_ALLOCATE, device, NULL, size, buffer, error);
}

wsync_status wsync_group_register(wsync_group *group, wsync_device device, void *data,
                                  uint64_t size, const wsync_shared_buffer **buffer,
                                  wsync_error *error) {
    return add_buffer(group, CALL_REGISTER, device, data, size, buffer, error);
}

static wsync_status wait_for_all_ranks(wsync_group *self, const group_call *call,
                                       wsync_error *error) {
    return group_finish(self, CALL_FREE,
                        rounds_wait_for_all(&self->rounds, call, 0, &self->failure), error);
}

wsync_status wsync_group_free(wsync_group *group, const wsync_shared_buffer *buffer,
                              wsync_error *error) {
    TRY(group_check_handle(group, error));
    buffer_set **place = &group->buffers;
    while (*place && &(*place)->shown != buffer) {
        place = &(*place)->next;
    }
    buffer_set *set = *place;
    if (!set) {
        error_write(error, WSYNC_ERR_INVALID, "the buffer is not this group's, or has been freed");
        return group_refuse(group, CALL_FREE, WSYNC_ERR_INVALID, error);
    }
    *place = set->next;
    /* Unmapping and freeing may wait for the whole GPU, and a kernel there may be waiting for
     * this rank. So all ranks wait for each other before, between and after the two steps. */
    group_call call = {.kind = CALL_FREE, .size = set->shown.size, .detail = set->number};
    wsync_status status = group_begin(group, CALL_FREE, WSYNC_CPU, error);
    status = status == WSYNC_OK ? wait_for_all_ranks(group, &call, error) : status;
    buffer_set_unmap(set);
    status = status == WSYNC_OK ? wait_for_all_ranks(group, &call, error) : status;
    buffer_set_destroy(set);
    return status == WSYNC_OK ? wait_for_all_ranks(group, &call, error) : status;
}
