/* Tensors whose sizes and offsets do not fit in 32 bits. */
#include <sys/mman.h>

#include "tests/end_to_end/harness/fixture.h"
#include "tests/end_to_end/harness/place.h"

#define MARK_STEP (UINT64_C(1) << 20)

static const int64_t sizes[] = {(INT64_C(1) << 31) + 8, (INT64_C(1) << 32) + 8};

static char *map_zeros(uint64_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                0);
}

/* Mostly zero pages, which take no memory, with marks that differ up to the last eight bytes. */
static char *map_marked(uint64_t size) {
    char *memory = map_zeros(size);
    madvise(memory, size, MADV_NOHUGEPAGE);
    for (uint64_t at = 0; at < size; at += MARK_STEP) {
        uint64_t mark = (at + size) * UINT64_C(0x9e3779b97f4a7c15);
        memcpy(memory + at, &mark, sizeof mark);
    }
    return memory;
}

static wsync_view view_of(const child_process *self, char *data) {
    wsync_view view = WSYNC_VIEW_INIT;
    view.name = "large";
    view.data = data;
    view.device = self->script.device;
    view.ndim = 1;
    view.shape = &sizes[self->script.version];
    return view;
}

/* Gives `host` itself to a child process on the host, and otherwise a copy on its GPU. */
static wsync_status hold(child_process *self, char *host, uint64_t size, char **held,
                         wsync_error *error) {
    *held = host;
    if (self->script.device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    TRY(place_allocate(self->script.device, size, held, error));
    return place_copy_now(self->script.device, *held, host, size, error);
}

/* As the observer of a call: leaves in `seen.used` the moment with the largest heap. */
static wsync_status note_peak(child_process *self, wsync_error *error) {
    (void)error;
    usage now = usage_now();
    self->seen.used = now.heap_bytes >= self->seen.used.heap_bytes ? now : self->seen.used;
    return WSYNC_OK;
}

static wsync_status send_large(child_process *self, wsync_error *error) {
    uint64_t size = (uint64_t)sizes[self->script.version];
    char *marked = map_marked(size);
    char *held = NULL;
    TRY(hold(self, marked, size, &held, error));
    wsync_view view = view_of(self, held);
    TRY(wsync_producer_register(self->own.producer, &view, 1, error));
    TRY(wsync_producer_publish(self->own.producer, NULL, NULL, error));
    TRY(wsync_producer_unregister(self->own.producer, error));
    munmap(marked, size);
    return WSYNC_OK;
}

static wsync_status receive_large(child_process *self, wsync_error *error) {
    uint64_t size = (uint64_t)sizes[self->script.version];
    char *found = memset(map_zeros(size + 1), POISON_BYTE, size + 1);
    char *held = NULL;
    TRY(hold(self, found, size + 1, &held, error));
    wsync_view view = view_of(self, held);
    TRY(wsync_consumer_bind(self->own.consumer, &view, 1, 0, error));
    TRY(wsync_consumer_poll(self->own.consumer, WSYNC_ACCEPT_TIMEOUT, &self->own.update, error));
    TRY(wsync_update_apply(self->own.update, NULL, error));
    if (held != found) {
        TRY(place_copy_now(self->script.device, found, held, size + 1, error));
    }
    bool exact = memcmp(found, map_marked(size), size) == 0 && found[size] == (char)POISON_BYTE;
    munmap(found, size + 1);
    return exact ? WSYNC_OK : error_set(error, WSYNC_ERR_CORRUPT, "the tensor differs");
}

START_TEST(tensors_past_two_and_four_gibibytes_pass_in_bounded_memory) {
    fixture_open(_i);
    child_process *trainer = fixture_trainer("chunk_size=24MiB");
    child_process *engine = fixture_engine("");
    trainer->script.when_observed = engine->script.when_observed = note_peak;
    for (int64_t version = 0; version < 2; version++) {
        fixture_set_version(version);
        fixture_post(engine, receive_large);
        fixture_do(trainer, send_large);
        fixture_expect(engine, WSYNC_OK, "");
    }
    child_process *ends[] = {trainer, engine};
    for (size_t i = 0; i < 2 && !fixture.is_real; i++) {
        ck_assert_uint_gt(ends[i]->seen.observations, 0);
        ck_assert_int_lt(ends[i]->seen.used.heap_bytes, 64 << 20);
    }
    fixture_do(trainer, child_process_measure);
    ck_assert_int_lt(trainer->seen.used.resident_bytes, INT64_C(1) << 30);
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_test(fixture_case(suite, "cpu"),
                   tensors_past_two_and_four_gibibytes_pass_in_bounded_memory);
    tcase_add_loop_test(fixture_gpu_case(suite, "gpu", 1),
                        tensors_past_two_and_four_gibibytes_pass_in_bounded_memory,
                        REAL_GPU + GPU_BY_IPC, REAL_GPU + GPU_BY_SHM);
}
