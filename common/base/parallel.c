#include "common/base/parallel.h"

#include <stdatomic.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

enum {
    MOST_HELPERS = 3,
    CALLS_WORTH_A_HELPER = 32
};

typedef struct parallel_job {
    size_t count;
    parallel_call *call;
    void *context;
    atomic_size_t next;
    atomic_bool has_failed;
    wsync_error failure; /* written by the thread that sets `has_failed` */
} parallel_job;

static void *take_calls(void *context) {
    parallel_job *job = context;
    wsync_error error = WSYNC_ERROR_INIT;
    for (size_t i = job->next++; i < job->count && !job->has_failed; i = job->next++) {
        error.status = job->call(job->context, i, &error);
        if (error.status != WSYNC_OK && !atomic_exchange(&job->has_failed, true)) {
            job->failure = error;
        }
    }
    return NULL;
}

wsync_status parallel_for_each(size_t count, parallel_call *call, void *context,
                               wsync_error *error) {
    TRY(count > 0 ? call(context, 0, error) : WSYNC_OK);
    parallel_job job = {.count = count, .call = call, .context = context, .next = 1};
    pthread_t helpers[MOST_HELPERS];
    size_t started = 0;
    while (started < SMALLER(count / CALLS_WORTH_A_HELPER, MOST_HELPERS) &&
           thread_start(&helpers[started], take_calls, &job)) {
        started++;
    }
    take_calls(&job);
    for (size_t i = 0; i < started; i++) {
        pthread_join(helpers[i], NULL);
    }
    return job.has_failed ? error_copy(error, &job.failure) : WSYNC_OK;
}
