/* The settings of processes that a command starts itself, whatever job it was started in. */
#ifndef CLI_TRIAL_LOCAL_JOB_H
#define CLI_TRIAL_LOCAL_JOB_H

#include <weightsync/settings.h>

typedef struct local_endpoint {
    char name[32];
} local_endpoint;

/* An endpoint that no other job has. The configured one may have real engines waiting on it. */
local_endpoint local_job_endpoint(void);

WSYNC_MUST_USE wsync_status local_job_place(wsync_settings *configured, size_t rank,
                                            size_t world_size, wsync_error *error);

#endif
