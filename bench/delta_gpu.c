/* Times finding the changes in Qwen3-8B with the base on the GPU, beside the floor: one copy of as
 * many bytes on that GPU. Then it times whole updates over loopback to a consumer on the same GPU.
 *
 *     delta_gpu [LAYERS [CHUNK_SIZE...]]        delta_gpu 36 auto 16MiB
 *
 * Finding is all of a tcp packer's work on the GPU: it packs each chunk with its digest, compares
 * it with the base, updates the base, and writes the changes to host memory. Before each round 2%
 * of the words move by a step or two. It needs room for the model three times. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/support/harness.h"
#include "cli/trial/median.h"
#include "common/base/clock.h"
#include "producer/send/packer.h"

enum {
    MOST_LAYERS = 36,
    ROUNDS = 5,
    PATTERN_TILES = 2048,
    TILE_WORDS = DELTA_TILE_BYTES / 2
};

#define GPU WSYNC_CUDA(0)
#define PATTERN_BYTES ((uint64_t)PATTERN_TILES * DELTA_TILE_BYTES)

static const device_ops *ops;
static wsync_stream stream;
static device_fence *fence;
static flat_model trained;
static flat_model served;
static delta_changes pattern;

static void finish(void) {
    must(ops->fence_record(GPU, fence, stream, &failure));
    must(device_wait(GPU, fence, 60 * SECOND, NULL, &failure));
}

static char *allocate(uint64_t size) {
    void *memory = NULL;
    must(ops->allocate(GPU, size, &memory, &failure));
    must(ops->zero(GPU, memory, size, stream, &failure));
    return memory;
}

static void make_model(flat_model *self, int64_t layers) {
    const int64_t hidden = 4096;
    const int64_t layer[] = {
        hidden * hidden, 1024 * hidden,  1024 * hidden,  hidden * hidden, 128,   128,
        12288 * hidden,  12288 * hidden, 12288 * hidden, hidden,          hidden};
    flat_model_add(self, WSYNC_BFLOAT16, 151936 * hidden);
    for (int64_t i = 0; i < layers * (int64_t)COUNT_OF(layer); i++) {
        flat_model_add(self, WSYNC_BFLOAT16, layer[i % (int64_t)COUNT_OF(layer)]);
    }
    flat_model_add(self, WSYNC_BFLOAT16, hidden);
    flat_model_add(self, WSYNC_BFLOAT16, 151936 * hidden);
    flat_model_place(self, GPU, allocate(round_up(self->bytes, PATTERN_BYTES)));
}

/* The changes of 64 MiB, which a step of training repeats all over the model. */
static void make_pattern(void) {
    static const int16_t steps[] = {-2, -1, 1, 2};
    static uint16_t counts[PATTERN_TILES];
    static uint16_t lists[PATTERN_TILES][TILE_WORDS];
    uint64_t state = 1;
    for (size_t tile = 0; tile < PATTERN_TILES; tile++) {
        uint16_t positions[TILE_WORDS];
        for (uint32_t word = 0; word < TILE_WORDS; word++) {
            state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
            if (state >> 32 < (UINT64_C(1) << 32) / 50) {
                lists[tile][counts[tile]] = (uint16_t)steps[state >> 30 & 3];
                positions[counts[tile]++] = (uint16_t)word;
            }
        }
        memcpy(&lists[tile][counts[tile]], positions, counts[tile] * sizeof(*positions));
    }
    pattern = (delta_changes){(uint16_t *)allocate(sizeof(counts)), allocate(sizeof(lists))};
    must(ops->copy(GPU, pattern.counts, counts, sizeof(counts), stream, &failure));
    must(ops->copy(GPU, pattern.bytes, lists, sizeof(lists), stream, &failure));
}

static void train(void) {
    for (uint64_t at = 0; at < trained.bytes; at += PATTERN_BYTES) {
        delta_target target = {.run = {0, PATTERN_BYTES, 0, 2},
                               .address = (uintptr_t)trained.views[0].data + at};
        must(device_gpus()->apply_changes(GPU, &(delta_application){&target, 1, pattern}, stream,
                                          &failure));
    }
    finish();
}

static double time_floor(void) {
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        finish();
        int64_t start = clock_now();
        must(ops->copy(GPU, served.views[0].data, trained.views[0].data, trained.bytes, stream,
                       &failure));
        finish();
        seconds[round] = clock_seconds(clock_now() - start);
    }
    return median_of(seconds, ROUNDS);
}

static wsync_settings *configure(wsync_role role, const char *endpoint, const char *chunk_size,
                                 const char *base) {
    wsync_settings *made = tcp_settings(role, endpoint);
    set_setting(made, "delta", "true");
    set_setting(made, "delta_device", base);
    set_setting(made, "chunk_size", chunk_size);
    return made;
}

/* As in a publish, but that nothing is sent, and only with `encodes` are the changes read. */
static double run_packer(packer *self, const tensor_list *list, bool has_base, bool encodes) {
    uint64_t chunks = ring_chunk_count(self->route.ring, list->sent.payload_bytes);
    pack_source source = {.list = list, .scales = &(scale_tables){{0}}, .is_complete = true};
    int64_t start = clock_now();
    packer_start(self, list, true);
    delta_base_start(self->delta_base, (delta_base_terms){{1, 1}, &list->sent, has_base, false});
    must(packer_prepare(self, &source, GPU, stream, &failure));
    for (self->acked = 0; self->acked < chunks;) {
        if (packer_can_advance(self, &source)) {
            must(packer_advance(self, &source, &failure));
            continue;
        }
        bool is_ready = false;
        outgoing_chunk delta;
        must(packer_is_ready(self, &source, self->acked, &is_ready, &failure));
        must(is_ready && encodes
                 ? delta_base_encode(self->delta_base, self->acked, &delta, &failure)
                 : WSYNC_OK);
        self->acked += is_ready;
    }
    must(plan_runner_drain(&self->runner, &failure));
    must(delta_base_finish(self->delta_base, &failure));
    return clock_seconds(clock_now() - start);
}

static void time_finding(const char *chunk_size, double floor) {
    wsync_settings *chosen = configure(WSYNC_ROLE_PRODUCER, "unused", chunk_size, "cuda");
    const settings *values = settings_values(chosen);
    copy_pool *pool = copy_pool_create(0);
    copy_pool_set_alone(pool, true);
    tensor_list listed = {0};
    must(tensor_list_create(&listed, trained.views, trained.count, true, &(dtype_rules){0},
                            &failure));
    packer used = {.kind = TRANSPORT_TCP};
    plan_runner_init(&used.runner, true, values, NULL, pool);
    must(route_serve(&used.route, TRANSPORT_TCP, 1, &(route_request){.values = values, .gpu = GPU},
                     &used.ticket, &failure));
    must(delta_base_create(&used.delta_base, used.route.ring, &used.runner, GPU, &failure));
    (void)run_packer(&used, &listed, false, false);
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        train();
        seconds[round] = run_packer(&used, &listed, true, false);
    }
    double finding = median_of(seconds, ROUNDS);
    double unchanged = run_packer(&used, &listed, true, false);
    train();
    double encoding = run_packer(&used, &listed, true, true);
    double share = (double)delta_base_bytes_in(used.delta_base, UINT64_MAX) / (double)trained.bytes;
    require(share > 0.01 && share < 0.015, "the deltas are not those of the changes made");
    printf("chunk_size %-7s finding %6.1f ms, %.2f x the floor; with no changes %6.1f ms; with "
           "encoding %6.1f ms, to %.3f%%\n",
           chunk_size, finding * 1e3, finding / floor, unchanged * 1e3, encoding * 1e3,
           share * 100);
    packer_release(&used);
    tensor_list_destroy(&listed);
    copy_pool_destroy(pool);
    wsync_settings_destroy(chosen);
}

/* Each update's digests are checked before it commits. */
static void *consume(void *chosen) {
    wsync_consumer *consumer = NULL;
    wsync_stream own = NULL;
    must(device_gpus()->stream_create(GPU, &own, &failure));
    must(wsync_consumer_open(chosen, &consumer, &failure));
    must(wsync_consumer_bind(consumer, served.views, served.count, 0, &failure));
    for (int round = 0; round <= ROUNDS; round++) {
        wsync_update *update = NULL;
        must(wsync_consumer_poll(consumer, WSYNC_ACCEPT_TIMEOUT, &update, &failure));
        must(wsync_update_apply(update, own, &failure));
    }
    wsync_consumer_close(consumer);
    device_gpus()->stream_destroy(GPU, own);
    return NULL;
}

static void time_updates(const char *chunk_size, const char *base) {
    wsync_producer *producer = NULL;
    wsync_settings *chosen = configure(WSYNC_ROLE_PRODUCER, "tcp://127.0.0.1:0", chunk_size, base);
    must(wsync_producer_open(chosen, &producer, &failure));
    must(wsync_producer_register(producer, trained.views, trained.count, &failure));
    wsync_settings_destroy(chosen);
    chosen = configure(WSYNC_ROLE_CONSUMER, wsync_producer_endpoint(producer), chunk_size, base);
    pthread_t thread;
    require(pthread_create(&thread, NULL, consume, chosen) == 0, "cannot start a thread");
    double seconds[ROUNDS + 1];
    double share = 0;
    for (int round = 0; round <= ROUNDS; round++) {
        train();
        wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
        options.stream = stream;
        wsync_report *report = NULL;
        must(wsync_producer_publish(producer, &options, &report, &failure));
        seconds[round] = report->seconds;
        share = (double)report->wire_bytes / (double)report->bytes;
        wsync_report_destroy(report);
    }
    pthread_join(thread, NULL);
    printf(
        "delta_device %-4s the first update %.0f ms; a delta %.0f ms, with %.3f%% of the bytes\n",
        base, seconds[0] * 1e3, median_of(seconds + 1, ROUNDS) * 1e3, share * 100);
    wsync_producer_close(producer);
    wsync_settings_destroy(chosen);
}

int main(int argc, char **argv) {
    const char *usage = "usage: delta_gpu [LAYERS [CHUNK_SIZE...]]";
    int64_t layers = argc > 1 ? read_count(argv[1], MOST_LAYERS, usage) : MOST_LAYERS;
    setvbuf(stdout, NULL, _IOLBF, 0);
    must(device_check(GPU, &failure));
    ops = device_ops_of(GPU);
    must(device_gpus()->stream_create(GPU, &stream, &failure));
    must(ops->fence_create(GPU, &fence, &failure));
    make_model(&trained, layers);
    make_model(&served, layers);
    make_pattern();
    char name[128];
    must(device_gpus()->describe(GPU, &(gpu_uuid){0}, name, sizeof(name), &failure));
    double floor = time_floor();
    printf("%s; %zu tensors, %.1f GB; the floor is %.1f ms\n", name, trained.count,
           (double)trained.bytes / 1e9, floor * 1e3);
    for (int i = 2; i < LARGER(argc, 3); i++) {
        time_finding(i < argc ? argv[i] : "auto", floor);
    }
    time_updates(argc > 2 ? argv[2] : "auto", "cuda");
    time_updates(argc > 2 ? argv[2] : "auto", "cpu");
    return 0;
}
