/* What an engine sees of versions that arrive in its spare copy. */
#include <sys/mman.h>

#include "common/base/memory.h"
#include "tests/end_to_end/atomic/steps.h"
#include "tests/end_to_end/shards/sharded_job.h"
#include "tests/support/fake_gpu.h"

static void open_model(int index, const char *trainer_settings) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    catalog_add(fixture.items, "empty", WSYNC_FLOAT32, "2 0 3");
    catalog_add(fixture.items, "scalar", WSYNC_INT64, "");
    item *tied = catalog_add(fixture.items, "tied", WSYNC_BFLOAT16, "100 48");
    tied->tied_to = catalog_find(fixture.items, "embed");
    catalog_find(fixture.items, "layer.0.weight")->target_layout = TRANSPOSED;
    fixture_trainer(trainer_settings);
}

static usage usage_of(child_process *self) {
    fixture_do(self, child_process_measure);
    return self->seen.used;
}

/* One engine's spare mirrors its tensors, and the other's starts with whole ones on the host. */
START_TEST(every_way_in_reaches_every_way_out_through_the_spare) {
    open_model(_i, "consumers=2");
    child_process *bound = atomic_engine("verify=true");
    child_process *unbound = fixture_engine("apply=atomic spare_device=cpu");
    bound->script.delay = MILLISECOND;
    bound->script.poisons_first = true;
    static const way_out ways[] = {OUT_LOAD_OWNED, OUT_LOAD_BORROWED, OUT_NEXT_BATCH, OUT_APPLY,
                                   OUT_BEGIN_APPLY_COMMIT};
    int64_t version = 0;
    for (size_t way = 0; way < COUNT_OF(ways); way++) {
        for (way_in in = 0; in < WAYS_IN; in++) {
            fixture.trainer->script.in = in;
            bound->script.out = unbound->script.out = ways[way];
            fixture_sync(++version % 2);
            ck_assert_int_eq(fixture_entry(bound)->outcome, WSYNC_STAGED);
            ck_assert_str_eq(bound->seen.transport, fixture_entry(bound)->transport);
        }
    }
    fixture_do(bound, engine_verify);
    fixture_do(unbound, engine_verify);
}
END_TEST

START_TEST(the_engine_serves_the_old_version_until_it_applies_the_new) {
    open_model(_i, "");
    child_process *engine = atomic_engine("");
    fixture_sync(1);
    fixture_set_version(2);
    fixture_do(fixture.trainer, trainer_begin);
    for (size_t i = 0; i < fixture.items->count; i++) {
        fixture_do(fixture.trainer, trainer_add_next);
        fixture_do(fixture.trainer, child_process_finish_stream);
        fixture_do(engine, engine_find_nothing);
        atomic_expect_holding(engine, 1);
    }
    fixture_do(fixture.trainer, trainer_finish);
    fixture_do(fixture.trainer, child_process_close_handle);
    atomic_expect_holding(engine, 1);
    usage before = usage_of(engine);
    fixture_post(engine, engine_take_any);
    fixture_expect_ready(engine, 2);
    usage after = usage_of(engine);
    ck_assert_int_eq(after.gpu_launches - before.gpu_launches, engine->script.device != WSYNC_CPU);
    fixture_do(engine, engine_find_nothing);
}
END_TEST

START_TEST(an_engine_that_does_not_poll_skips_to_the_newest_version) {
    open_model(_i, "");
    child_process *engine = atomic_engine("");
    for (int64_t version = 1; version <= 3; version++) {
        atomic_publish(version);
    }
    fixture_do(engine, child_process_measure);
    ck_assert_int_eq(engine->seen.state, WSYNC_EMPTY);
    atomic_receive();
    fixture_do(engine, engine_find_nothing);
}
END_TEST

START_TEST(a_version_that_was_polled_is_not_overwritten) {
    open_model(_i, "");
    child_process *engine = atomic_engine("");
    atomic_publish(1);
    fixture_do(engine, engine_poll);
    fixture.trainer->script.version = 2;
    fixture_post(fixture.trainer, trainer_publish);
    for (size_t seen = fixture.trainer->seen.observations + 3;
         fixture.trainer->seen.observations < seen;) {
        clock_sleep(MILLISECOND);
    }
    fixture_post(engine, engine_read);
    fixture_expect_ready(engine, 1);
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    fixture_set_version(2);
    atomic_receive();
}
END_TEST

static atomic_bool *is_told; /* shared with the trainer */

static wsync_status publish_until_told(child_process *self, wsync_error *error) {
    for (; !*is_told; self->script.version++) {
        TRY(trainer_publish(self, error));
    }
    return WSYNC_OK;
}

START_TEST(a_trainer_that_publishes_back_to_back_does_not_starve_the_engine) {
    is_told = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(is_told != MAP_FAILED);
    open_model(_i, "chunk_size=64");
    child_process *engine = atomic_engine("");
    fixture_post(fixture.trainer, publish_until_told);
    int64_t held = -1;
    for (int taken = 0, polls = 0; taken < 5; polls++) {
        ck_assert_int_lt(polls, 3000);
        clock_sleep(10 * MILLISECOND);
        fixture_do(engine, engine_take_any);
        taken += engine->seen.state == WSYNC_READY && engine->seen.held > held;
        held = engine->seen.state == WSYNC_READY ? engine->seen.held : held;
    }
    *is_told = true;
    fixture_expect(fixture.trainer, WSYNC_OK, "");
}
END_TEST

START_TEST(ranks_send_shards_into_a_spare_of_shards_and_casts) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    catalog_find(fixture.items, "head")->castable = true;
    sharded_job_cast_ranks(2, "consumers=2");
    uint64_t wanted[2] = {0};
    for (size_t i = 0; i < 2; i++) {
        shard_add_parts(trainers.ranks[i]->script.items, 0, i, 2);
        child_process *engine = sharded_job_cast_engine("apply=atomic cast=true");
        catalog *items = engine->script.items;
        shard_add_parts(items, 1, i, 2);
        catalog_find(items, "head")->target_dtype = WSYNC_FLOAT32;
        wanted[i] = catalog_bytes(items);
        fixture_do(engine, engine_open);
        /* The other takes its shards of whole tensors, the first time. */
        fixture_do(engine, i == 0 ? engine_bind : child_process_measure);
    }
    sharded_job_do(trainer_open);
    sharded_job_sync(1);
    ck_assert_uint_eq(fixture_entry(fixture.engines[0])->bytes, wanted[0]);
    ck_assert_uint_eq(fixture_entry(fixture.engines[1])->bytes, catalog_bytes(fixture.items));
    sharded_job_sync(2);
    ck_assert_uint_eq(fixture_entry(fixture.engines[1])->bytes, wanted[1]);
    ck_assert_int_eq(fixture_entry(fixture.engines[1])->outcome, WSYNC_STAGED);
    sharded_job_sync(1);
}
END_TEST

/* With `device` a GPU, whole tensors are staged there. */
static wsync_status move_to_host(child_process *self, wsync_error *error) {
    oracle_destroy(&self->own.tensors);
    return oracle_create(&self->own.tensors, self->script.items, false, WSYNC_CPU, error);
}

START_TEST(a_spare_on_the_gpu_serves_destinations_on_the_host) {
    open_model(_i, "");
    fixture_do(fixture_engine("apply=atomic"), move_to_host);
    for (int64_t version = 1; version <= 3; version++) {
        fixture_sync(version);
    }
}
END_TEST

static wsync_status exhaust_gpu(child_process *self, wsync_error *error) {
    (void)error;
    fake_gpu_set_faults((fake_gpu_faults){.out_of_memory = self->script.version == 1});
    return WSYNC_OK;
}

START_TEST(no_room_for_the_spare_is_an_error_on_both_sides) {
    open_model(_i, "");
    child_process *engine = atomic_engine("");
    fixture_set_version(1);
    fixture_do(engine, exhaust_gpu);
    fixture_start_update(1);
    fixture_expect(fixture.trainer, WSYNC_ERR_PEER, "no room for the spare copy");
    ck_assert_int_eq(fixture_entry(engine)->status, WSYNC_ERR_OUT_OF_MEMORY);
    fixture_expect(engine, WSYNC_ERR_OUT_OF_MEMORY, "spare_device = cpu");
    fixture_set_version(2);
    fixture_do(engine, exhaust_gpu);
    fixture_sync(2);
}
END_TEST

static void assert_flat(const usage *before, const usage *after) {
    ck_assert_int_le(after->descriptors, before->descriptors);
    ck_assert_int_le(after->threads, before->threads);
    ck_assert_int_eq(after->host_segments, before->host_segments);
    ck_assert_int_eq(after->gpu_objects, before->gpu_objects);
    ck_assert_int_lt(after->heap_bytes, before->heap_bytes + (64 << 10));
}

START_TEST(updates_keep_one_spare_and_closing_leaks_nothing) {
    fixture_open(_i);
    catalog_add_vector(fixture.items, WSYNC_FLOAT32, 1500);
    fixture_trainer("consumers=2")->script.in = IN_ADD;
    child_process *engines[] = {atomic_engine(""), fixture_engine("apply=atomic")};
    engines[1]->script.out = OUT_LOAD_BORROWED;
    fixture_sync_thrice();
    usage before[] = {usage_of(engines[0]), usage_of(engines[1])};
    for (int64_t version = 0; version < 200; version++) {
        fixture_sync(version);
    }
    for (size_t i = 0; i < 2; i++) {
        usage after = usage_of(engines[i]);
        assert_flat(&before[i], &after);
        /* On a fake GPU, the test's own loader takes new segments. */
        ck_assert(after.host_segment_ids == before[i].host_segment_ids ||
                  (i == 1 && engines[i]->script.device != WSYNC_CPU));
    }
    ck_assert_int_eq(usage_of(engines[0]).gpu_allocations, before[0].gpu_allocations);
    for (int64_t cycle = 0; cycle < 10; cycle++) {
        fixture_do(engines[0], child_process_close_handle);
        usage closed = usage_of(engines[0]);
        before[0] = cycle == 0 ? closed : before[0];
        assert_flat(&before[0], &closed);
        fixture_do(engines[0], engine_open_handle);
        fixture_sync(cycle);
    }
}
END_TEST

START_TEST(release_frees_the_spare_unless_it_has_a_version_for_the_engine) {
    open_model(_i, "");
    fixture.trainer->script.in = IN_VIEWS;
    child_process *engine = atomic_engine("");
    usage before = usage_of(engine);
    for (int64_t version = 1; version <= 2; version++) {
        atomic_publish(version);
        fixture_do(engine, child_process_release);
        atomic_receive();
        fixture_do(fixture.trainer, child_process_release);
        fixture_do(engine, child_process_release);
        usage after = usage_of(engine);
        ck_assert_int_eq(after.host_segments, before.host_segments);
        /* The worker keeps its stream. */
        ck_assert_int_eq(after.gpu_objects - before.gpu_objects,
                         engine->script.device != WSYNC_CPU);
    }
}
END_TEST

START_TEST(a_delta_changes_the_spare_unless_that_was_released) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    catalog_drift(fixture.items, 10);
    fixture_trainer("delta=true");
    child_process *engine = atomic_engine("");
    atomic_publish(1);
    for (int64_t version = 2; version <= 5; version++) {
        if (version == 4) {
            fixture_do(engine, child_process_release);
        }
        atomic_publish(version);
        bool is_small = fixture_entry(engine)->bytes < catalog_bytes(fixture.items) / 5;
        ck_assert_msg(is_small == (version != 4), "%s", fixture_entry(engine)->why_full);
        atomic_receive();
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = sharded_job_case(suite, "cpu");
    tcase_add_loop_test(tests, every_way_in_reaches_every_way_out_through_the_spare, 0, REAL_GPU);
    tcase_add_loop_test(tests, the_engine_serves_the_old_version_until_it_applies_the_new, 0,
                        GPU_DIRECT);
    tcase_add_test(tests, an_engine_that_does_not_poll_skips_to_the_newest_version);
    tcase_add_test(tests, a_version_that_was_polled_is_not_overwritten);
    tcase_add_test(tests, a_trainer_that_publishes_back_to_back_does_not_starve_the_engine);
    tcase_add_loop_test(tests, ranks_send_shards_into_a_spare_of_shards_and_casts, 0, GPU_BY_SHM);
    tcase_add_loop_test(tests, a_delta_changes_the_spare_unless_that_was_released, HOST_BY_TCP,
                        GPU_BY_IPC);
    const int ipc = GPU_BY_IPC;
    tcase_add_loop_test(tests, a_spare_on_the_gpu_serves_destinations_on_the_host, ipc, ipc + 1);
    tcase_add_loop_test(tests, no_room_for_the_spare_is_an_error_on_both_sides, ipc, ipc + 1);
    for (int each = HOST_TO_HOST; each <= ipc; each += ipc) {
        tcase_add_loop_test(tests, updates_keep_one_spare_and_closing_leaks_nothing, each,
                            each + 1);
        tcase_add_loop_test(tests, release_frees_the_spare_unless_it_has_a_version_for_the_engine,
                            each, each + 1);
    }

    TCase *on_gpu = sharded_job_gpu_case(suite, "gpu");
    const TTest *real[] = {every_way_in_reaches_every_way_out_through_the_spare,
                           the_engine_serves_the_old_version_until_it_applies_the_new,
                           ranks_send_shards_into_a_spare_of_shards_and_casts};
    for (size_t i = 0; i < COUNT_OF(real); i++) {
        tcase_add_loop_test(on_gpu, real[i], REAL_GPU + GPU_DIRECT, REAL_GPU + GPU_DIRECT + 1);
    }
}
