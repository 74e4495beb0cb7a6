/* Messages and mappings do not grow with the number of tensors. The linker sends the library's
 * calls of message_encode through the counter here. */
#include <sys/mman.h>

#include "common/protocol/message.h"
#include "tests/end_to_end/harness/fixture.h"

enum {
    FEW = 10000,
    MANY = 10 * FEW
};

/* Of both ends together. */
typedef struct cost {
    int64_t messages;
    int64_t mappings;
} cost;

static _Atomic int64_t *messages;

wsync_status real_encode(const message *self, blob *out,
                         wsync_error *error) __asm__("__real_message_encode");
wsync_status count_and_encode(const message *self, blob *out,
                              wsync_error *error) __asm__("__wrap_message_encode");

/* Leaves out those that time brings. */
wsync_status count_and_encode(const message *self, blob *out, wsync_error *error) {
    *messages += self->type != MESSAGE_PING && self->type != MESSAGE_KEEP_AWAKE &&
                 self->type != MESSAGE_HELLO && self->type != MESSAGE_WELCOME;
    return real_encode(self, out, error);
}

static int64_t mappings_of(child_process *end) {
    fixture_do(end, child_process_measure);
    return end->seen.used.host_segments + end->seen.used.gpu_mappings;
}

/* Of three updates that fit one chunk. */
static cost cost_of(size_t count) {
    while (fixture.items->count < count) {
        catalog_add_vector(fixture.items, WSYNC_BFLOAT16, 8);
    }
    fixture_remake();
    *messages = 0;
    fixture_sync_thrice();
    return (cost){*messages, mappings_of(fixture.trainer) + mappings_of(fixture.engines[0])};
}

START_TEST(ten_times_the_tensors_take_no_more_messages_or_mappings) {
    messages =
        mmap(NULL, sizeof *messages, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(messages, MAP_FAILED);
    fixture_open(_i / 2);
    fixture_trainer("chunk_size=8MiB")->script.in = _i % 2 ? IN_ADD : IN_REGISTER;
    fixture_engine("")->script.out = _i % 2 ? OUT_LOAD_OWNED : OUT_APPLY;
    cost few = cost_of(FEW);
    cost many = cost_of(MANY);
    ck_assert_int_gt(few.messages, 0);
    /* Timing adds one or two, and tcp cuts a chunk into parts by its bytes. */
    ck_assert_int_lt(many.messages, 2 * few.messages + (fixture_is_by_tcp() ? 30 : 0));
    ck_assert_int_le(many.mappings, few.mappings);
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_loop_test(fixture_case(suite, "cpu"),
                        ten_times_the_tensors_take_no_more_messages_or_mappings, 0, 2 * GPU_BY_SHM);
}
