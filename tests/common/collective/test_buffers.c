/* A group's shared buffers, on the host, a fake GPU and a real one. */
#include "tests/common/collective/exercise.h"
#include "tests/support/fake_gpu.h"

#define GPU WSYNC_CUDA(0)
#define MEBIBYTE (1 << 20)

enum {
    SLICE_BYTES = 1001
};

static char mark_of(int owner, int writer) {
    return (char)(1 + owner * 16 + writer);
}

static void write_and_verify_all(member *self, const wsync_shared_buffer *buffer) {
    for (int owner = 0; owner < self->ranks; owner++) {
        memset(self->staging, mark_of(owner, self->rank), SLICE_BYTES);
        member_write(self, (char *)buffer->pointers[owner] + self->rank * SLICE_BYTES,
                     self->staging, SLICE_BYTES);
    }
    expect_ok(wsync_group_barrier(self->group, &self->error));
    for (int owner = 0; owner < self->ranks; owner++) {
        member_read(self, self->staging, buffer->pointers[owner], buffer->size);
        for (int i = 0; i < self->ranks * SLICE_BYTES; i++) {
            expect(self->staging[i] == mark_of(owner, i / SLICE_BYTES),
                   "byte %d of rank %d's buffer is wrong", i, owner);
        }
    }
}

static void share_slices(member *self) {
    uint64_t size = (uint64_t)self->ranks * SLICE_BYTES;
    for (int round = 0; round < 3; round++) {
        const wsync_shared_buffer *buffer = NULL;
        expect_ok(
            wsync_group_shared_buffer(self->group, self->device, size, &buffer, &self->error));
        expect(buffer->size == size && buffer->device == self->device, "it is described wrongly");
        member_read(self, self->staging, buffer->pointers[(self->rank + 1) % self->ranks], size);
        for (uint64_t i = 0; i < size; i++) {
            expect(self->staging[i] == 0, "it does not start zeroed");
        }
        expect_ok(wsync_group_barrier(self->group, &self->error));
        write_and_verify_all(self, buffer);
        if (round > 0) { /* the first is left for the close */
            expect_ok(wsync_group_free(self->group, buffer, &self->error));
        }
    }
}

START_TEST(each_rank_writes_its_slice_of_every_buffer) {
    wsync_device device = testbed_device(_i);
    team_run((team){share_slices, 2, .device = device});
    team_run((team){share_slices, 4, .device = device});
    team_run((team){share_slices, 5, .device = device, .per_process = 2});
    team_run((team){share_slices, 4, .device = device, .threads = true});
    team_run((team){share_slices, 1, .device = device, .threads = true});
}
END_TEST

static void register_a_part(member *self) {
    const wsync_shared_buffer *buffer = NULL;
    char *part = self->arena + 4096 * self->rank + 3;
    uint64_t size = (uint64_t)self->ranks * SLICE_BYTES;
    if (self->device == WSYNC_CPU) {
        expect_failure(
            wsync_group_register(self->group, self->device, part, size, &buffer, &self->error),
            WSYNC_ERR_UNSUPPORTED, "only GPU memory");
        return;
    }
    expect_failure(wsync_group_register(self->group, self->device, self->arena + 64 * self->rank,
                                        self->team->arena_size, &buffer, &self->error),
                   WSYNC_ERR_INVALID, "past the end");
    expect_ok(wsync_group_register(self->group, self->device, part, size, &buffer, &self->error));
    expect(buffer->pointers[self->rank] == part, "the rank's own pointer has moved");
    write_and_verify_all(self, buffer);
    expect_ok(wsync_group_free(self->group, buffer, &self->error));
    member_write(self, part, self->staging, size); /* still the caller's */
}

START_TEST(a_part_of_the_callers_gpu_memory_can_be_registered) {
    team_run((team){register_a_part, 3, .device = testbed_device(_i)});
}
END_TEST

/* The group makes no collective call on the GPU, and so is never prepared for it. */
static void write_late_to_a_peer(member *self) {
    const wsync_shared_buffer *buffer = NULL;
    expect_ok(wsync_group_shared_buffer(self->group, self->device, 1, &buffer, &self->error));
    int peer = 1 - self->rank;
    char mark = mark_of(peer, self->rank);
    member_write(self, self->arena, &mark, 1);
    testbed_queue_delay(self->device, self->stream, 200 * MILLISECOND);
    testbed_queue_copy(self->device, self->stream, buffer->pointers[peer], self->arena, 1);
    expect_ok(wsync_group_synchronize(self->group, self->stream, &self->error));
    expect_ok(wsync_group_barrier(self->group, &self->error));
    testbed_read(self->device, &mark, buffer->pointers[self->rank], 1);
    expect(mark == mark_of(self->rank, peer), "the peer's write had not finished");
    expect_ok(wsync_group_free(self->group, buffer, &self->error));
}

START_TEST(synchronize_waits_for_writes_to_a_shared_buffer) {
    team_run((team){write_late_to_a_peer, 2, .device = testbed_device(_i)});
}
END_TEST

static void fail_on_one_rank(member *self) {
    const wsync_shared_buffer *buffer = NULL;
    fake_gpu_counts before = fake_gpu_count();
    fake_gpu_set_faults((fake_gpu_faults){.out_of_memory = self->rank == 1});
    expect_failure(wsync_group_shared_buffer(self->group, GPU, 4096, &buffer, &self->error),
                   WSYNC_ERR_OUT_OF_MEMORY, "rank 1: ");
    fake_gpu_set_faults((fake_gpu_faults){.refuse_imports = self->rank == 2});
    expect_failure(wsync_group_shared_buffer(self->group, GPU, 4096, &buffer, &self->error),
                   WSYNC_ERR_DEVICE, "rank 2: cannot map the buffer of rank 0");
    fake_gpu_set_faults((fake_gpu_faults){0});
    expect(buffer == NULL, "a failure gave a buffer");
    expect_ok(wsync_group_shared_buffer(self->group, GPU, 4096, &buffer, &self->error));
    expect_failure(wsync_group_shared_buffer(self->group, GPU + 1, 4096,
                                             &(const wsync_shared_buffer *){0}, &self->error),
                   WSYNC_ERR_INVALID, "works with cuda:0");
    expect_ok(wsync_group_free(self->group, buffer, &self->error));
    expect_failure(wsync_group_free(self->group, buffer, &self->error), WSYNC_ERR_INVALID, "freed");
    fake_gpu_counts after = fake_gpu_count();
    expect(after.live_allocations == before.live_allocations && after.live_imports == 0 &&
               after.live_streams == before.live_streams && after.live_fences == 0,
           "something was not released");
}

START_TEST(one_ranks_failure_fails_the_call_on_all_and_the_group_goes_on) {
    fake_gpu_install("01");
    team_run((team){fail_on_one_rank, 3, .device = GPU});
}
END_TEST

static void ask_for_different_sizes(member *self) {
    const wsync_shared_buffer *buffer = NULL;
    expect_failure(
        wsync_group_shared_buffer(self->group, WSYNC_CPU, UINT64_C(1) << 63, &buffer, &self->error),
        WSYNC_ERR_OUT_OF_MEMORY, "cannot allocate");
    expect_failure(
        wsync_group_shared_buffer(self->group, WSYNC_CPU, 100 + self->rank, &buffer, &self->error),
        WSYNC_ERR_MISMATCH, "allocate of 101 bytes");
}

START_TEST(impossible_and_unequal_sizes_are_errors) {
    team_run((team){ask_for_different_sizes, .ranks = 2});
}
END_TEST

static void reduce_in_shared_buffers(member *self) {
    static const int64_t counts[] = {512, 40000, 262144, 262147, 2097152};
    const wsync_shared_buffer *made = NULL;
    const wsync_shared_buffer *registered = NULL;
    char *own = self->arena + 512 * (self->rank + 1);
    expect_ok(wsync_group_shared_buffer(self->group, GPU, 9 * MEBIBYTE, &made, &self->error));
    expect_ok(wsync_group_register(self->group, GPU, own, 9 * MEBIBYTE, &registered, &self->error));
    char *const places[] = {own + 256, (char *)made->pointers[self->rank] + 256, NULL};
    for (uint64_t seed = 0; seed < COUNT_OF(counts) * 6; seed++) {
        uint64_t way = seed / COUNT_OF(counts);
        exercise_reduce(self,
                        (reduce_case){seed % 2 ? WSYNC_FLOAT32 : WSYNC_BFLOAT16, WSYNC_SUM,
                                      counts[seed % COUNT_OF(counts)], seed,
                                      .in_place = way / 3 == way % 3, .skew = way == 5 ? 4 : 0,
                                      .input = places[way / 3], .output = places[way % 3]});
    }
    team_barrier(self);
    reduce_case shifted = {WSYNC_FLOAT32, WSYNC_SUM, MEBIBYTE, .in_place = true,
                           .input = own + 256 * self->rank};
    wsync_status status = exercise_call(self, &shifted);
    expect_failure(status ? status
                          : wsync_group_synchronize(self->group, self->stream, &self->error),
                   WSYNC_ERR_MISMATCH, "place in a shared buffer");
}

START_TEST(allreduce_reads_and_writes_shared_buffers_where_they_are) {
    static const int ranks[] = {2, 3, 8, 2};
    team_run((team){reduce_in_shared_buffers, ranks[_i], _i < 3, GPU, .arena_size = 20 * MEBIBYTE});
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "buffers");
    TCase *gpu_tests = suite_gpu_case(suite, "gpu", 1);
    testbed_add_test(tests, gpu_tests, each_rank_writes_its_slice_of_every_buffer);
    testbed_add_test(tests, gpu_tests, a_part_of_the_callers_gpu_memory_can_be_registered);
    testbed_add_test(tests, gpu_tests, synchronize_waits_for_writes_to_a_shared_buffer);
    tcase_add_test(tests, one_ranks_failure_fails_the_call_on_all_and_the_group_goes_on);
    tcase_add_test(tests, impossible_and_unequal_sizes_are_errors);
    tcase_add_loop_test(gpu_tests, allreduce_reads_and_writes_shared_buffers_where_they_are, 0, 4);
}
