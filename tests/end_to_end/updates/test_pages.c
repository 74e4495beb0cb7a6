/* Registered tensors in pages, as in PyTorch's expandable segments, and memory that a trainer gives
 * back. */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/place.h"
#include "tests/end_to_end/harness/snapshots.h"
#include "tests/support/fake_gpu.h"

static wsync_status move_into_pages(child_process *self, wsync_error *error) {
    place_use_pages(ORACLE_ARENAS);
    return oracle_reallocate(&self->own.tensors, error);
}

static wsync_status offload(child_process *self, wsync_error *error) {
    (void)error;
    for (size_t i = 0; i < ORACLE_ARENAS; i++) {
        place_give_back_pages(self->script.device, self->own.tensors.arenas[i], -1);
    }
    return WSYNC_OK;
}

static wsync_status bring_back(child_process *self, wsync_error *error) {
    for (size_t i = 0; i < ORACLE_ARENAS; i++) {
        TRY(place_restore_pages(self->script.device, self->own.tensors.arenas[i], error));
    }
    return WSYNC_OK;
}

/* It lies within the first tensor, which starts in the page before. */
static wsync_status give_back_one_page(child_process *self, wsync_error *error) {
    (void)error;
    place_give_back_pages(self->script.device, self->own.tensors.arenas[0], 2000);
    return WSYNC_OK;
}

static wsync_status replace_one_page(child_process *self, wsync_error *error) {
    TRY(give_back_one_page(self, error));
    return bring_back(self, error);
}

static child_process *open_in_pages(int index, const char *more) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    fixture_do(fixture_trainer(more), move_into_pages);
    return fixture_engine("");
}

static usage usage_of(child_process *self) {
    fixture_do(self, child_process_measure);
    return self->seen.used;
}

static void sync_directly(int64_t version) {
    fixture_sync(version);
    const consumer_entry *entry = fixture_entry(fixture.engines[0]);
    ck_assert_msg(strcmp(entry->transport, "cuda-direct") == 0, "%s", entry->passed_over);
}

static void await_unmapped(child_process *engine) {
    for (int64_t end = clock_now() + 20 * SECOND; usage_of(engine).gpu_mappings > 0;) {
        ck_assert_msg(clock_now() < end, "the engine still maps the trainer's memory");
        clock_sleep(MILLISECOND);
    }
}

static wsync_status mix_pages_with_other_memory(child_process *self, wsync_error *error) {
    place_use_pages(2);
    return oracle_reallocate(&self->own.tensors, error);
}

START_TEST(tensors_of_any_layout_span_pages_and_reach_every_way_out) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    fixture.items->items[0].source_layout = REVERSED;
    fixture.items->items[1].source_layout = TRANSPOSED;
    fixture.items->items[3].source_layout = STEPPED;
    child_process *trainer = fixture_trainer("consumers=2");
    child_process *engines[] = {fixture_engine(""), fixture_engine("")};
    fixture_do(trainer, mix_pages_with_other_memory);
    for (way_out out = 0; out < WAYS_OUT; out++) {
        engines[0]->script.out = out;
        engines[1]->script.out = (out + 1) % WAYS_OUT;
        fixture_sync_thrice();
    }
}
END_TEST

START_TEST(both_ends_may_be_threads_of_one_process) {
    fixture_open(_i);
    fixture.uses_threads = true;
    catalog_add_model(fixture.items);
    fixture_do(fixture_trainer(""), move_into_pages);
    fixture_engine("");
    fixture_sync_thrice();
    fixture_do(fixture.trainer, replace_one_page);
    fixture_sync_thrice();
}
END_TEST

START_TEST(a_trainer_that_always_offloads_is_never_mapped_between_publishes) {
    child_process *ends[] = {open_in_pages(_i, ""), fixture.trainer};
    usage before[2] = {0};
    for (int64_t cycle = 0; cycle < 20; cycle++) {
        sync_directly(cycle);
        ck_assert_int_eq(usage_of(ends[0]).gpu_mappings, 0);
        fixture_do(fixture.trainer, offload);
        fixture_do(fixture.trainer, bring_back);
        for (size_t i = 0; i < 2 && (cycle == 1 || cycle == 19); i++) {
            usage now = usage_of(ends[i]);
            before[i] = cycle == 1 ? now : before[i];
            ck_assert_int_eq(now.host_segments, before[i].host_segments);
            ck_assert_int_eq(now.gpu_objects, before[i].gpu_objects);
            /* The server may not yet have closed its end of the last connection. */
            ck_assert_int_le(now.descriptors, before[i].descriptors + 1);
        }
    }
}
END_TEST

START_TEST(pages_that_stay_are_mapped_for_good) {
    child_process *engine = open_in_pages(_i, "");
    sync_directly(1);
    sync_directly(2);
    usage before = usage_of(engine);
    fixture_sync_thrice();
    ck_assert_int_eq(usage_of(engine).gpu_imports, before.gpu_imports);
    ck_assert_int_eq(before.gpu_mappings, 1);
    fixture_do(fixture.trainer, trainer_unregister);
    ck_assert_int_eq(usage_of(engine).gpu_mappings, 0);
}
END_TEST

START_TEST(a_page_given_back_without_notice_is_unmapped_and_trusted_less) {
    child_process *engine = open_in_pages(_i, "");
    fixture_sync_thrice();
    fixture_do(fixture.trainer, give_back_one_page);
    await_unmapped(engine);
    fixture_do(fixture.trainer, bring_back);
    for (int64_t version = 1; version <= 3; version++) {
        sync_directly(version);
        ck_assert_int_eq(usage_of(engine).gpu_mappings, version == 3);
    }
}
END_TEST

START_TEST(memory_that_is_unregistered_first_is_trusted_as_before) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    fixture_trainer("");
    child_process *engine = fixture_engine("");
    for (int64_t version = 1; version <= 3; version++) {
        sync_directly(version);
        ck_assert_int_gt(usage_of(engine).gpu_mappings, 0);
        fixture_do(fixture.trainer, trainer_unregister);
        fixture_do(fixture.trainer, trainer_register);
    }
}
END_TEST

static wsync_status reallocate(child_process *self, wsync_error *error) {
    return oracle_reallocate(&self->own.tensors, error);
}

START_TEST(other_memory_that_is_freed_is_unmapped_too) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    fixture_trainer("");
    child_process *engine = fixture_engine("");
    sync_directly(1);
    ck_assert_int_gt(usage_of(engine).gpu_mappings, 0);
    fixture_do(fixture.trainer, reallocate);
    await_unmapped(engine);
    sync_directly(2);
    ck_assert_int_eq(usage_of(engine).gpu_mappings, 0);
}
END_TEST

static wsync_status replace_one_page_and_publish(child_process *self, wsync_error *error) {
    TRY(replace_one_page(self, error));
    return trainer_publish(self, error);
}

START_TEST(a_page_replaced_just_before_a_publish_never_gives_the_old_values) {
    child_process *engine = open_in_pages(_i, "");
    fixture_sync_thrice();
    fixture_set_version(100);
    fixture_post(engine, engine_receive);
    fixture_do(fixture.trainer, replace_one_page_and_publish);
    fixture_expect_ready(engine, 100);
    ck_assert_str_eq(engine->seen.transport, "cuda-direct");
}
END_TEST

static wsync_status replace_one_page_once(child_process *self, wsync_error *error) {
    self->script.when_observed = NULL;
    return replace_one_page(self, error);
}

START_TEST(a_page_replaced_while_the_offer_stands_is_never_committed) {
    child_process *engine = open_in_pages(_i, "accept_grace=60");
    child_process *trainer = fixture.trainer;
    fixture_sync_thrice();
    child_process *late = fixture_engine("transport=shm");
    fixture_do(late, engine_connect);
    fixture_set_version(100);
    fixture_post(trainer, trainer_publish);
    fixture_do(late, engine_poll);
    fixture_post(engine, engine_read_first_batch);
    /* By then the first engine has accepted by its mapping, and waits for the other. */
    for (size_t seen = trainer->seen.observations; trainer->seen.observations < seen + 6;) {
        clock_sleep(MILLISECOND);
    }
    trainer->script.when_observed = replace_one_page_once;
    while (trainer->script.when_observed != NULL) {
        clock_sleep(MILLISECOND);
    }
    fixture_post(late, engine_read);
    fixture_expect(trainer, WSYNC_ERR_INVALID, "given back during the publish");
    if (fixture_wait(engine) == WSYNC_OK) {
        fixture_post(engine, engine_read_rest);
        ck_assert_int_ne(fixture_wait(engine), WSYNC_OK);
    }
    ck_assert(engine->seen.state != WSYNC_READY || engine->seen.held != 100);
    (void)fixture_wait(late);
}
END_TEST

static wsync_status publish_untouched(child_process *self, wsync_error *error) {
    return wsync_producer_publish(self->own.producer, NULL, NULL, error);
}

START_TEST(a_publish_of_offloaded_tensors_is_refused_and_harms_nobody) {
    child_process *engine = open_in_pages(_i, "");
    sync_directly(1);
    fixture_do(fixture.trainer, give_back_one_page);
    fixture_post(fixture.trainer, publish_untouched);
    fixture_expect(fixture.trainer, WSYNC_ERR_INVALID, "memory of registered tensor embed is gone");
    fixture_do(engine, engine_check);
    fixture_do(fixture.trainer, bring_back);
    sync_directly(2);
}
END_TEST

START_TEST(offloaded_tensors_that_nobody_maps_are_refused_too) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    child_process *trainer = fixture_trainer("");
    fixture_engine("transport=cuda-ipc");
    fixture_do(trainer, move_into_pages);
    fixture_do(trainer, trainer_register);
    for (int64_t version = 1; version <= 2; version++) {
        fixture_do(trainer, offload);
        fixture_post(trainer, publish_untouched);
        fixture_expect(trainer, WSYNC_ERR_INVALID, "memory of registered tensor embed is gone");
        fixture_do(trainer, bring_back);
        fixture_sync(version);
    }
}
END_TEST

START_TEST(a_stopped_engine_that_maps_old_pages_does_not_stop_the_others) {
    open_in_pages(GPU_DIRECT, "timeout=1 accept_grace=0.1");
    child_process *stopped = fixture_engine("");
    fixture_do(stopped, engine_connect);
    fixture_sync_thrice();
    fixture_signal(stopped, SIGSTOP);
    fixture.engine_count--;
    fixture_do(fixture.trainer, replace_one_page);
    sync_directly(100);
    fixture.engine_count++;
    fixture_signal(stopped, SIGCONT);
    await_unmapped(stopped);
}
END_TEST

/* PyTorch gives tensors that come back from the host other addresses, so they are registered anew.
 */
static wsync_status move_elsewhere(child_process *self, wsync_error *error) {
    char *taken = NULL;
    place_release(self->script.device, self->own.tensors.arenas[0]);
    self->own.tensors.arenas[0] = NULL;
    TRY(place_allocate(self->script.device, self->own.tensors.arena_bytes, &taken, error));
    return oracle_reallocate(&self->own.tensors, error);
}

START_TEST(a_stopped_engine_does_not_stop_tensors_that_come_back_elsewhere) {
    fixture_open(GPU_DIRECT);
    catalog_add_model(fixture.items);
    fixture_trainer("timeout=1 accept_grace=0.1");
    fixture_engine("");
    child_process *stopped = fixture_engine("");
    fixture_do(stopped, engine_connect);
    fixture_sync_thrice();
    fixture_signal(stopped, SIGSTOP);
    fixture.engine_count--;
    for (int64_t version = 100; version < 102; version++) {
        fixture_do(fixture.trainer, move_elsewhere);
        sync_directly(version);
    }
    fixture.engine_count++;
    fixture_signal(stopped, SIGCONT);
    await_unmapped(stopped);
}
END_TEST

static wsync_status leave_network(child_process *self, wsync_error *error) {
    (void)self;
    return unshare(CLONE_NEWNET) == 0 ? WSYNC_OK : error_from_errno(error, "unshare");
}

START_TEST(an_engine_in_another_network_namespace_maps_pages_and_snapshots) {
    child_process *engine = open_in_pages(GPU_DIRECT, "");
    fixture_post(engine, leave_network);
    if (fixture_wait(engine) != WSYNC_OK) {
        printf("skipped: only root can make a network namespace\n");
        return;
    }
    sync_directly(1);
    snapshots_sync(2);
    ck_assert_str_eq(engine->seen.transport, "cuda-direct");
}
END_TEST

static wsync_status leave_few_descriptors(child_process *self, wsync_error *error) {
    (void)self;
    /* The fake needs none of its own, so it can have fewer than one answer brings. */
    rlim_t spare = fake_gpu_is_installed() ? 6 : 32;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = (rlim_t)usage_now().descriptors + spare;
    return setrlimit(RLIMIT_NOFILE, &limit) == 0 ? WSYNC_OK : error_from_errno(error, "setrlimit");
}

START_TEST(many_pages_need_only_a_few_descriptors) {
    fixture_open(_i);
    catalog_add_vector(fixture.items, WSYNC_INT64, fixture.is_real ? 12 << 20 : 100 << 9);
    child_process *ends[] = {fixture_trainer(""), fixture_engine("")};
    fixture_do(ends[0], move_into_pages);
    sync_directly(1);
    for (size_t i = 0; i < 2; i++) {
        fixture_do(ends[1 - i], leave_few_descriptors);
        fixture_do(ends[0], replace_one_page);
        sync_directly(2 + (int64_t)i);
    }
}
END_TEST

static wsync_status lose_pages(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    fake_gpu_set_faults((fake_gpu_faults){.no_pages = true});
    return WSYNC_OK;
}

static wsync_status count_live_allocations(child_process *self, wsync_error *error) {
    (void)error;
    self->seen.batches = fake_gpu_count().live_allocations;
    return WSYNC_OK;
}

START_TEST(an_engine_that_cannot_map_pages_gets_a_ring_that_it_can) {
    child_process *engine = open_in_pages(GPU_DIRECT, "");
    child_process *trainer = fixture.trainer;
    fixture_do(engine, lose_pages);
    fixture_do(trainer, count_live_allocations);
    size_t before = trainer->seen.batches;
    size_t with_ring = 0;
    for (int64_t version = 1; version <= 3; version++) {
        fixture_sync(version);
        ck_assert_str_eq(fixture_entry(engine)->transport, "cuda-ipc");
        assert_contains(fixture_entry(engine)->passed_over, "cuda-direct: the fake GPU has no");
        fixture_do(trainer, count_live_allocations);
        with_ring = version == 1 ? trainer->seen.batches : with_ring;
        /* The ring that it could not map has gone with the first publish. */
        ck_assert_uint_eq(trainer->seen.batches, with_ring);
    }
    ck_assert_uint_gt(with_ring, before);
}
END_TEST

START_TEST(a_trainer_with_no_pages_still_has_rings_and_snapshots) {
    fixture_open(GPU_DIRECT);
    catalog_add_model(fixture.items);
    fixture_do(fixture_trainer(""), lose_pages);
    child_process *engine = fixture_engine("");
    snapshots_sync(1);
    ck_assert_str_eq(engine->seen.transport, "cuda-direct");
    fixture.trainer->script.in = IN_VIEWS;
    fixture_sync_thrice();
}
END_TEST

void add_tests(Suite *suite) {
    const TTest *anywhere[] = {
        tensors_of_any_layout_span_pages_and_reach_every_way_out,
        a_trainer_that_always_offloads_is_never_mapped_between_publishes,
        pages_that_stay_are_mapped_for_good,
        a_page_given_back_without_notice_is_unmapped_and_trusted_less,
        memory_that_is_unregistered_first_is_trusted_as_before,
        other_memory_that_is_freed_is_unmapped_too,
        a_page_replaced_just_before_a_publish_never_gives_the_old_values,
        a_page_replaced_while_the_offer_stands_is_never_committed,
        a_publish_of_offloaded_tensors_is_refused_and_harms_nobody,
        offloaded_tensors_that_nobody_maps_are_refused_too,
        many_pages_need_only_a_few_descriptors,
    };
    for (size_t i = 0; i < COUNT_OF(anywhere); i++) {
        fixture_add_test(suite, anywhere[i], GPU_DIRECT, GPU_DIRECT + 1);
    }
    /* ThreadSanitizer cannot see that a message orders the two ends' uses of the tensors. */
#ifndef __SANITIZE_THREAD__
    fixture_add_test(suite, both_ends_may_be_threads_of_one_process, GPU_DIRECT, GPU_DIRECT + 1);
#else
    (void)both_ends_may_be_threads_of_one_process;
#endif
    TCase *fake = fixture_case(suite, "faults");
    tcase_add_test(fake, a_stopped_engine_that_maps_old_pages_does_not_stop_the_others);
    tcase_add_test(fake, a_stopped_engine_does_not_stop_tensors_that_come_back_elsewhere);
    tcase_add_test(fake, an_engine_in_another_network_namespace_maps_pages_and_snapshots);
    tcase_add_test(fake, an_engine_that_cannot_map_pages_gets_a_ring_that_it_can);
    tcase_add_test(fake, a_trainer_with_no_pages_still_has_rings_and_snapshots);
}
