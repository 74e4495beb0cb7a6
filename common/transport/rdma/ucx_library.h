/* Loads UCX on first use, once for the process, and takes over what it would print. */
#ifndef COMMON_TRANSPORT_RDMA_UCX_LIBRARY_H
#define COMMON_TRANSPORT_RDMA_UCX_LIBRARY_H

#include "common/base/error.h"
#include "common/transport/rdma/ucx_abi.h"

/* A release is 100 times the major version, plus the minor. */
#define UCX_RELEASE_FORMAT "%d.%d"
#define UCX_RELEASE_PARTS(release) (int)((release) / 100), (int)((release) % 100)

enum {
    /* Before it, UCX cannot be told to fail a read that it would serve in software, as it does at a
     * hundredth of the speed with GPU memory that no card can reach. */
    UCX_OLDEST_RELEASE = 121
};

/* Valid once ucx_load has succeeded. */
extern ucx_functions ucx;
unsigned ucx_release(void);

/* `path` is that of libucp, or "" to let the dynamic loader search. Any thread. */
WSYNC_MUST_USE wsync_status ucx_load(const char *path, wsync_error *error);

/* For a result that is a failure, gives "UCX cannot <action>: <reason>". The reason includes the
 * first error that UCX has logged on this thread since the last such failure or ucx_forget_log. */
wsync_status ucx_status(ucx_result result, const char *action, wsync_error *error);
void ucx_forget_log(void);

#endif
