/* Each of an end's allocations fails in turn, from its opening through an update. The linker puts
 * the wrappers below between this program's objects, the library's too, and the C library. */
#include <stdatomic.h>
#include <stdlib.h>

#include "tests/end_to_end/harness/snapshots.h"

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *old, size_t size);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_realloc(void *old, size_t size);

/* In a child process's process: how many allocations succeed before one fails. */
static _Atomic int64_t countdown = -1;

void *__wrap_malloc(size_t size) {
    return countdown-- == 0 ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return countdown-- == 0 ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *old, size_t size) {
    return countdown-- == 0 ? NULL : __real_realloc(old, size);
}

/* Takes the count from the script's version. */
static wsync_status arm(child_process *self, wsync_error *error) {
    (void)error;
    countdown = self->script.version;
    return WSYNC_OK;
}

/* Fails if no allocation did. */
static wsync_status disarm(child_process *self, wsync_error *error) {
    (void)self;
    return atomic_exchange(&countdown, -1) < 0
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID, "every allocation succeeded");
}

/* From snapshots, into an atomic consumer's spare. */
static bool is_in_background;

static wsync_status deliver(child_process *self, wsync_error *error) {
    TRY(trainer_snapshot(self, error));
    return trainer_await_delivery(self, error);
}

/* An earlier version may still be staged, or served again. */
static wsync_status catch_up(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    TRY(engine_bind(self, error));
    for (int64_t offered = -1; offered != self->script.version;) {
        TRY(wsync_consumer_poll(own->consumer, WSYNC_ACCEPT_TIMEOUT, &own->update, error));
        offered = wsync_update_version(own->update);
        TRY(wsync_update_apply(own->update, own->stream, error));
    }
    return WSYNC_OK;
}

/* It may fail, but then does not claim what it lacks. */
static bool try_update(int64_t version) {
    child_process *engine = fixture.engines[0];
    if (is_in_background) {
        fixture_set_version(version);
        fixture_post(engine, catch_up);
        fixture_post(fixture.trainer, deliver);
    } else {
        fixture_start_update(version);
    }
    bool is_sent = fixture_wait(fixture.trainer) == WSYNC_OK;
    bool is_received = fixture_wait(engine) == WSYNC_OK;
    if (engine->seen.state == WSYNC_READY) {
        engine->script.version = engine->seen.held;
        fixture_do(engine, engine_check);
    }
    bool must_hold = is_in_background ? is_received : is_sent;
    ck_assert(!must_hold || (engine->seen.state == WSYNC_READY && engine->seen.held == version));
    return is_sent && is_received;
}

/* False once `count` is past the last allocation. */
static bool fail_one(child_process *starved, child_process_step *open, int64_t count) {
    starved->script.version = count;
    fixture_do(starved, child_process_close_handle);
    fixture_do(starved, arm);
    fixture_post(starved, open);
    bool is_open = fixture_wait(starved) == WSYNC_OK;
    ck_assert(is_open || starved->seen.error.status == WSYNC_ERR_OUT_OF_MEMORY);
    if (is_open) {
        (void)try_update(1);
    }
    fixture_post(starved, disarm);
    bool has_failed = fixture_wait(starved) == WSYNC_OK;
    if (!is_open) {
        fixture_do(starved, open);
    }
    for (int64_t version = 2; !try_update(version); version++) {
        ck_assert_msg(version < 50, "after allocation %d: %s", (int)count,
                      starved->seen.error.message);
    }
    return has_failed;
}

/* `index` gives the path, and the end that is starved. */
static void fail_each(int index) {
    fixture_open(index / 2);
    catalog_add_vector(fixture.items, WSYNC_FLOAT32, 1500);
    catalog_add(fixture.items, "matrix", WSYNC_INT16, "5 7");
    child_process *trainer = fixture_trainer("timeout=200ms");
    child_process *engine = fixture_engine(is_in_background ? "timeout=200ms stripes=1 apply=atomic"
                                                            : "timeout=200ms stripes=1");
    int64_t count = 0;
    while (index % 2 == 0 ? fail_one(trainer, trainer_open_handle, count)
                          : fail_one(engine, engine_open_handle, count)) {
        count++;
    }
    ck_assert_int_gt(count, 10);
}

START_TEST(a_failed_allocation_is_an_error_and_the_next_update_works) {
    is_in_background = false;
    fail_each(_i);
}
END_TEST

START_TEST(so_is_one_for_a_snapshot_or_a_spare) {
    is_in_background = true;
    fail_each(_i);
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_loop_test(fixture_case(suite, "cpu"),
                        a_failed_allocation_is_an_error_and_the_next_update_works, 0,
                        2 * GPU_BY_TCP);
    tcase_add_loop_test(fixture_case(suite, "background"), so_is_one_for_a_snapshot_or_a_spare, 0,
                        2 * HOST_BY_TCP);
}
