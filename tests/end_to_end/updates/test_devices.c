/* Which GPU the bytes land on, and what happens where a faster transport cannot work. */
#include "tests/end_to_end/harness/fixture.h"
#include "tests/support/fake_gpu.h"

static child_process *engine_seeing(const char *cards, wsync_device device, const char *more) {
    fixture.cards = cards;
    child_process *engine = fixture_cast_engine(more);
    engine->script.device = device;
    fixture_do(engine, engine_open);
    return engine;
}

static void open_on_card_zero(int index) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    fixture_trainer("");
}

static wsync_status refuse_peers(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    fake_gpu_set_faults((fake_gpu_faults){.refuse_peers = true});
    return WSYNC_OK;
}

static wsync_status reach_hidden_cards(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    fake_gpu_set_faults((fake_gpu_faults){.reach_hidden_cards = true});
    return WSYNC_OK;
}

static wsync_status refuse_imports(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    fake_gpu_set_faults((fake_gpu_faults){.refuse_imports = true});
    return WSYNC_OK;
}

static wsync_status make_unexportable_tensors(child_process *self, wsync_error *error) {
    fake_gpu_set_faults((fake_gpu_faults){.unexportable = true});
    TRY(trainer_remake_tensors(self, error));
    fake_gpu_set_faults((fake_gpu_faults){0});
    return WSYNC_OK;
}

static wsync_status break_gpu(child_process *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    TRY(engine_bind(self, error));
    fake_gpu_set_faults((fake_gpu_faults){.broken = true});
    wsync_status status = wsync_update_apply(self->own.update, self->own.stream, error);
    fake_gpu_set_faults((fake_gpu_faults){0});
    return status;
}

static void expect_fallback(const child_process *engine, const char *transport,
                            const char *reason) {
    fixture_sync(1);
    fixture_sync(2);
    ck_assert_str_eq(fixture_entry(engine)->transport, transport);
    assert_contains(fixture_entry(engine)->passed_over, reason);
}

START_TEST(the_handle_lands_on_the_same_card_when_cards_are_reordered) {
    open_on_card_zero(_i);
    child_process *engine = engine_seeing("10", WSYNC_CUDA(1), "");
    if (!fixture.is_real) {
        fixture_do(engine, refuse_peers);
    }
    fixture_sync_thrice();
}
END_TEST

START_TEST(another_card_is_reached_by_peer_access) {
    open_on_card_zero(_i);
    engine_seeing("10", WSYNC_CUDA(0), "");
    fixture_sync_thrice();
}
END_TEST

/* The tensors have cudaIpc handles, and the ring is a page. */
START_TEST(a_hidden_card_is_reached_if_the_cards_are_linked) {
    open_on_card_zero(_i);
    fixture_do(engine_seeing("1", WSYNC_CUDA(0), ""), reach_hidden_cards);
    fixture_sync_thrice();
}
END_TEST

START_TEST(a_forced_cuda_ipc_with_no_matching_card_lists_those_offered) {
    open_on_card_zero(GPU_BY_IPC);
    child_process *engine = engine_seeing("1", WSYNC_CUDA(0), "");
    fixture_start_update(1);
    fixture_expect(engine, WSYNC_ERR_TRANSPORT, "IPC handle not found for GPU ");
    fixture_expect(fixture.trainer, WSYNC_ERR_TRANSPORT, "IPC handle not found for GPU ");
    ck_assert_int_eq(engine->seen.state, WSYNC_EMPTY);
    fake_gpu_install("10");
    const char *rest = engine->seen.error.message;
    for (int i = 0; i < 2; i++) {
        gpu_uuid uuid;
        ck_assert_int_eq(device_gpus()->describe(WSYNC_CUDA(i), &uuid, NULL, 0, NULL), WSYNC_OK);
        device_label label = device_uuid_text(&uuid);
        assert_contains(rest, label.text);
        rest = strstr(rest, label.text);
    }
}
END_TEST

START_TEST(auto_falls_back_to_shm_on_another_card_and_says_why) {
    open_on_card_zero(GPU_DIRECT);
    expect_fallback(engine_seeing("1", WSYNC_CUDA(0), ""), "shm", "IPC handle not found for GPU");
}
END_TEST

START_TEST(auto_falls_back_to_shm_where_no_card_is_visible) {
    open_on_card_zero(GPU_DIRECT);
    expect_fallback(engine_seeing("", WSYNC_CPU, "device=auto"), "shm",
                    "cuda-ipc: the consumer uses no GPU");
}
END_TEST

START_TEST(auto_falls_back_to_shm_where_the_trainer_sees_no_card) {
    fixture_open(HOST_TO_GPU);
    catalog_add_model(fixture.items);
    fixture.cards = "";
    fixture_trainer("device=auto");
    expect_fallback(engine_seeing("0", WSYNC_CUDA(0), ""), "shm", "cuda-ipc: the producer");
}
END_TEST

START_TEST(auto_falls_back_to_shm_where_handles_do_not_open) {
    open_on_card_zero(GPU_DIRECT);
    child_process *engine = fixture_engine("");
    fixture_do(engine, refuse_imports);
    expect_fallback(engine, "shm", "cuda-ipc: ");
}
END_TEST

START_TEST(memory_that_cannot_be_exported_goes_through_the_ring) {
    open_on_card_zero(GPU_DIRECT);
    fixture_do(fixture.trainer, make_unexportable_tensors);
    expect_fallback(fixture_engine(""), "cuda-ipc", "cannot be shared");
}
END_TEST

START_TEST(a_named_transport_never_falls_back) {
    open_on_card_zero(GPU_BY_SHM);
    child_process *engine = fixture_engine("transport=cuda-ipc");
    fixture_start_update(1);
    fixture_expect(engine, WSYNC_ERR_TRANSPORT, "transport is cuda-ipc, but the producer's is shm");
    fixture_expect(fixture.trainer, WSYNC_ERR_TRANSPORT, engine->name);
}
END_TEST

START_TEST(a_fault_of_the_engines_gpu_reaches_the_trainer) {
    open_on_card_zero(GPU_BY_IPC);
    child_process *engine = fixture_engine("");
    fixture_sync(1);
    fixture_post(engine, break_gpu);
    fixture_post(fixture.trainer, trainer_publish);
    fixture_expect(engine, WSYNC_ERR_DEVICE, "");
    fixture_expect(fixture.trainer, WSYNC_ERR_PEER, engine->name);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *fake = fixture_case(suite, "fake");
    tcase_add_loop_test(fake, the_handle_lands_on_the_same_card_when_cards_are_reordered,
                        GPU_BY_IPC, GPU_BY_SHM);
    tcase_add_loop_test(fake, another_card_is_reached_by_peer_access, GPU_BY_IPC, GPU_BY_SHM);
    tcase_add_loop_test(fake, a_hidden_card_is_reached_if_the_cards_are_linked, GPU_BY_IPC,
                        GPU_BY_SHM);
    tcase_add_test(fake, a_forced_cuda_ipc_with_no_matching_card_lists_those_offered);
    tcase_add_test(fake, auto_falls_back_to_shm_on_another_card_and_says_why);
    tcase_add_test(fake, auto_falls_back_to_shm_where_no_card_is_visible);
    tcase_add_test(fake, auto_falls_back_to_shm_where_the_trainer_sees_no_card);
    tcase_add_test(fake, auto_falls_back_to_shm_where_handles_do_not_open);
    tcase_add_test(fake, memory_that_cannot_be_exported_goes_through_the_ring);
    tcase_add_test(fake, a_named_transport_never_falls_back);
    tcase_add_test(fake, a_fault_of_the_engines_gpu_reaches_the_trainer);
    tcase_add_loop_test(fixture_gpu_case(suite, "two cards", 2),
                        the_handle_lands_on_the_same_card_when_cards_are_reordered,
                        REAL_GPU + GPU_BY_IPC, REAL_GPU + GPU_BY_SHM);
}
