/* Collectives on a GPU's memory: our own kernels where the ranks map each other, else NCCL. */
#ifndef COMMON_COLLECTIVE_GPU_GPU_H
#define COMMON_COLLECTIVE_GPU_GPU_H

#include "common/collective/gpu/gpu_call.h"
#include "common/collective/tuning.h"

typedef struct gpu_collectives gpu_collectives;

/* Collective. *self may be set on failure too, and must then be closed like any other. */
WSYNC_MUST_USE wsync_status gpu_open(gpu_collectives **self, rounds *shared, wsync_device device,
                                     group_algorithm algorithm, wsync_error *error);

/* Closing takes these three steps. gpu_drain waits for the queued calls. gpu_stop, after the rank
 * has left the link, ends what still runs, unmaps the other ranks' memory, and gives whether other
 * processes map this rank's. */
void gpu_drain(gpu_collectives *self);
bool gpu_stop(gpu_collectives *self);
void gpu_close(gpu_collectives *self);

bool gpu_is_capturing(wsync_device device, wsync_stream stream);

WSYNC_MUST_USE wsync_status gpu_run(gpu_collectives *self, const gpu_call *queued,
                                    wsync_error *error);

/* When this returns, the link knows of any failure of the stream's calls. */
WSYNC_MUST_USE wsync_status gpu_synchronize(gpu_collectives *self, wsync_stream stream,
                                            wsync_error *error);

#endif
