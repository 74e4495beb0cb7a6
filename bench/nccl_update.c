/* Updates over the nccl transport, in turn with a bare ncclBroadcast of as many bytes.
 *
 *     nccl_update [MODEL [CONSUMERS [ROUNDS]]]
 *
 * Each rank is a process with a GPU of its own. With too few GPUs they share, and NCCL, told that
 * they are on different hosts, uses loopback sockets. WEIGHTSYNC_* variables apply. */
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/support/harness.h"
#include "cli/trial/local_job.h"
#include "cli/trial/median.h"
#include "cli/trial/model.h"
#include "common/collective/gpu/nccl.h"
#include "common/device/device.h"

#define PATIENCE (120 * SECOND)

enum {
    MOST_CONSUMERS = 63,
    MOST_ROUNDS = 100
};

/* Shared by all the ranks. */
typedef struct shm_rounds {
    model_shape shape;
    int ranks;
    int rounds;
    local_endpoint endpoint;
    nccl_id id;
    atomic_int arrivals;
} shm_rounds;

typedef struct runner {
    shm_rounds *shared;
    int rank;
    int meetings;
    wsync_device device;
    bool shares_gpu;
    model weights;
    uint64_t bytes;
    void *flat;
    device_fence *fence;
    nccl_communicator *bare;
    wsync_producer *producer;
    wsync_consumer *consumer;
} runner;

static wsync_status meet(runner *self, wsync_error *error) {
    int everyone = ++self->meetings * self->shared->ranks;
    int64_t start = clock_now();
    for (self->shared->arrivals++; self->shared->arrivals < everyone;) {
        if (clock_now() - start > PATIENCE) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "another rank did not come");
        }
        clock_sleep(20 * MICROSECOND);
    }
    return WSYNC_OK;
}

static wsync_status choose_gpu(runner *self, wsync_error *error) {
    int count = 0;
    TRY(device_gpus()->count(&count, error));
    self->device = WSYNC_CUDA(self->rank % count);
    self->shares_gpu = count < self->shared->ranks;
    if (self->shares_gpu) {
        char host[32];
        snprintf(host, sizeof host, "rank-%d", self->rank);
        setenv("NCCL_HOSTID", host, 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    }
    return WSYNC_OK;
}

static wsync_status keep_waiting(void *context, int64_t now, wsync_error *error) {
    (void)context, (void)now, (void)error;
    return WSYNC_OK;
}

static wsync_status open_bare(runner *self, wsync_error *error) {
    const device_ops *ops = device_ops_of(self->device);
    TRY(ops->allocate(self->device, self->bytes, &self->flat, error));
    TRY(ops->fence_create(self->device, &self->fence, error));
    if (self->rank == 0) {
        TRY(nccl_make_id(self->device, &self->shared->id, error));
    }
    TRY(meet(self, error));
    nccl_membership rank_slot = {
        .id = self->shared->id, .rank = self->rank, .ranks = self->shared->ranks};
    return nccl_open(&self->bare, self->device, &rank_slot,
                     (nccl_wait_limit){PATIENCE, keep_waiting, NULL}, error);
}

static wsync_status open_handle(runner *self, wsync_settings *configured, wsync_error *error) {
    const model *weights = &self->weights;
    char consumers[16];
    snprintf(consumers, sizeof consumers, "%d", self->shared->ranks - 1);
    TRY(wsync_settings_set(configured, "endpoint", self->shared->endpoint.name, error));
    TRY(wsync_settings_set(configured, "transport", "nccl", error));
    TRY(wsync_settings_set(configured, "device", device_name(self->device).text, error));
    if (self->rank == 0) {
        TRY(wsync_settings_set(configured, "consumers", consumers, error));
        TRY(wsync_producer_open(configured, &self->producer, error));
        return wsync_producer_register(self->producer, weights->views, weights->count, error);
    }
    TRY(wsync_consumer_open(configured, &self->consumer, error));
    return wsync_consumer_bind(self->consumer, weights->views, weights->count, 0, error);
}

static wsync_status prepare(runner *self, wsync_error *error) {
    TRY(choose_gpu(self, error));
    model_storage storage = {.device = self->device, .dtype = WSYNC_BFLOAT16};
    TRY(model_describe(&self->weights, &self->shared->shape, &storage, error));
    TRY(model_allocate(&self->weights, error));
    TRY(model_fill(&self->weights, 0, error));
    self->bytes = self->weights.elements * sizeof(uint16_t);
    TRY(open_bare(self, error));
    wsync_settings *configured = NULL;
    TRY(wsync_settings_create(self->rank == 0 ? WSYNC_ROLE_PRODUCER : WSYNC_ROLE_CONSUMER,
                              &configured, error));
    wsync_status status = open_handle(self, configured, error);
    wsync_settings_destroy(configured);
    return status;
}

static wsync_status broadcast(runner *self, int64_t version, wsync_error *error) {
    (void)version;
    TRY(nccl_broadcast(self->bare, self->flat, self->bytes, 0, NULL, error));
    TRY(device_ops_of(self->device)->fence_record(self->device, self->fence, NULL, error));
    return device_wait(self->device, self->fence, PATIENCE, NULL, error);
}

static wsync_status update(runner *self, int64_t version, wsync_error *error) {
    if (self->rank == 0) {
        wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
        options.version = version;
        return wsync_producer_publish(self->producer, &options, NULL, error);
    }
    wsync_update *offered = NULL;
    TRY(wsync_consumer_poll(self->consumer, WSYNC_ACCEPT_TIMEOUT, &offered, error));
    return wsync_update_apply(offered, NULL, error);
}

/* From when every rank is ready until every rank has finished. */
static wsync_status measure(runner *self, wsync_status (*work)(runner *, int64_t, wsync_error *),
                            int64_t version, double *seconds, wsync_error *error) {
    TRY(meet(self, error));
    int64_t start = clock_now();
    TRY(work(self, version, error));
    TRY(meet(self, error));
    *seconds = clock_seconds(clock_now() - start);
    return WSYNC_OK;
}

/* The first of the times includes connecting. Gives the median of the rest. */
static double print_row(const runner *self, const char *name, double *seconds) {
    int rounds = self->shared->rounds;
    double median = median_of(seconds + 1, (size_t)rounds);
    printf("%-14s %8.1f ms (%.1f to %.1f), %6.2f GB/s; first %.0f ms\n", name, median * 1e3,
           seconds[1] * 1e3, seconds[rounds] * 1e3, (double)self->bytes / median / 1e9,
           seconds[0] * 1e3);
    return median;
}

static wsync_status print_results(const runner *self, double *bare, double *ours,
                                  wsync_error *error) {
    const shm_rounds *shared = self->shared;
    gpu_uuid uuid;
    char card[128];
    int version = 0;
    TRY(device_gpus()->describe(self->device, &uuid, card, sizeof card, error));
    TRY(nccl_load(&version, error));
    printf("%s, %zu tensors, %.2f GB, to %d consumers; %s%s; NCCL %d; medians of %d\n",
           shared->shape.name, self->weights.count, (double)self->bytes / 1e9, shared->ranks - 1,
           card, self->shares_gpu ? ", shared, over loopback" : "", version, shared->rounds);
    double floor = print_row(self, "ncclBroadcast", bare);
    double median = print_row(self, "update", ours);
    printf("%.2f of the bare broadcast's speed; every element of every update was checked\n",
           floor / median);
    return WSYNC_OK;
}

static wsync_status run(runner *self, wsync_error *error) {
    double bare[1 + MOST_ROUNDS] = {0};
    double ours[1 + MOST_ROUNDS] = {0};
    TRY(prepare(self, error));
    for (int round = 0; round <= self->shared->rounds; round++) {
        TRY(measure(self, broadcast, 0, &bare[round], error));
        if (self->rank == 0) {
            TRY(model_fill(&self->weights, round + 1, error));
        }
        TRY(measure(self, update, round + 1, &ours[round], error));
        TRY(model_check(&self->weights, round + 1, error));
    }
    TRY(meet(self, error));
    return self->rank == 0 ? print_results(self, bare, ours, error) : WSYNC_OK;
}

static _Noreturn void become_rank(shm_rounds *shared, int rank) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    runner self = {.shared = shared, .rank = rank};
    wsync_error error = WSYNC_ERROR_INIT;
    if (run(&self, &error) != WSYNC_OK) {
        fprintf(stderr, "rank %d: %s\n", rank, error.message);
        _exit(EXIT_FAILURE);
    }
    if (self.producer) {
        wsync_producer_close(self.producer);
    } else {
        wsync_consumer_close(self.consumer);
    }
    nccl_close(self.bare);
    model_destroy(&self.weights);
    exit(EXIT_SUCCESS);
}

int main(int count, char **arguments) {
    shm_rounds *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED, "out of memory");
    const char *usage = "usage: nccl_update [MODEL [CONSUMERS [ROUNDS]]]";
    require(count <= 4, usage);
    must(model_shape_find(count > 1 ? arguments[1] : "qwen3-0.6b", &shared->shape, &failure));
    shared->ranks = 1 + (int)read_count(count > 2 ? arguments[2] : "2", MOST_CONSUMERS, usage);
    shared->rounds = (int)read_count(count > 3 ? arguments[3] : "5", MOST_ROUNDS, usage);
    shared->endpoint = local_job_endpoint();
    for (int rank = 0; rank < shared->ranks; rank++) {
        if (fork() == 0) {
            become_rank(shared, rank);
        }
    }
    for (int rank = 0; rank < shared->ranks; rank++) {
        int status = 0;
        if (wait(&status) < 0 || status != 0) {
            return EXIT_FAILURE;
        }
    }
    return EXIT_SUCCESS;
}
