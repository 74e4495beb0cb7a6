/* Quantising on the way, from ranks that are processes to a consumer in the test's own. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <weightsync/weightsync.h>

#include "common/base/identity.h"
#include "common/base/memory.h"
#include "tests/end_to_end/harness/fp8_model.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/real_ucx.h"

enum {
    MOST_RANKS = 4
};

typedef enum giving {
    REGISTERED,
    LISTED,
    ADDED,
    ADDED_BY_LIST
} giving;

typedef enum taking {
    APPLIED,
    LOADED, /* into memory that the consumer gives */
    BORROWED
} taking;

/* Zeros mean one rank and one consumer with whole tensors, and the default settings. */
typedef struct scenario {
    giving gives;
    int more_ranks;
    fp8_slice held[MOST_RANKS];
    fp8_slice also_held; /* by rank 0 */
    const char *chunk_size;
    const char *transport;
    bool gives_from_host;
    taking takes;
    unsigned kinds;
    fp8_slice wanted;
    bool is_direct;          /* on a GPU */
    const char *passed_over; /* on a GPU */
} scenario;

static const int64_t versions[] = {1, 2, 1};
static char endpoint[32];
static wsync_device device;
static wsync_error error = WSYNC_ERROR_INIT;

static wsync_settings *settings_for(wsync_role role) {
    wsync_settings *chosen = NULL;
    assert_ok(wsync_settings_create(role, &chosen, &error));
    assert_ok(wsync_settings_set(chosen, "endpoint", endpoint, &error));
    assert_ok(wsync_settings_set(chosen, "device", device_name(device).text, &error));
    assert_ok(wsync_settings_set(chosen, "timeout", "60", &error));
    return chosen;
}

static wsync_producer *open_rank(const scenario *plot, int rank) {
    wsync_settings *chosen = settings_for(WSYNC_ROLE_PRODUCER);
    const char *const digits[] = {"0", "1", "2", "3", "4"};
    const char *const pairs[][2] = {{"fp8", FP8_MODEL_PATTERNS},
                                    {"rank", digits[rank]},
                                    {"world_size", digits[plot->more_ranks + 1]},
                                    {"chunk_size", plot->chunk_size ? plot->chunk_size : "1MiB"},
                                    {"transport", plot->transport ? plot->transport : "auto"}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        assert_ok(wsync_settings_set(chosen, pairs[i][0], pairs[i][1], &error));
    }
    wsync_producer *producer = NULL;
    assert_ok(wsync_producer_open(chosen, &producer, &error));
    wsync_settings_destroy(chosen);
    return producer;
}

static wsync_status begin_listed(wsync_producer *producer, const fp8_parts *held,
                                 const wsync_publish_options *options) {
    static fp8_parts listed;
    listed = *held;
    for (size_t i = 0; i < listed.count; i++) {
        listed.views[i].data = NULL;
    }
    return wsync_producer_begin_listed(producer, listed.views, listed.count, options, &error);
}

/* Tensors that are added take turns on two streams. */
static wsync_report *publish(wsync_producer *producer, giving gives, const fp8_parts *held,
                             int64_t version, const wsync_stream *streams) {
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = version;
    options.stream = streams[0];
    wsync_report *report = NULL;
    for (size_t i = 0; i < held->count; i++) {
        fp8_model_write(&held->views[i], version, streams[gives >= ADDED ? i % 2 : 0]);
    }
    if (gives == REGISTERED) {
        assert_ok(wsync_producer_register(producer, held->views, held->count, &error));
        assert_ok(wsync_producer_publish(producer, &options, &report, &error));
    } else if (gives == LISTED) {
        assert_ok(wsync_producer_publish_views(producer, held->views, held->count, &options,
                                               &report, &error));
    } else {
        assert_ok(gives == ADDED ? wsync_producer_begin(producer, &options, &error)
                                 : begin_listed(producer, held, &options));
        for (size_t i = 0; i < held->count; i++) {
            assert_ok(wsync_producer_add(producer, &held->views[i], streams[i % 2], &error));
        }
        assert_ok(wsync_producer_finish(producer, &report, &error));
    }
    return report;
}

static void play_rank(const scenario *plot, int rank) {
    static fp8_parts held;
    wsync_device home = plot->gives_from_host ? WSYNC_CPU : device;
    fp8_parts_add(&held, FP8_SOURCES, plot->held[rank], home);
    if (rank == 0 && plot->also_held.end > 0) {
        fp8_parts_add(&held, FP8_SOURCES, plot->also_held, home);
    }
    wsync_stream streams[] = {testbed_stream_create(home), testbed_stream_create(home)};
    wsync_producer *producer = open_rank(plot, rank);
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        wsync_report *report = publish(producer, plot->gives, &held, versions[i], streams);
        ck_assert_uint_eq(report->tensors, FP8_MODEL_SENT);
        if (plot->passed_over && device != WSYNC_CPU) {
            assert_contains(report->consumers[0]->passed_over, plot->passed_over);
        }
        wsync_report_destroy(report);
    }
    wsync_producer_close(producer);
    fp8_parts_destroy(&held);
    if (fake_gpu_is_installed()) {
        ck_assert_uint_eq(fake_gpu_count().live_allocations + fake_gpu_count().live_pins, 0);
    }
}

typedef struct loader {
    const fp8_parts *homes;
    int64_t version;
    size_t seen;
} loader;

static wsync_status give_homes(void *context, wsync_view *views, size_t count, wsync_error *cause) {
    (void)cause;
    const fp8_parts *homes = ((loader *)context)->homes;
    for (size_t i = 0; i < count * homes->count; i++) {
        const wsync_view *home = &homes->views[i / count];
        if (strcmp(home->name, views[i % count].name) == 0) {
            views[i % count].data = home->data;
        }
    }
    return WSYNC_OK;
}

static wsync_status check_batch(void *context, const wsync_batch *batch, wsync_error *cause) {
    (void)cause;
    loader *self = context;
    for (size_t i = 0; i < batch->count; i++, self->seen++) {
        fp8_model_check(&batch->views[i], self->version);
    }
    return WSYNC_OK;
}

static void receive(wsync_consumer *consumer, taking takes, const fp8_parts *wanted,
                    int64_t version) {
    wsync_update *update = NULL;
    loader loading = {wanted, version, 0};
    assert_ok(wsync_consumer_poll(consumer, WSYNC_ACCEPT_TIMEOUT, &update, &error));
    if (takes == APPLIED) {
        assert_ok(wsync_update_apply(update, NULL, &error));
        assert_ok(wsync_consumer_verify(consumer, NULL, NULL, NULL, &error));
        assert_ok(check_batch(&loading, &(wsync_batch){0, wanted->views, wanted->count}, &error));
    } else {
        wsync_load_options options = {sizeof options, NULL, false,
                                      takes == LOADED ? give_homes : NULL, &loading};
        assert_ok(wsync_update_load(update, &options, check_batch, &loading, &error));
    }
    ck_assert_uint_eq(loading.seen, wanted->count);
}

static void play_consumer(const scenario *plot) {
    fp8_parts wanted = {0};
    fp8_parts_add(&wanted, plot->kinds ? plot->kinds : FP8_VALUES | FP8_SCALES, plot->wanted,
                  device);
    wsync_settings *chosen = settings_for(WSYNC_ROLE_CONSUMER);
    wsync_consumer *consumer = NULL;
    assert_ok(wsync_consumer_open(chosen, &consumer, &error));
    wsync_settings_destroy(chosen);
    if (plot->takes == APPLIED) {
        assert_ok(wsync_consumer_bind(consumer, wanted.views, wanted.count, WSYNC_ALLOW_UNEXPECTED,
                                      &error));
    } else if (plot->kinds == FP8_SCALES) {
        assert_ok(wsync_consumer_select(consumer, (const char *[]){"*_scale_inv"}, 1, &error));
    }
    if (plot->kinds == FP8_VALUES) {
        assert_ok(wsync_consumer_select(consumer, (const char *[]){"*[!v]"}, 1, &error));
    }
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        receive(consumer, plot->takes, &wanted, versions[i]);
        bool was_direct = strcmp(wsync_consumer_transport(consumer), "cuda-direct") == 0;
        ck_assert_int_eq(was_direct, plot->is_direct && device != WSYNC_CPU);
    }
    wsync_consumer_close(consumer);
    fp8_parts_destroy(&wanted);
    if (fake_gpu_is_installed()) {
        ck_assert_uint_eq(fake_gpu_count().live_allocations, 0);
    }
}

/* Each scenario has processes of its own, since one that has used CUDA cannot fork. */
static void play(testbed_kind kind, scenario plot) {
    snprintf(endpoint, sizeof endpoint, "test-%016" PRIx64, identity_random());
    int count = plot.more_ranks + 2;
    pid_t players[MOST_RANKS + 1];
    for (int i = 0; i < count; i++) {
        players[i] = fork();
        ck_assert_int_ge(players[i], 0);
        if (players[i] == 0) {
            device = testbed_device(kind);
            i == 0 ? play_consumer(&plot) : play_rank(&plot, i - 1);
            _exit(EXIT_SUCCESS);
        }
    }
    for (int i = 0; i < count; i++) {
        int status = 0;
        /* One that failed has already said why, and Check ends the others. */
        if (wait(&status) < 0 || status != 0) {
            _exit(EXIT_FAILURE);
        }
    }
}

START_TEST(registered_tensors_are_quantised_by_their_consumer_on_a_gpu) {
    play(_i, (scenario){.is_direct = true});
    play(_i, (scenario){.takes = LOADED, .is_direct = true});
}
END_TEST

START_TEST(tensors_that_are_borrowed_come_through_a_ring) {
    play(_i, (scenario){.takes = BORROWED, .passed_over = "cannot be borrowed"});
}
END_TEST

START_TEST(chunks_may_cut_blocks_and_rows_anywhere) {
    play(_i, (scenario){.gives = LISTED, .chunk_size = _i == TESTBED_REAL_GPU ? "20000" : "200"});
    play(_i,
         (scenario){.gives = LISTED, .chunk_size = "50000", .transport = "shm", .takes = LOADED});
}
END_TEST

START_TEST(tensors_may_be_added_one_at_a_time_on_any_stream) {
    play(_i, (scenario){.gives = ADDED});
    play(_i, (scenario){.gives = ADDED, .chunk_size = "7000", .takes = BORROWED});
}
END_TEST

START_TEST(host_tensors_are_quantised_into_a_ring_on_a_gpu) {
    play(_i, (scenario){.gives_from_host = true, .chunk_size = "30000"});
}
END_TEST

START_TEST(a_consumers_slice_may_cut_blocks) {
    play(_i, (scenario){.wanted = {false, 100, 260}, .is_direct = true});
    play(_i, (scenario){.wanted = {true, 129, 200}, .is_direct = true});
    play(_i, (scenario){.wanted = {true, 3, 140}, .transport = "tcp", .chunk_size = "9000"});
}
END_TEST

START_TEST(a_consumer_may_take_the_scales_or_the_values_alone) {
    play(_i, (scenario){.kinds = FP8_SCALES, .is_direct = true});
    play(_i, (scenario){.kinds = FP8_SCALES, .takes = LOADED, .is_direct = true});
    play(_i, (scenario){.kinds = FP8_SCALES, .wanted = {true, 128, 200}, .is_direct = true});
    play(_i, (scenario){.kinds = FP8_VALUES, .is_direct = true});
}
END_TEST

START_TEST(shards_of_whole_blocks_are_read_directly) {
    scenario plot = {.more_ranks = 2,
                     .held = {{false, 0, 128}, {false, 128, 256}, {false, 256, 999}},
                     .wanted = {true, 64, 140},
                     .is_direct = true};
    play(_i, plot);
    plot.wanted = (fp8_slice){0};
    plot.takes = LOADED;
    play(_i, plot);
}
END_TEST

START_TEST(blocks_that_ranks_cut_are_as_those_of_the_whole_tensor) {
    play(_i, (scenario){.more_ranks = 2,
                        .held = {{false, 0, 50}, {false, 50, 100}, {false, 100, 999}},
                        .passed_over = "embed.weight cuts an FP8 block"});
    play(_i, (scenario){.gives = LISTED,
                        .more_ranks = 2,
                        .held = {{true, 0, 128}, {true, 128, 135}, {true, 135, 999}},
                        .chunk_size = "5000",
                        .wanted = {false, 100, 290}});
}
END_TEST

START_TEST(ranks_that_add_their_tensors_may_cut_blocks_too) {
    scenario plot = {.gives = ADDED_BY_LIST,
                     .more_ranks = 2,
                     .held = {{false, 0, 50}, {false, 50, 100}, {false, 100, 999}},
                     .chunk_size = "5000",
                     .takes = LOADED};
    play(_i, plot);
    plot.takes = APPLIED;
    plot.wanted = (fp8_slice){true, 100, 290};
    play(_i, plot);
}
END_TEST

START_TEST(one_rank_may_hold_several_parts_of_a_block) {
    play(_i, (scenario){.held = {{false, 0, 70}}, .also_held = {false, 70, 999}, .takes = LOADED});
}
END_TEST

START_TEST(ranks_that_cut_blocks_are_read_over_rdma) {
    real_ucx_enter();
    setenv("WEIGHTSYNC_TRANSPORT", "rdma", 1);
    setenv("WEIGHTSYNC_RDMA_MEMORY", _i == TESTBED_REAL_GPU ? "cuda" : "auto", 1);
    play(_i, (scenario){.more_ranks = 1,
                        .held = {{false, 0, 50}, {false, 50, 999}},
                        .chunk_size = "20000",
                        .transport = "rdma",
                        .wanted = {true, 100, 290}});
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "fp8");
    TCase *gpu = suite_gpu_case(suite, "gpu", 1);
    testbed_add_test(tests, gpu, registered_tensors_are_quantised_by_their_consumer_on_a_gpu);
    testbed_add_test(tests, gpu, tensors_that_are_borrowed_come_through_a_ring);
    testbed_add_test(tests, gpu, chunks_may_cut_blocks_and_rows_anywhere);
    testbed_add_test(tests, gpu, tensors_may_be_added_one_at_a_time_on_any_stream);
    testbed_add_test(tests, gpu, host_tensors_are_quantised_into_a_ring_on_a_gpu);
    testbed_add_test(tests, gpu, a_consumers_slice_may_cut_blocks);
    testbed_add_test(tests, gpu, a_consumer_may_take_the_scales_or_the_values_alone);
    testbed_add_test(tests, gpu, shards_of_whole_blocks_are_read_directly);
    testbed_add_test(tests, gpu, blocks_that_ranks_cut_are_as_those_of_the_whole_tensor);
    testbed_add_test(tests, gpu, ranks_that_add_their_tensors_may_cut_blocks_too);
    testbed_add_test(tests, gpu, one_rank_may_hold_several_parts_of_a_block);
    const TTest *over_rdma = ranks_that_cut_blocks_are_read_over_rdma;
    if (real_ucx_is_installed()) {
        tcase_add_loop_test(suite_case(suite, "rdma"), over_rdma, TESTBED_HOST, TESTBED_REAL_GPU);
        tcase_add_loop_test(suite_gpu_case(suite, "rdma", 1), over_rdma, TESTBED_REAL_GPU,
                            TESTBED_REAL_GPU + 1);
    }
}
