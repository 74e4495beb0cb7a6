#include "cli/trial/model_values.h"

#include <pthread.h>
#include <unistd.h>

#include "common/base/memory.h"

enum {
    MOST_THREADS = 16
};

/* One thread's work: the same fraction of every tensor. */
typedef struct share {
    model_pass pass;
    uint64_t index;
    uint64_t count;
    pthread_t thread;
    bool threaded;
} share;

static void *visit_share(void *argument) {
    share *self = argument;
    bool write = self->pass.write;
    for (uint32_t t = 0; t < self->pass.count; t++) {
        model_values tensor = self->pass.tensors[t];
        uint64_t elements = model_count(tensor);
        uint32_t end = (uint32_t)(elements * (self->index + 1) / self->count);
        unsigned differences = 0;
        for (uint32_t i = (uint32_t)(elements * self->index / self->count); i < end; i++) {
            differences += model_visit(tensor, i, write);
        }
        if (differences) {
            self->pass.first_different = t;
            break;
        }
    }
    return NULL;
}

void model_pass_on_host(model_pass *pass) {
    share shares[MOST_THREADS];
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t count = (uint64_t)LARGER(SMALLER(cores, MOST_THREADS), 1);
    for (uint64_t i = 0; i < count; i++) {
        shares[i] = (share){.pass = *pass, .index = i, .count = count};
        shares[i].threaded = pthread_create(&shares[i].thread, NULL, visit_share, &shares[i]) == 0;
    }
    for (uint64_t i = 0; i < count; i++) {
        if (shares[i].threaded) {
            pthread_join(shares[i].thread, NULL);
        } else {
            visit_share(&shares[i]);
        }
        pass->first_different = SMALLER(pass->first_different, shares[i].pass.first_different);
    }
}
