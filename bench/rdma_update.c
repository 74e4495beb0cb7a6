/* Updates over the rdma transport, in turn with bare UCX reads of as many bytes.
 *
 *     rdma_update [MODEL [ROUNDS]]
 *
 * Two processes hold the model, on two GPUs, on one, or on the host if there is none. The bare
 * reads go between flat buffers in the same kind of memory as the rings, over the same transports
 * of UCX, and both processes spin. WEIGHTSYNC_* variables apply. */
#include <sched.h>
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
#include "common/base/clock.h"
#include "common/device/device.h"
#include "common/transport/rdma/gpu_context.h"
#include "common/transport/rdma/ucx.h"
#include "common/transport/rdma/ucx_library.h"

#define PATIENCE (120 * SECOND)
#define BARE_READ_BYTES (UINT64_C(64) << 20)

enum {
    MOST_ROUNDS = 100,
    MOST_TICKET_BYTES = 1 << 16
};

typedef struct shared_bytes {
    size_t size;
    char data[MOST_TICKET_BYTES];
} shared_bytes;

/* Shared by both processes. */
typedef struct shared_run {
    model_shape shape;
    int rounds;
    local_endpoint endpoint;
    shared_bytes address;
    shared_bytes key;
    uint64_t source;
    atomic_int arrivals;
} shared_run;

typedef struct runner {
    shared_run *shared;
    bool produces;
    int meetings;
    wsync_device device;
    model weights;
    uint64_t bytes;
    wsync_producer *producer;
    wsync_consumer *consumer;

    ucx_worker ucx;
    void *flat;
    ucx_memory *registered;
    ucx_connection connection;
} runner;

/* The producer serves the bare reads while it waits here, if UCX needs it to. */
static void meet(runner *self, bool serves) {
    int everyone = ++self->meetings * 2;
    int64_t start = clock_now();
    for (self->shared->arrivals++; self->shared->arrivals < everyone;) {
        require(clock_now() - start < PATIENCE, "the other process did not come");
        if (!serves || !ucx_progress(&self->ucx)) {
            sched_yield();
        }
    }
}

static void share_bytes(shared_bytes *to, const blob *from) {
    require(from->size <= sizeof to->data, "UCX's address or key is too long");
    memcpy(to->data, from->data, from->size);
    to->size = from->size;
}

static void open_bare(runner *self, const settings *values) {
    shared_run *shared = self->shared;
    bool wants_gpu = values->rdma_memory != PLACEMENT_CPU && gpu_context_enter(self->device);
    must(ucx_check(values, &failure));
    must(ucx_open(&self->ucx, values, wants_gpu, &failure));
    wsync_device home = self->ucx.reaches_gpu ? self->device : WSYNC_CPU;
    must(device_ops_of(home)->allocate(home, self->bytes, &self->flat, &failure));
    blob key = {0};
    must(ucx_register(&self->ucx, self->flat, self->bytes, home != WSYNC_CPU, &self->registered,
                      &key, &failure));
    if (self->produces) {
        share_bytes(&shared->address, &self->ucx.address);
        share_bytes(&shared->key, &key);
        shared->source = (uintptr_t)self->flat;
    }
    blob_destroy(&key);
    meet(self, false);
    if (!self->produces) {
        must(ucx_connect(&self->connection, &self->ucx,
                         (span){shared->address.data, shared->address.size},
                         (span){shared->key.data, shared->key.size}, &failure));
    }
}

static void prepare(runner *self) {
    wsync_settings *configured = NULL;
    must(wsync_settings_create(self->produces ? WSYNC_ROLE_PRODUCER : WSYNC_ROLE_CONSUMER,
                               &configured, &failure));
    int gpus = 0;
    if (settings_values(configured)->device != WSYNC_CPU &&
        device_gpus()->count(&gpus, NULL) == WSYNC_OK) {
        self->device = WSYNC_CUDA(self->produces ? 0 : 1 % gpus);
    }
    model *weights = &self->weights;
    model_storage storage = {.device = self->device, .dtype = WSYNC_BFLOAT16};
    must(model_describe(weights, &self->shared->shape, &storage, &failure));
    must(model_allocate(weights, &failure));
    must(model_fill(weights, 0, &failure));
    self->bytes = weights->elements * sizeof(uint16_t);
    set_setting(configured, "endpoint", self->shared->endpoint.name);
    set_setting(configured, "transport", "rdma");
    set_setting(configured, "device", device_name(self->device).text);
    open_bare(self, settings_values(configured));
    if (self->ucx.reaches_gpu) {
        set_setting(configured, "rdma_memory", "cuda");
    }
    if (self->produces) {
        must(wsync_producer_open(configured, &self->producer, &failure));
        must(wsync_producer_register(self->producer, weights->views, weights->count, &failure));
    } else {
        must(wsync_consumer_open(configured, &self->consumer, &failure));
        must(wsync_consumer_bind(self->consumer, weights->views, weights->count, 0, &failure));
    }
    wsync_settings_destroy(configured);
}

static void read_bare(runner *self) {
    ucx_connection *connection = &self->connection;
    int64_t start = clock_now();
    for (uint64_t offset = 0; offset < self->bytes || connection->finished < connection->posted;) {
        if (offset < self->bytes && connection->posted - connection->finished < UCX_MOST_READS) {
            uint64_t size = SMALLER(self->bytes - offset, BARE_READ_BYTES);
            must(ucx_read(connection, self->registered, (char *)self->flat + offset,
                          self->shared->source + offset, size, &failure));
            offset += size;
        }
        (void)ucx_progress(&self->ucx);
        must(ucx_poll(connection, &failure));
        require(clock_now() - start < PATIENCE, "the bare reads did not finish");
    }
}

static void update(runner *self, int64_t version) {
    if (self->produces) {
        wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
        options.version = version;
        must(wsync_producer_publish(self->producer, &options, NULL, &failure));
        return;
    }
    wsync_update *offered = NULL;
    must(wsync_consumer_poll(self->consumer, WSYNC_ACCEPT_TIMEOUT, &offered, &failure));
    must(wsync_update_apply(offered, NULL, &failure));
}

/* From when both are ready until both have finished. Version 0 stands for the bare reads. */
static double measure(runner *self, int64_t version) {
    meet(self, false);
    int64_t start = clock_now();
    if (version != 0) {
        update(self, version);
    } else if (!self->produces) {
        read_bare(self);
    }
    meet(self, version == 0);
    return clock_seconds(clock_now() - start);
}

/* The first of the times includes connecting. Gives the median of the rest. */
static double print_row(const runner *self, const char *name, double *seconds) {
    int rounds = self->shared->rounds;
    double median = median_of(seconds + 1, (size_t)rounds);
    printf("%-12s %8.1f ms (%.1f to %.1f), %6.2f GB/s; first %.0f ms\n", name, median * 1e3,
           seconds[1] * 1e3, seconds[rounds] * 1e3, (double)self->bytes / median / 1e9,
           seconds[0] * 1e3);
    return median;
}

static void print_results(const runner *self, double *bare, double *ours) {
    gpu_uuid uuid;
    char card[128] = "the host";
    if (self->device != WSYNC_CPU) {
        must(device_gpus()->describe(self->device, &uuid, card, sizeof card, &failure));
    }
    printf("%s, %zu tensors, %.2f GB, on %s; rings in %s memory; UCX " UCX_RELEASE_FORMAT
           "; medians of %d\n",
           self->shared->shape.name, self->weights.count, (double)self->bytes / 1e9, card,
           self->ucx.reaches_gpu ? "GPU" : "host", UCX_RELEASE_PARTS(ucx_release()),
           self->shared->rounds);
    double floor = print_row(self, "ucp_get_nbx", bare);
    double median = print_row(self, "update", ours);
    printf("%.2f of the bare reads' speed; every element of every update was checked\n",
           floor / median);
}

static _Noreturn void run(shared_run *shared, bool produces) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    runner self = {.shared = shared, .produces = produces};
    double bare[1 + MOST_ROUNDS] = {0};
    double ours[1 + MOST_ROUNDS] = {0};
    prepare(&self);
    for (int round = 0; round <= shared->rounds; round++) {
        bare[round] = measure(&self, 0);
        must(produces ? model_fill(&self.weights, round + 1, &failure) : WSYNC_OK);
        ours[round] = measure(&self, round + 1);
        must(model_check(&self.weights, round + 1, &failure));
    }
    meet(&self, false);
    if (produces) {
        print_results(&self, bare, ours);
        (void)fflush(stdout);
        wsync_producer_close(self.producer);
    } else {
        wsync_consumer_close(self.consumer);
    }
    _exit(EXIT_SUCCESS);
}

int main(int count, char **arguments) {
    shared_run *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED, "out of memory");
    const char *usage = "usage: rdma_update [MODEL [ROUNDS]]";
    require(count <= 3, usage);
    must(model_shape_find(count > 1 ? arguments[1] : "qwen3-0.6b", &shared->shape, &failure));
    shared->rounds = (int)read_count(count > 2 ? arguments[2] : "5", MOST_ROUNDS, usage);
    shared->endpoint = local_job_endpoint();
    for (int i = 0; i < 2; i++) {
        if (fork() == 0) {
            run(shared, i == 0);
        }
    }
    for (int i = 0; i < 2; i++) {
        int status = 0;
        if (wait(&status) < 0 || status != 0) {
            return EXIT_FAILURE;
        }
    }
    return EXIT_SUCCESS;
}
