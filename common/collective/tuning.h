/* Overrides of what a group would choose, for the library's own groups, tests and benchmarks. All
 * ranks give the same. */
#ifndef COMMON_COLLECTIVE_TUNING_H
#define COMMON_COLLECTIVE_TUNING_H

#include <weightsync/collective.h>

#include "common/settings/settings.h"

typedef enum group_algorithm {
    ALGORITHM_AUTO,
    ALGORITHM_ONE_SHOT,
    ALGORITHM_TWO_SHOT,
    ALGORITHM_NCCL /* on a GPU; the host chooses for itself */
} group_algorithm;

typedef struct group_tuning {
    group_algorithm algorithm;
    bool apart;      /* share no memory, like ranks on different hosts */
    bool standalone; /* torchrun's variables play no part */
    bool
        waits_while_working; /* waits last while the other ranks are at work; see link_deadline.h */
    /* Optional, for a rank 0 that must know its port before the group forms: a channel from
     * channel_listen with the scope "group". It is taken over, even on failure. */
    struct channel *listener;
} group_tuning;

/* wsync_group_open is this with a zeroed tuning. */
WSYNC_MUST_USE wsync_status group_open_tuned(const wsync_settings *given, group_tuning tuning,
                                             wsync_group **group, wsync_error *error);
WSYNC_MUST_USE wsync_status group_open(const settings *values, group_tuning tuning,
                                       wsync_group **group, wsync_error *error);

#endif
