/* A group's public calls to open, prepare, wait and close, and the checks that all calls share. */
#include "common/collective/group.h"

#include <stdlib.h>

#include "common/base/identity.h"

/* How long a rank that closes keeps GPU memory for other processes that still map it. */
#define LONGEST_LINGER (2 * SECOND)

static wsync_status open_parts(wsync_group *self, const settings *values, wsync_error *error) {
    TRY(link_open(&self->link, values, self->tuning, error));
    wsync_status status = rounds_open(&self->rounds, &self->link, !self->tuning.apart, error);
    if (status == WSYNC_OK) {
        status = host_open(&self->host, &self->rounds, self->tuning.algorithm, error);
    }
    return status == WSYNC_OK ? WSYNC_OK : link_fail(&self->link, error);
}

wsync_status group_open(const settings *values, group_tuning tuning, wsync_group **group,
                        wsync_error *error) {
    *group = NULL;
    wsync_group *self = calloc(1, sizeof *self);
    if (!self) {
        channel_close(tuning.listener);
        return error_no_memory(error);
    }
    self->process = identity_of_process();
    self->tuning = tuning;
    wsync_status status = open_parts(self, values, &self->failure);
    if (status != WSYNC_OK) {
        error_copy(error, &self->failure);
        error_add_context(error, "cannot open group %s", values->endpoint);
        wsync_group_close(self);
        return status;
    }
    *group = self;
    return WSYNC_OK;
}

wsync_status group_open_tuned(const wsync_settings *given, group_tuning tuning, wsync_group **group,
                              wsync_error *error) {
    if (!given || !group) {
        channel_close(tuning.listener);
        return error_set(error, WSYNC_ERR_INVALID, "a group needs settings and a place for it");
    }
    return group_open(settings_values(given), tuning, group, error);
}

wsync_status wsync_group_open(const wsync_settings *given, wsync_group **group,
                              wsync_error *error) {
    return group_open_tuned(given, (group_tuning){0}, group, error);
}

void wsync_group_close(wsync_group *group) {
    /* A forked child has neither the thread nor the mappings, and a lock may be held for ever. */
    if (!group || group->process != identity_of_process()) {
        return;
    }
    if (group->gpu) {
        gpu_drain(group->gpu);
    }
    /* Before anything that waits for the whole GPU, where other ranks may be waiting for us. */
    link_leave(&group->link);
    bool exported = group->gpu && gpu_stop(group->gpu);
    for (buffer_set *set = group->buffers; set; set = set->next) {
        exported = exported || set->exported_from_gpu;
        buffer_set_unmap(set);
    }
    if (exported) {
        link_linger(&group->link, SMALLER(LONGEST_LINGER, group->link.rendezvous.values.timeout));
    }
    while (group->buffers) {
        buffer_set *set = group->buffers;
        group->buffers = set->next;
        buffer_set_destroy(set);
    }
    if (group->gpu) {
        gpu_close(group->gpu);
    }
    host_close(&group->host);
    rounds_close(&group->rounds);
    link_close(&group->link);
    free(group);
}

int32_t wsync_group_rank(const wsync_group *group) {
    return group ? group->link.rank : -1;
}

int32_t wsync_group_world_size(const wsync_group *group) {
    return group ? group->link.ranks : 0;
}

void wsync_group_cancel(wsync_group *group) {
    if (group) {
        link_cancel(&group->link);
    }
}

wsync_status group_refuse(const wsync_group *self, call_kind kind, wsync_status status,
                          wsync_error *error) {
    error_add_context(error, "%s in group %s", call_name(kind), self->link.rendezvous.name);
    return status;
}

wsync_status group_finish(wsync_group *self, call_kind kind, wsync_status status,
                          wsync_error *error) {
    if (status == WSYNC_OK) {
        return WSYNC_OK;
    }
    link_fail(&self->link, &self->failure);
    return group_refuse(self, kind, error_copy(error, &self->failure), error);
}

wsync_status group_check_handle(const wsync_group *self, wsync_error *error) {
    if (!self) {
        return error_set(error, WSYNC_ERR_INVALID, "the group is NULL");
    }
    if (self->process != identity_of_process()) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "group %s was opened before a fork, and the child cannot use it",
                         self->link.rendezvous.name);
    }
    return WSYNC_OK;
}

static wsync_status check_device(const wsync_group *self, wsync_device device, wsync_error *error) {
    if (device == WSYNC_CPU || device == self->device) {
        return WSYNC_OK;
    }
    TRY(device_check(device, error));
    if (self->device != WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_INVALID, "this rank works with %s, so it cannot use %s",
                         device_name(self->device).text, device_name(device).text);
    }
    return WSYNC_OK;
}

wsync_status group_begin(wsync_group *self, call_kind kind, wsync_device device,
                         wsync_error *error) {
    TRY(group_check_handle(self, error));
    wsync_status status = check_device(self, device, error);
    if (status != WSYNC_OK) {
        return group_refuse(self, kind, status, error);
    }
    /* Every call needs all ranks, so if any rank is gone already this call cannot succeed. */
    return group_finish(self, kind, link_check(&self->link, true, &self->failure), error);
}

wsync_status wsync_group_prepare(wsync_group *group, wsync_device device, wsync_error *error) {
    TRY(group_begin(group, CALL_PREPARE, device, error));
    if (device == WSYNC_CPU || group->gpu) {
        return WSYNC_OK;
    }
    group->device = device;
    wsync_status status =
        gpu_open(&group->gpu, &group->rounds, device, group->tuning.algorithm, &group->failure);
    return group_finish(group, CALL_PREPARE, status, error);
}

static wsync_status await_stream(wsync_group *self, wsync_stream stream, wsync_error *error) {
    if (self->gpu) {
        return gpu_synchronize(self->gpu, stream, error);
    }
    if (self->device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    /* The group has only shared buffers on this GPU, but the stream may be writing to them. */
    const settings *values = &self->link.rendezvous.values;
    return device_wait_for_stream(self->device, stream, values->accept_timeout + values->timeout,
                                  &self->link.event_loop.waiter, error);
}

wsync_status wsync_group_synchronize(wsync_group *group, wsync_stream stream, wsync_error *error) {
    TRY(group_check_handle(group, error));
    wsync_status status = await_stream(group, stream, &group->failure);
    if (status == WSYNC_OK) {
        status = link_check(&group->link, false, &group->failure);
    }
    return group_finish(group, CALL_SYNCHRONIZE, status, error);
}
