#include "cli/trial/local_job.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/error.h"
#include "common/base/identity.h"

local_endpoint local_job_endpoint(void) {
    local_endpoint endpoint;
    snprintf(endpoint.name, sizeof endpoint.name, "trial-%016" PRIx64, identity_random());
    return endpoint;
}

wsync_status local_job_place(wsync_settings *configured, size_t rank, size_t world_size,
                             wsync_error *error) {
    char number[24];
    snprintf(number, sizeof number, "%zu", world_size);
    TRY(wsync_settings_set(configured, "world_size", number, error));
    snprintf(number, sizeof number, "%zu", rank);
    return wsync_settings_set(configured, "rank", number, error);
}
