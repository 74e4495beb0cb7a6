/* NCCL's own settings, as NCCL will see them. */
#ifndef COMMON_COLLECTIVE_GPU_NCCL_VARIABLES_H
#define COMMON_COLLECTIVE_GPU_NCCL_VARIABLES_H

#include "common/base/error.h"

/* From the environment, or else from NCCL's configuration files. NULL if it is not set. */
const char *nccl_variable(const char *name);

/* Fails if a variable would override a communicator's `stays_on_host`. */
WSYNC_MUST_USE wsync_status nccl_check_can_stay_on_host(wsync_error *error);

#endif
