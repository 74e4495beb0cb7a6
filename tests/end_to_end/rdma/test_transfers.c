/* Updates over rdma that go well. */
#include <signal.h>

#include "common/base/memory.h"
#include "tests/end_to_end/rdma/fabric.h"
#include "tests/end_to_end/shards/sharded_job.h"

START_TEST(every_way_in_reaches_every_way_out_beside_a_slow_engine) {
    fabric_open(_i);
    child_process *trainer = fabric_trainer("slots=3");
    child_process *quick = fabric_engine("");
    child_process *slow = fabric_engine("");
    trainer->script.delay = slow->script.delay = MILLISECOND;
    slow->script.poisons_first = true;
    for (int64_t turn = 0; turn < WAYS_IN * WAYS_OUT; turn++) {
        trainer->script.in = (way_in)(turn / WAYS_OUT);
        slow->script.out = (way_out)(turn % WAYS_OUT);
        quick->script.out = (way_out)((turn + 1) % WAYS_OUT);
        fabric_sync(turn % 2);
        ck_assert_uint_ge(trainer->seen.report.wire_bytes, 2 * catalog_bytes(fixture.items));
    }
}
END_TEST

START_TEST(large_chunks_pass_through_the_usual_ring) {
    fabric_open(_i);
    catalog_add_vector(fixture.items, WSYNC_INT64, real_ucx_has_card() ? 1 << 18 : 5 << 20);
    fabric_trainer("chunk_size=auto");
    fabric_engine("");
    fabric_sync_thrice();
}
END_TEST

START_TEST(either_end_may_be_on_a_gpu_or_on_the_host) {
    fabric_open(_i);
    fabric_trainer("slots=1");
    fabric_engine("");
    fabric_engine("rdma_memory=cpu");
    fabric_sync_thrice();
}
END_TEST

START_TEST(engines_read_their_own_shards_from_several_ranks_at_once) {
    fabric_open(_i);
    sharded_job_cast_ranks(3, fabric_settings("consumers=2 chunk_size=1024"));
    for (size_t rank = 0; rank < trainers.count; rank++) {
        shard_add_parts(trainers.ranks[rank]->script.items, 0, rank, trainers.count);
    }
    sharded_job_do(trainer_open);
    for (size_t part = 0; part < 2; part++) {
        sharded_job_engine(part, 2, fabric_settings(""));
    }
    for (int64_t turn = 1; turn <= 3; turn++) {
        sharded_job_sync(turn % 2);
        ck_assert_str_eq(fixture_entry(fixture.engines[turn % 2])->transport, "rdma");
        ck_assert_uint_eq(fixture.trainer->seen.report.wire_bytes, catalog_bytes(fixture.items));
    }
}
END_TEST

START_TEST(both_ends_may_be_threads_of_one_process) {
    fabric_open(_i);
    fixture.uses_threads = true;
    fabric_trainer("");
    fabric_engine("");
    fabric_sync_thrice();
}
END_TEST

static usage usage_of(child_process *self) {
    fixture_do(self, child_process_measure);
    return self->seen.used;
}

START_TEST(engines_come_and_go_and_release_gives_everything_back) {
    fabric_open(_i);
    child_process *ends[] = {fabric_trainer(""), fabric_engine("")};
    usage before[] = {usage_of(ends[0]), usage_of(ends[1])};
    fabric_sync(1);
    child_process *visitor = fabric_engine("");
    fabric_sync(2);
    fixture_do(visitor, child_process_close_handle);
    fixture_signal(visitor, SIGKILL);
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        fabric_sync(3);
        fixture_do(ends[i], child_process_release);
        usage after = usage_of(ends[i]);
        ck_assert_int_eq(after.host_segments, before[i].host_segments);
        ck_assert_int_le(after.threads, before[i].threads);
        ck_assert_int_le(after.descriptors, before[i].descriptors + 1);
        fabric_sync(4);
    }
}
END_TEST

void add_tests(Suite *suite) {
    fabric_add_test(suite, "ways", every_way_in_reaches_every_way_out_beside_a_slow_engine, true);
    fabric_add_test(suite, "large", large_chunks_pass_through_the_usual_ring, true);
    fabric_add_test(suite, "shards", engines_read_their_own_shards_from_several_ranks_at_once,
                    true);
    fabric_add_test(suite, "release", engines_come_and_go_and_release_gives_everything_back, false);
    if (real_ucx_has_card() || !real_ucx_is_installed()) {
        return;
    }
    fabric_add_test(suite, "threads", both_ends_may_be_threads_of_one_process, false);
    const TTest *mixed = either_end_may_be_on_a_gpu_or_on_the_host;
    tcase_add_loop_test(fixture_case(suite, "mixed"), mixed, GPU_BY_SHM, REAL_GPU);
    tcase_add_loop_test(fixture_gpu_case(suite, "mixed", 1), mixed, REAL_GPU + GPU_BY_SHM,
                        REAL_GPU + REAL_GPU);
}
