/* The nccl transport, over the fake NCCL and the real one. On one card each process poses as a host
 * of its own. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "producer/producer.h"
#include "tests/end_to_end/harness/fixture.h"
#include "tests/end_to_end/harness/nccl_spy.h"

/* The loop index. */
typedef enum variant {
    FAKE,
    FAKE_THAT_SEES_DEATHS,
    REAL
} variant;

static bool reports_deaths;

static void open_fixture(variant chosen) {
    fixture_open(GPU_DIRECT + (chosen == REAL ? REAL_GPU : 0));
    nccl_spies_reset();
    reports_deaths = chosen == FAKE_THAT_SEES_DEATHS;
    catalog_add_model(fixture.items);
}

static child_process *equip(child_process *self, child_process_step *open) {
    nccl_spy_of(self)->reports_deaths = reports_deaths;
    fixture_do(self, nccl_spy_plant);
    fixture_do(self, open);
    return self;
}

static child_process *add_engine(const char *more) {
    child_process *self = equip(fixture_cast_engine(more), engine_open);
    fixture_do(self, engine_connect);
    return self;
}

/* The trainer waits for every engine that is connected, and needs one to commit. Real chunks are
 * larger than NCCL's buffers, so that its kernels do wait for each other. */
static void open_fleet(variant chosen, const char *more, size_t engines) {
    open_fixture(chosen);
    if (chosen == REAL) {
        catalog_add_vector(fixture.items, WSYNC_INT64, 20 << 20);
    }
    char joined[256];
    snprintf(joined, sizeof joined,
             "transport=nccl accept_timeout=60 accept_grace=60 slots=3 %s %s",
             chosen == REAL ? "chunk_size=16MiB" : "", more);
    equip(fixture_cast_trainer(joined), trainer_open);
    while (fixture.engine_count < engines) {
        add_engine("");
    }
}

static nccl_spy *trainer_spy(void) {
    return nccl_spy_of(fixture.trainer);
}

static void sync_by_nccl(int64_t version) {
    fixture_sync(version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        ck_assert_str_eq(fixture_entry(fixture.engines[i])->transport, "nccl");
    }
}

static void sync_thrice_by_nccl(void) {
    static int64_t first = 100;
    first += 2;
    sync_by_nccl(first);
    sync_by_nccl(first + 1);
    sync_by_nccl(first);
}

START_TEST(every_way_in_reaches_every_way_out_by_broadcast_on_one_communicator) {
    open_fixture(_i);
    child_process *trainer =
        equip(fixture_cast_trainer("consumers=2 transport=nccl"), trainer_open);
    child_process *quick = add_engine("");
    child_process *slow = add_engine("");
    trainer->script.delay = slow->script.delay = 2 * MILLISECOND;
    slow->script.poisons_first = true;
    for (way_in in = 0; in < WAYS_IN; in++) {
        for (way_out out = 0; out < WAYS_OUT; out++) {
            trainer->script.in = in;
            slow->script.out = out;
            quick->script.out = (out + 1) % WAYS_OUT;
            sync_thrice_by_nccl();
        }
    }
    ck_assert_int_eq(trainer_spy()->opens, 1);
    ck_assert_int_eq(trainer_spy()->sends, 0);
    ck_assert_int_eq(nccl_spy_of(slow)->broadcasts, trainer_spy()->broadcasts);
}
END_TEST

START_TEST(engines_come_and_go_between_updates) {
    open_fleet(_i, "slots=1", 1);
    sync_thrice_by_nccl();
    child_process *second = add_engine("");
    sync_thrice_by_nccl();
    fixture_do(fixture.trainer, child_process_release);
    sync_thrice_by_nccl();
    fixture_do(second, child_process_close_handle);
    fixture_signal(second, SIGKILL);
    sync_thrice_by_nccl();
    ck_assert_int_eq(trainer_spy()->opens, 4);
    ck_assert_int_eq(trainer_spy()->sends, 0);
}
END_TEST

/* Returns when the engine has queued some of the update's chunks, and the others wait for it. */
static void start_and_hold(int64_t version, child_process *engine) {
    nccl_spy *spy = nccl_spy_of(engine);
    spy->held_call = spy->calls + 4;
    fixture_start_update(version);
    nccl_spy_await_hold(engine);
    clock_sleep(100 * MILLISECOND);
}

static void expect_loss(const child_process *lost, const char *reason) {
    ck_assert_int_eq(fixture_entry(lost)->outcome, WSYNC_FAILED);
    assert_contains(fixture_entry(lost)->reason, reason);
}

static void expect_commits(int64_t version, const child_process *except) {
    size_t committed = 0;
    for (size_t i = 0; i < fixture.engine_count; i++) {
        if (fixture.engines[i] != except) {
            fixture_expect_ready(fixture.engines[i], version);
            committed++;
        }
    }
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, committed);
}

/* Without digests, so that nothing but the oracle can notice garbage. */
START_TEST(an_engine_killed_in_a_broadcast_costs_the_other_nothing_and_is_replaced) {
    open_fleet(_i, "digest=false", 2);
    sync_by_nccl(1);
    for (int64_t version = 2; version < 6; version += 2) {
        child_process *victim = fixture.engines[version == 2 ? 1 : 0];
        start_and_hold(version, victim);
        fixture_signal(victim, SIGKILL);
        expect_commits(version, NULL);
        expect_loss(victim, "died or lost its connection");
        add_engine("");
        sync_by_nccl(version + 1);
    }
    ck_assert_int_eq(trainer_spy()->opens, 5);
}
END_TEST

START_TEST(survivors_each_get_the_chunks_that_they_missed) {
    open_fleet(_i, "digest=false", 4);
    sync_by_nccl(1);
    child_process *victim = fixture.engines[1];
    start_and_hold(2, victim);
    fixture_signal(victim, SIGKILL);
    expect_commits(2, NULL);
    ck_assert_int_gt(trainer_spy()->sends, 0);
    sync_thrice_by_nccl();
    ck_assert_int_eq(trainer_spy()->opens, 2);
}
END_TEST

START_TEST(a_second_death_during_the_rebuild_leaves_the_last_engine_its_update) {
    open_fleet(_i, "digest=false", 3);
    sync_by_nccl(1);
    child_process *victims[] = {fixture.engines[0], fixture.engines[2]};
    nccl_spy_of(victims[1])->held_open = 2;
    start_and_hold(2, victims[0]);
    fixture_signal(victims[0], SIGKILL);
    nccl_spy_await_hold(victims[1]);
    fixture_signal(victims[1], SIGKILL);
    expect_commits(2, NULL);
    expect_loss(victims[0], "died or lost its connection");
    expect_loss(victims[1], "died or lost its connection");
    sync_thrice_by_nccl();
    ck_assert_int_eq(trainer_spy()->opens, 3);
}
END_TEST

/* The loop index chooses who dies, at which chunk, and the shape of the ring. */
START_TEST(a_death_at_any_chunk_and_rank_leaves_the_rest_exact) {
    char more[64];
    snprintf(more, sizeof more, "digest=false slots=%d", 1 + _i % 4);
    open_fleet(_i % 2, more, 3);
    child_process *victim = fixture.engines[_i % 3];
    fixture.trainer->script.in = (way_in)(_i / 3 % WAYS_IN);
    nccl_spy_of(victim)->held_call = 1 + _i;
    fixture_start_update(1);
    nccl_spy_await_hold(victim);
    fixture_signal(victim, SIGKILL);
    expect_commits(1, NULL);
    sync_thrice_by_nccl();
}
END_TEST

START_TEST(a_stopped_engine_is_dropped_and_rejoins_when_it_wakes) {
    open_fleet(_i, "digest=false timeout=3", 0);
    child_process *sleeper = add_engine("timeout=3 accept_timeout=60");
    add_engine("timeout=3 accept_timeout=60");
    sync_by_nccl(1);
    start_and_hold(2, sleeper);
    fixture_signal(sleeper, SIGSTOP);
    expect_commits(2, sleeper);
    expect_loss(sleeper, "for 3 s");
    nccl_spy_of(sleeper)->held_call = 0;
    fixture_signal(sleeper, SIGCONT);
    ck_assert_int_ne(fixture_wait(sleeper), WSYNC_OK);
    ck_assert_int_eq(sleeper->seen.state, WSYNC_DIRTY);
    fixture_do(sleeper, engine_connect);
    sync_thrice_by_nccl();
}
END_TEST

START_TEST(engines_outlive_a_killed_trainer_and_join_its_successor) {
    open_fleet(_i, "", 2);
    sync_by_nccl(1);
    start_and_hold(2, fixture.trainer);
    fixture_signal(fixture.trainer, SIGKILL);
    for (size_t i = 0; i < 2; i++) {
        fixture_expect(fixture.engines[i], WSYNC_ERR_PEER, fixture.endpoint);
        ck_assert_int_eq(fixture.engines[i]->seen.state, WSYNC_DIRTY);
    }
    equip(fixture_cast_trainer("transport=nccl consumers=2 chunk_size=16MiB"), trainer_open);
    sync_thrice_by_nccl();
}
END_TEST

/* The first engine's callback fails in the middle of one update, and it takes part in the next. */
static void rebuild_twice(int64_t version) {
    child_process *quitter = fixture.engines[0];
    quitter->script.out = OUT_LOAD_BORROWED;
    quitter->script.failing_batch = 1;
    fixture_start_update(version);
    fixture_expect(quitter, WSYNC_ERR_MISMATCH, "the engine refused batch 1");
    expect_commits(version, quitter);
    quitter->script.out = OUT_APPLY;
    sync_by_nccl(version + 1);
}

static usage usage_of(child_process *self) {
    fixture_do(self, nccl_spy_measure);
    return self->seen.used;
}

START_TEST(twenty_rebuilds_leave_memory_descriptors_and_threads_flat) {
    open_fixture(_i);
    equip(fixture_cast_trainer("transport=nccl accept_grace=60 slots=2 digest=false"),
          trainer_open);
    child_process *ends[] = {fixture.trainer, add_engine(""), add_engine("")};
    sync_by_nccl(1);
    /* The heap first settles, by some tens of kB, which the real case's allowance covers. */
    for (int round = 0; round < (_i == REAL ? 1 : 15); round++) {
        rebuild_twice(2);
    }
    usage before[] = {usage_of(ends[0]), usage_of(ends[1]), usage_of(ends[2])};
    uint64_t card_bytes = trainer_spy()->card_bytes;
    int opens = trainer_spy()->opens;
    for (int64_t version = 4; version < 24; version += 2) {
        rebuild_twice(version);
    }
    ck_assert_int_eq(trainer_spy()->opens, opens + 20);
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        usage after = usage_of(ends[i]);
        /* NCCL's own threads come and go; a leak would be one or more for each rebuild. */
        int64_t slack = _i == REAL ? 4 : 0;
        ck_assert_int_le(after.descriptors, before[i].descriptors + slack);
        ck_assert_int_le(after.threads, before[i].threads + slack);
        ck_assert_int_eq(after.host_segments, before[i].host_segments);
        ck_assert_int_eq(after.gpu_objects, before[i].gpu_objects);
        ck_assert_int_lt(after.heap_bytes,
                         before[i].heap_bytes + (_i == REAL ? 16 << 20 : 64 << 10));
        ck_assert_int_lt(after.resident_bytes, before[i].resident_bytes + (64 << 20));
    }
    ck_assert_uint_le(trainer_spy()->card_bytes, card_bytes + (32 << 20));
}
END_TEST

START_TEST(an_engine_that_releases_frees_its_ring_and_joins_a_new_communicator) {
    open_fleet(_i, "digest=false", 2);
    child_process *engine = fixture.engines[0];
    usage before = usage_of(engine);
    sync_thrice_by_nccl();
    fixture_do(engine, child_process_release);
    ck_assert_int_eq(usage_of(engine).gpu_objects, before.gpu_objects);
    sync_thrice_by_nccl();
    ck_assert_int_eq(trainer_spy()->opens, 2);
}
END_TEST

START_TEST(a_passing_error_is_retried_and_a_lasting_one_costs_only_its_engine) {
    open_fleet(_i, "digest=false", 2);
    child_process *ends[] = {fixture.trainer, fixture.engines[0]};
    for (int i = 0; i < 2; i++) {
        nccl_spy *spy = nccl_spy_of(ends[i]);
        spy->failing_call = spy->calls + 5;
        spy->failures = 1;
        sync_by_nccl(1 + i);
        ck_assert_int_eq(trainer_spy()->opens, 2 + i);
    }
    nccl_spy_of(ends[1])->failures = 1000;
    fixture_start_update(3);
    fixture_expect(ends[1], WSYNC_ERR_ABORTED, "the cable is loose");
    expect_commits(3, ends[1]);
    expect_loss(ends[1], "the cable is loose");
}
END_TEST

START_TEST(a_stall_with_everyone_alive_is_an_error_and_the_next_update_works) {
    open_fleet(_i, "timeout=1", 2);
    nccl_spy *spy = nccl_spy_of(fixture.engines[0]);
    const char *reasons[] = {"NCCL did not connect the ranks", "NCCL moved nothing"};
    for (int i = 0; i < 2; i++) {
        *(i == 0 ? &spy->held_open : &spy->held_call) = i == 0 ? 1 : spy->calls + 2;
        fixture_start_update(1);
        fixture_expect(fixture.trainer, WSYNC_ERR_TIMEOUT, reasons[i]);
        spy->held_open = spy->held_call = 0;
        fixture_expect(fixture.engines[0], WSYNC_ERR_ABORTED, reasons[i]);
        fixture_expect(fixture.engines[1], WSYNC_ERR_ABORTED, reasons[i]);
        sync_thrice_by_nccl();
    }
}
END_TEST

static wsync_status damage_ring(child_process *self, wsync_error *error) {
    return usage_damage_ring(self->script.device, error);
}

START_TEST(wrong_bytes_are_caught_even_with_digests_turned_off) {
    open_fleet(_i, "digest=false", 0);
    child_process *engine = add_engine("digest=false");
    fixture_set_version(1);
    fixture_post(engine, engine_receive);
    fixture_do(fixture.trainer, trainer_begin);
    fixture_do(fixture.trainer, trainer_add_next);
    fixture_do(fixture.trainer, child_process_finish_stream);
    fixture_do(fixture.trainer, damage_ring);
    fixture_post(fixture.trainer, trainer_finish);
    fixture_expect(engine, WSYNC_ERR_CORRUPT, "embed");
    fixture_expect(fixture.trainer, WSYNC_ERR_CORRUPT, "embed");
}
END_TEST

START_TEST(an_engine_gives_up_on_a_stopped_trainer) {
    open_fleet(_i, "", 0);
    child_process *engine = add_engine("timeout=1 accept_timeout=60");
    sync_by_nccl(1);
    start_and_hold(2, fixture.trainer);
    fixture_signal(fixture.trainer, SIGSTOP);
    fixture_expect(engine, WSYNC_ERR_TIMEOUT, fixture.endpoint);
    fixture_signal(fixture.trainer, SIGKILL);
    fixture_do(engine, child_process_close);
}
END_TEST

static wsync_status ask_for_blocking(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    return WSYNC_OK;
}

static wsync_status fix_the_address(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
    return WSYNC_OK;
}

static void expect_refusal(child_process *refused, const char *reason) {
    equip(refused, engine_open);
    fixture_do(refused, engine_connect);
    fixture_start_update(1);
    fixture_expect(refused, WSYNC_ERR_TRANSPORT, reason);
    expect_commits(1, refused);
    expect_loss(refused, reason);
    fixture_do(refused, child_process_close_handle);
    fixture_signal(refused, SIGKILL);
}

START_TEST(the_handshake_refuses_what_nccl_would_with_the_remedy) {
    open_fleet(_i, "", 1);
    child_process *refused = fixture_cast_engine("");
    nccl_spy_of(refused)->version_offset = 1;
    expect_refusal(refused, "install the same at both ends");
    refused = fixture_cast_engine("");
    strcpy(nccl_spy_of(refused)->host, trainer_spy()->host); // NOLINT: of one size
    expect_refusal(refused, "give each process its own NCCL_HOSTID");
    refused = fixture_cast_engine("");
    fixture_do(refused, ask_for_blocking);
    expect_refusal(refused, "NCCL_COMM_BLOCKING");
    refused = fixture_cast_engine("");
    fixture_do(refused, fix_the_address);
    expect_refusal(refused, "NCCL_COMM_ID");
    ck_assert_int_eq(trainer_spy()->opens, 1);
}
END_TEST

START_TEST(one_publish_serves_cuda_ipc_nccl_and_tcp) {
    open_fixture(_i);
    equip(fixture_cast_trainer("consumers=4"), trainer_open);
    const char *transports[] = {"cuda-ipc", "nccl", "nccl", "tcp"};
    for (size_t i = 0; i < COUNT_OF(transports); i++) {
        char more[32];
        snprintf(more, sizeof more, "transport=%s", transports[i]);
        add_engine(more);
    }
    for (int64_t version = 1; version <= 3; version++) {
        fixture_sync(version % 2);
    }
    for (size_t i = 0; i < COUNT_OF(transports); i++) {
        ck_assert_str_eq(fixture_entry(fixture.engines[i])->transport, transports[i]);
    }
}
END_TEST

/* On cards that cannot map each other's memory. */
START_TEST(auto_takes_nccl_between_gpus_unless_it_is_refused_or_has_failed) {
    open_fixture(_i);
    equip(fixture_cast_trainer("accept_grace=60"), trainer_open);
    const char *cards[] = {"1", "2", "2", "3"};
    for (size_t i = 0; i < COUNT_OF(cards); i++) {
        fixture.cards = cards[i];
        child_process *engine = fixture_cast_engine("");
        snprintf(nccl_spy_of(engine)->host, sizeof trainer_spy()->host, "one-host");
        nccl_spy_of(engine)->version_offset = i == 3;
        fixture_do(equip(engine, engine_open), engine_connect);
        fixture_sync((int64_t)i);
        ck_assert_str_eq(fixture_entry(engine)->transport, i < 2 ? "nccl" : "shm");
    }
    assert_contains(fixture_entry(fixture.engines[2])->passed_over,
                    "and another consumer are both on");
    assert_contains(fixture_entry(fixture.engines[3])->passed_over,
                    "2.28.10, but the producer has 2.28.9");
    child_process *unlucky = fixture.engines[0];
    nccl_spy_of(unlucky)->failures = 1000;
    fixture_start_update(5);
    fixture_expect(unlucky, WSYNC_ERR_ABORTED, "the cable is loose");
    expect_commits(5, unlucky);
    fixture_sync(6);
    ck_assert_str_eq(fixture_entry(unlucky)->transport, "shm");
    assert_contains(fixture_entry(unlucky)->passed_over, "the cable is loose");
    ck_assert_str_eq(fixture_entry(fixture.engines[1])->transport, "nccl");
}
END_TEST

/* The card cannot map the trainer's ring, so the engine tries cuda-ipc in vain. */
START_TEST(a_ring_that_was_passed_over_is_not_made_again_for_every_update) {
    open_fixture(_i);
    equip(fixture_cast_trainer(""), trainer_open);
    fixture.cards = "1";
    add_engine("");
    sync_thrice_by_nccl();
    int64_t before = usage_of(fixture.trainer).gpu_allocations;
    sync_thrice_by_nccl();
    ck_assert_int_eq(usage_of(fixture.trainer).gpu_allocations, before);
}
END_TEST

static wsync_status count_route_changes(child_process *self, wsync_error *error) {
    (void)error;
    self->seen.held = (int64_t)route_table_changes(send_routes(self->own.producer->send));
    return WSYNC_OK;
}

static int64_t route_changes(void) {
    fixture_do(fixture.trainer, count_route_changes);
    return fixture.trainer->seen.held;
}

START_TEST(a_refused_engine_asks_again_only_when_the_members_change) {
    open_fixture(_i);
    equip(fixture_cast_trainer("accept_grace=60"), trainer_open);
    fixture.cards = "1";
    for (int64_t version = 0; version < 2; version++) {
        child_process *engine = fixture_cast_engine("");
        snprintf(nccl_spy_of(engine)->host, sizeof trainer_spy()->host, "one-host");
        fixture_do(equip(engine, engine_open), engine_connect);
        fixture_sync(version);
    }
    child_process *first = fixture.engines[0];
    child_process *refused = fixture.engines[1];
    int64_t before = route_changes();
    for (int64_t version = 2; version < 5; version++) {
        fixture_sync(version);
        ck_assert_str_eq(fixture_entry(refused)->transport, "shm");
    }
    ck_assert_int_eq(route_changes(), before);
    fixture_do(first, child_process_close_handle);
    fixture_signal(first, SIGKILL);
    fixture_sync(5);
    sync_by_nccl(6);
}
END_TEST

/* The first `rows` of each of these tensors of the model. */
static catalog *part_of_model(size_t first, size_t end, int64_t rows) {
    catalog *part = fixture_catalog();
    for (size_t i = first; i < end; i++) {
        item *kept = &part->items[part->count++];
        *kept = fixture.items->items[i];
        kept->shape[0] = SMALLER(kept->shape[0], rows);
    }
    return part;
}

static wsync_status open_with_shards(child_process *self, wsync_error *error) {
    TRY(engine_open(self, error));
    for (size_t i = 0; i < self->own.tensors.count; i++) {
        wsync_view *view = &self->own.tensors.views[i];
        view->global_shape = catalog_find(fixture.items, view->name)->shape;
    }
    return WSYNC_OK;
}

static child_process *add_engine_for(catalog *wanted) {
    child_process *self = fixture_cast_engine("");
    self->script.items = wanted;
    self->script.bind_flags = WSYNC_ALLOW_UNEXPECTED;
    fixture_do(equip(self, open_with_shards), engine_connect);
    return self;
}

START_TEST(engines_that_want_different_bytes_are_each_sent_their_own) {
    open_fleet(_i, "digest=false", 0);
    child_process *victim = add_engine_for(fixture.items);
    add_engine_for(part_of_model(0, fixture.items->count, 90));
    add_engine_for(part_of_model(1, 5, INT64_MAX));
    sync_thrice_by_nccl();
    uint64_t wanted = 0;
    for (size_t i = 0; i < fixture.engine_count; i++) {
        wanted += catalog_bytes(fixture.engines[i]->script.items);
    }
    ck_assert_uint_eq(fixture.trainer->seen.report.wire_bytes, wanted);
    ck_assert_int_eq(trainer_spy()->broadcasts, 0);
    ck_assert_int_eq(trainer_spy()->opens, 1);
    start_and_hold(2, victim);
    fixture_signal(victim, SIGKILL);
    expect_commits(2, NULL);
    sync_thrice_by_nccl();
}
END_TEST

enum {
    STAGES = 3
};

/* The other ranks publish in step with `fixture.trainer`, which is rank 0. */
static void post_to_followers(child_process **ranks, int64_t version) {
    for (int rank = 1; rank < STAGES; rank++) {
        ranks[rank]->script.version = version;
        fixture_post(ranks[rank], trainer_publish);
    }
}

static void expect_followers(child_process **ranks) {
    for (int rank = 1; rank < STAGES; rank++) {
        fixture_expect(ranks[rank], WSYNC_OK, "");
    }
}

static void sync_from_stages(child_process **ranks) {
    for (int64_t turn = 1; turn <= 3; turn++) {
        post_to_followers(ranks, turn % 2);
        sync_by_nccl(turn % 2);
        expect_followers(ranks);
    }
}

START_TEST(pipeline_stages_each_have_a_communicator_and_all_survive_a_death) {
    open_fixture(_i);
    catalog_add_vector(fixture.items, WSYNC_INT64, _i == REAL ? 10 << 20 : 5000);
    child_process *ranks[STAGES];
    for (int rank = STAGES - 1; rank >= 0; rank--) {
        char more[128];
        snprintf(more, sizeof more, "transport=nccl accept_grace=60 rank=%d world_size=%d %s", rank,
                 STAGES, _i == REAL ? "chunk_size=16MiB" : "");
        ranks[rank] = fixture_cast_trainer(more);
        size_t first = 2 * (size_t)rank;
        ranks[rank]->script.items =
            part_of_model(first, rank == STAGES - 1 ? fixture.items->count : first + 2, INT64_MAX);
        equip(ranks[rank], trainer_open);
    }
    child_process *victim = add_engine_for(fixture.items);
    add_engine_for(fixture.items);
    sync_from_stages(ranks);
    ck_assert_int_eq(nccl_spy_of(ranks[2])->sends, 0);

    /* It wants nothing of rank 0, and other bytes than the rest of rank 2. */
    add_engine_for(part_of_model(2, 6, INT64_MAX));
    sync_from_stages(ranks);
    for (int rank = 0; rank < STAGES; rank++) {
        ck_assert_int_eq(nccl_spy_of(ranks[rank])->opens, rank == 0 ? 1 : 2);
    }
    ck_assert_int_gt(nccl_spy_of(ranks[2])->sends, 0);

    post_to_followers(ranks, 7);
    start_and_hold(7, victim);
    fixture_signal(victim, SIGKILL);
    expect_commits(7, NULL);
    expect_followers(ranks);
    sync_from_stages(ranks);
    for (int rank = 1; rank < STAGES; rank++) {
        fixture_do(ranks[rank], child_process_close);
    }
}
END_TEST

/* Each is a case of its own, since real NCCL takes seconds to connect. */
static void add(Suite *suite, const char *name, const TTest *test, variant last_fake, bool on_gpu) {
    tcase_add_loop_test(fixture_case(suite, name), test, FAKE, last_fake + 1);
    if (on_gpu) {
        tcase_add_loop_test(fixture_gpu_case(suite, name, 1), test, REAL, REAL + 1);
    }
}

void add_tests(Suite *suite) {
    const variant both = FAKE_THAT_SEES_DEATHS;
    add(suite, "ways", every_way_in_reaches_every_way_out_by_broadcast_on_one_communicator, FAKE,
        true);
    add(suite, "members", engines_come_and_go_between_updates, FAKE, true);
    add(suite, "killed", an_engine_killed_in_a_broadcast_costs_the_other_nothing_and_is_replaced,
        both, true);
    add(suite, "missed", survivors_each_get_the_chunks_that_they_missed, both, true);
    add(suite, "rebuild", a_second_death_during_the_rebuild_leaves_the_last_engine_its_update, both,
        true);
    tcase_add_loop_test(fixture_case(suite, "anywhere"),
                        a_death_at_any_chunk_and_rank_leaves_the_rest_exact, 0, 10);
    add(suite, "stopped", a_stopped_engine_is_dropped_and_rejoins_when_it_wakes, FAKE, true);
    add(suite, "trainer", engines_outlive_a_killed_trainer_and_join_its_successor, both, true);
    add(suite, "flat", twenty_rebuilds_leave_memory_descriptors_and_threads_flat, FAKE, true);
    add(suite, "release", an_engine_that_releases_frees_its_ring_and_joins_a_new_communicator, both,
        false);
    add(suite, "errors", a_passing_error_is_retried_and_a_lasting_one_costs_only_its_engine, FAKE,
        false);
    add(suite, "stall", a_stall_with_everyone_alive_is_an_error_and_the_next_update_works, FAKE,
        false);
    add(suite, "digests", wrong_bytes_are_caught_even_with_digests_turned_off, FAKE, false);
    add(suite, "wait_limit", an_engine_gives_up_on_a_stopped_trainer, FAKE, false);
    add(suite, "refusals", the_handshake_refuses_what_nccl_would_with_the_remedy, FAKE, true);
    add(suite, "auto", auto_takes_nccl_between_gpus_unless_it_is_refused_or_has_failed, FAKE,
        false);
    add(suite, "passed", a_ring_that_was_passed_over_is_not_made_again_for_every_update, FAKE,
        false);
    add(suite, "again", a_refused_engine_asks_again_only_when_the_members_change, FAKE, false);
    add(suite, "shards", engines_that_want_different_bytes_are_each_sent_their_own, both, true);
    add(suite, "stages", pipeline_stages_each_have_a_communicator_and_all_survive_a_death, both,
        true);
    add(suite, "fleet", one_publish_serves_cuda_ipc_nccl_and_tcp, FAKE, true);
}
