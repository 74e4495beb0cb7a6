/* UCX's CUDA support works in whichever context is current on the calling thread. */
#ifndef COMMON_TRANSPORT_RDMA_GPU_CONTEXT_H
#define COMMON_TRANSPORT_RDMA_GPU_CONTEXT_H

#include <stdbool.h>

#include <weightsync/types.h>

/* Makes the GPU's context current, until this thread leaves it; calls do not nest. False, and
 * nothing to leave, if CUDA has no such GPU. */
bool gpu_context_enter(wsync_device gpu);
void gpu_context_leave(void);

#endif
