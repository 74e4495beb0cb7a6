/* A group's handle, for the files with its public calls and for the library's own groups. */
#ifndef COMMON_COLLECTIVE_GROUP_H
#define COMMON_COLLECTIVE_GROUP_H

#include "common/collective/buffer_set.h"
#include "common/collective/gpu/gpu.h"
#include "common/collective/host/host.h"

struct wsync_group {
    uint64_t process; /* that opened it */
    group_tuning tuning;
    group_link link;
    rounds rounds;
    host_collectives host;
    wsync_device device;   /* this rank's GPU; WSYNC_CPU until it has used one */
    gpu_collectives *gpu;  /* NULL until prepared */
    buffer_set *buffers;   /* the caller's, newest first */
    uint64_t buffers_made; /* gives each buffer the same number on all ranks */
    wsync_error failure;   /* where a call's steps write, since the caller's error is optional */
};

/* Refuses NULL, and a group that a forked child has inherited. */
WSYNC_MUST_USE wsync_status group_check_handle(const wsync_group *self, wsync_error *error);

/* Refuses a group or a device that this caller cannot use; then fails if the group has. */
WSYNC_MUST_USE wsync_status group_begin(wsync_group *self, call_kind kind, wsync_device device,
                                        wsync_error *error);

/* Takes the status of steps that wrote to `failure`. Unless it is WSYNC_OK, fails the group. */
WSYNC_MUST_USE wsync_status group_finish(wsync_group *self, call_kind kind, wsync_status status,
                                         wsync_error *error);

/* Adds the call and the group's name to an error, without failing the group. Gives `status`. */
wsync_status group_refuse(const wsync_group *self, call_kind kind, wsync_status status,
                          wsync_error *error);

#endif
