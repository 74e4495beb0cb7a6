/* Whether a group may give its tensors to NCCL, which does not encrypt them. */
#ifndef COMMON_COLLECTIVE_GPU_NCCL_TRUST_H
#define COMMON_COLLECTIVE_GPU_NCCL_TRUST_H

#include "common/collective/host/rounds.h"

/* Collective, with the same result on every rank. Unless the user has `named` NCCL or all ranks
 * trust the network, it sets *stays_on_host, and fails if NCCL cannot be kept there. */
WSYNC_MUST_USE wsync_status nccl_trust_agree(rounds *shared, bool named, bool *stays_on_host,
                                             wsync_error *error);

#endif
