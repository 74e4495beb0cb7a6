/* Shards into a file by `weightsync consume`, and out of it by `weightsync produce`. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/end_to_end/shards/halt.h"

static pid_t start_program(const char *verb, const char *flag, const char *file, const char *option,
                           const char *value) {
    pid_t process = fork();
    if (process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (freopen("/dev/null", "w", stdout)) {
            execl(PROGRAM_PATH, "weightsync", verb, flag, file, option, value, "--endpoint",
                  fixture.endpoint, "--device", "cpu", (char *)NULL);
        }
        _exit(EXIT_FAILURE);
    }
    ck_assert_int_gt(process, 0);
    return process;
}

static void expect_success(pid_t process) {
    int status = 0;
    ck_assert_int_eq(waitpid(process, &status, 0), process);
    ck_assert_int_eq(status, 0);
}

/* The tensors' bytes are the end of the file, in order and with no gaps. */
static void expect_file_to_hold(const char *file, int64_t version) {
    FILE *opened = fopen(file, "rb");
    uint64_t header_size = 0;
    ck_assert(opened && fread(&header_size, sizeof header_size, 1, opened) == 1);
    ck_assert_int_eq(fseek(opened, (long)header_size, SEEK_CUR), 0);
    static char found[1 << 16];
    static char expected[sizeof found];
    for (const item *next = fixture.items->items;
         next < fixture.items->items + fixture.items->count; next++) {
        wsync_view view = {.dtype = next->dtype, .ndim = next->ndim, .shape = next->shape};
        size_t size = shard_bytes(next, next->dtype);
        oracle_draw(next, version, &view, expected);
        ck_assert_uint_eq(fread(found, 1, size, opened), size);
        ck_assert_msg(memcmp(found, expected, size) == 0, "the file's %s differs", next->name);
    }
    ck_assert_int_eq(fgetc(opened), EOF);
    fclose(opened);
}

static wsync_status engine_receive_any_version(child_process *self, wsync_error *error) {
    TRY(wsync_consumer_poll(self->own.consumer, WSYNC_ACCEPT_TIMEOUT, &self->own.update, error));
    return engine_read(self, error);
}

START_TEST(shards_become_a_file_and_the_file_becomes_other_shards) {
    char folder[] = "/tmp/weightsync-shards-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    char file[64];
    snprintf(file, sizeof file, "%s/model.safetensors", folder);
    fixture_open(_i);
    catalog_add_model(fixture.items);
    catalog_find(fixture.items, "head")->tied_to = fixture.items->items;
    sharded_job_cast_ranks(3, "");
    for (size_t rank = 0; rank < trainers.count; rank++) {
        catalog *held = trainers.ranks[rank]->script.items;
        shard_add_parts(held, 1, rank, trainers.count);
        catalog_find(held, "head")->tied_to = held->items;
    }
    sharded_job_do(trainer_open);
    pid_t consumer = start_program("consume", "--output", file, "--updates", "1");
    sharded_job_set_version(7);
    sharded_job_do(trainer_publish);
    expect_success(consumer);
    ck_assert_uint_eq(fixture.trainer->seen.entries[0].bytes, catalog_bytes(fixture.items));
    expect_file_to_hold(file, 7);
    sharded_job_do(child_process_close);

    child_process *engines[] = {
        sharded_job_engine(0, 2, "verify=true replica=a rank=0 world_size=2"),
        sharded_job_engine(1, 2, "replica=a rank=1 world_size=2")};
    pid_t producer = start_program("produce", "--model", file, "--chunk-size", "1000");
    sharded_job_set_version(7);
    fixture_post(engines[0], engine_receive_any_version);
    fixture_do(engines[1], engine_receive_any_version);
    fixture_expect(engines[0], WSYNC_OK, "");
    expect_success(producer);
    ck_assert(unlink(file) == 0 && rmdir(folder) == 0);
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_loop_test(sharded_job_case(suite, "cpu"),
                        shards_become_a_file_and_the_file_becomes_other_shards, HOST_TO_HOST,
                        GPU_BY_TCP);
}
