#include "common/memory/allocation_watch.h"

#include <semaphore.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

#define LOOK_INTERVAL (10 * MILLISECOND)

enum {
    ALLOCATIONS_PER_LOOK = 128
};

struct allocation_watch {
    const device_allocation *allocations;
    size_t count;
    freed_callback on_freed;
    sem_t stop;
    pthread_t thread;
};

static bool is_stopped_within(allocation_watch *self, int64_t duration) {
    struct timespec end = clock_timespec(clock_now() + duration);
    return sem_clockwait(&self->stop, CLOCK_MONOTONIC, &end) == 0;
}

/* Each look is spread over all the memory, so the first one after an offload finds it. */
static void *run(void *context) {
    allocation_watch *self = context;
    size_t stride = self->count / ALLOCATIONS_PER_LOOK + 1;
    for (size_t look = 0; !is_stopped_within(self, LOOK_INTERVAL); look++) {
        for (size_t i = look % stride; i < self->count; i += stride) {
            if (!device_gpus()->is_live(&self->allocations[i])) {
                self->on_freed.run(self->on_freed.context);
                return NULL;
            }
        }
    }
    return NULL;
}

wsync_status allocation_watch_start(allocation_watch **made, const device_allocation *allocations,
                                    size_t count, freed_callback on_freed, wsync_error *error) {
    allocation_watch *self = malloc(sizeof *self);
    if (self == NULL) {
        return error_no_memory(error);
    }
    *self = (allocation_watch){.allocations = allocations, .count = count, .on_freed = on_freed};
    sem_init(&self->stop, 0, 0);
    if (!thread_start(&self->thread, run, self)) {
        wsync_status status = error_from_errno(error, "cannot start a thread");
        free(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

void allocation_watch_stop(allocation_watch *self) {
    if (self != NULL) {
        sem_post(&self->stop);
        pthread_join(self->thread, NULL);
        sem_destroy(&self->stop);
        free(self);
    }
}
