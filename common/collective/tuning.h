/* Overrides of what a group would choose, for tests and benchmarks. All ranks give the same. */
#ifndef COMMON_COLLECTIVE_TUNING_H
#define COMMON_COLLECTIVE_TUNING_H

#include <weightsync/collective.h>

typedef enum group_algorithm {
    ALGORITHM_AUTO,
    ALGORITHM_ONE_SHOT,
    ALGORITHM_TWO_SHOT,
    ALGORITHM_NCCL /* on a GPU; the host chooses for itself */
} group_algorithm;

typedef struct group_tuning {
    group_algorithm algorithm;
    bool apart; /* behave as ranks on different hosts do */
} group_tuning;

/* wsync_group_open is this with a zeroed tuning. */
WSYNC_MUST_USE wsync_status group_open_tuned(const wsync_settings *given, group_tuning tuning,
                                             wsync_group **group, wsync_error *error);

#endif
