/* The kernels that find and apply changes, against plain loops. */
#include <stdlib.h>

#include "kernels/cpu/delta_loops.h"
#include "tests/kernels/chunk_pair.h"
#include "tests/support/testbed.h"

enum {
    CASES = 25,
    GUARD = 0x5a
};

static wsync_error error = WSYNC_ERROR_INIT;

static char *upload(wsync_device device, const void *bytes, uint64_t size) {
    char *memory = testbed_allocate(device, size);
    testbed_write(device, memory, bytes, size);
    return memory;
}

static void download(wsync_device device, void *bytes, void *memory, uint64_t size) {
    testbed_read(device, bytes, memory, size);
    testbed_release(device, memory);
}

static delta_changes upload_changes(wsync_device device, const chunk_pair *pair,
                                    delta_changes from) {
    return (delta_changes){(uint16_t *)upload(device, from.counts, pair->layout.tiles * 2),
                           upload(device, from.bytes, pair->size)};
}

static void expect_fresh(const chunk_pair *pair, const char *base) {
    bool same = true;
    for (size_t i = 0; i < pair->layout.count; i++) {
        const delta_run *run = &pair->layout.runs[i];
        same &= memcmp(base + run->offset, pair->fresh + run->offset, run->bytes) == 0;
    }
    ck_assert_msg(same, "the base is not the new version");
}

START_TEST(a_search_lists_the_changes_and_brings_the_base_up_to_date) {
    wsync_device device = testbed_device(_i);
    wsync_stream stream = testbed_stream_create(device);
    copy_pool *pool = copy_pool_create(3);
    for (uint64_t seed = 0; seed < CASES; seed++) {
        uint64_t state = seed;
        chunk_pair pair = chunk_pair_draw(&state, 1 + seed * 3, 70000);
        delta_changes found = chunk_pair_allocate(&pair);
        char *fresh = upload(device, pair.fresh, pair.size);
        delta_search search = {pair.layout.runs, pair.layout.count, fresh,
                               upload(device, pair.old, pair.size),
                               upload_changes(device, &pair, found)};
        if (device == WSYNC_CPU) {
            delta_find_on_cpu(&search, pool);
        } else {
            assert_ok(device_gpus()->find_changes(device, &search, stream, &error));
            testbed_synchronize(device, stream);
        }
        download(device, found.counts, search.found.counts, pair.layout.tiles * 2);
        download(device, found.bytes, search.found.bytes, pair.size);
        download(device, pair.old, search.base, pair.size);
        chunk_pair_expect(&pair, found);
        expect_fresh(&pair, pair.old);
        testbed_release(device, fresh);
        chunk_pair_free(found);
        chunk_pair_destroy(&pair);
    }
    copy_pool_destroy(pool);
    testbed_stream_destroy(device, stream);
}
END_TEST

START_TEST(the_portable_loop_finds_the_same) {
    for (uint64_t seed = 0; seed < CASES; seed++) {
        uint64_t state = seed;
        chunk_pair pair = chunk_pair_draw(&state, 20, 70000);
        delta_search search = {pair.layout.runs, pair.layout.count, pair.fresh, pair.old,
                               chunk_pair_allocate(&pair)};
        delta_find_tiles(&search, delta_portable_list, 0, pair.layout.tiles);
        chunk_pair_expect(&pair, search.found);
        expect_fresh(&pair, pair.old);
        chunk_pair_free(search.found);
        chunk_pair_destroy(&pair);
    }
}
END_TEST

/* Puts the run somewhere in a block of its own, from *end on: dense, or a [*, 3, 7] one whose axes
 * are spread, permuted and reversed. */
static delta_target draw_target(const delta_run *run, uint64_t *state, uint64_t *end) {
    delta_target target = {.run = *run, .address = *end, .first = chunk_pair_random(state) % 50};
    int64_t planes = (int64_t)(target.first + run->bytes / run->width) / 21 + 1;
    if (chunk_pair_random(state) % 2 == 0) {
        target.ndim = 3;
        memcpy(target.shape, (int64_t[]){planes, 3, 7}, 3 * sizeof(int64_t));
        memcpy(target.strides, (int64_t[]){2, -2 * planes, 6 * planes}, 3 * sizeof(int64_t));
        target.address += (uint64_t)(4 * planes) * run->width;
    }
    *end += round_up((uint64_t)planes * 42 * run->width, 8);
    return target;
}

static char *draw_image(const delta_target *targets, size_t count, const char *version,
                        uint64_t size) {
    char *image = memset(malloc(size), GUARD, size);
    for (const delta_target *next = targets; next < targets + count; next++) {
        int64_t width = next->run.width;
        for (int64_t word = 0; word < (int64_t)next->run.bytes / width; word++) {
            int64_t i = (int64_t)next->first + word;
            int64_t at = next->ndim == 0
                             ? i
                             : i / 21 * next->strides[0] + i / 7 % 3 * next->strides[1] +
                                   i % 7 * next->strides[2];
            memcpy(image + next->address + at * width, version + next->run.offset + word * width,
                   (size_t)width);
        }
    }
    return image;
}

START_TEST(applying_changes_gives_the_new_version_and_touches_nothing_else) {
    wsync_device device = testbed_device(_i);
    wsync_stream stream = testbed_stream_create(device);
    copy_pool *pool = copy_pool_create(3);
    for (uint64_t seed = 0; seed < CASES; seed++) {
        uint64_t state = seed;
        chunk_pair pair = chunk_pair_draw(&state, 1 + seed, 70000);
        delta_target targets[2 * CASES];
        size_t count = 0;
        uint64_t size = 8;
        for (size_t i = 0; i < pair.layout.count; i++) {
            for (uint64_t takers = chunk_pair_random(&state) % 3; takers > 0; takers--) {
                targets[count++] = draw_target(&pair.layout.runs[i], &state, &size);
            }
        }
        char *image = draw_image(targets, count, pair.old, size);
        char *expected = draw_image(targets, count, pair.fresh, size);
        char *memory = upload(device, image, size);
        for (size_t i = 0; i < count; i++) {
            targets[i].address += (uintptr_t)memory;
        }
        delta_application delta = {targets, count, upload_changes(device, &pair, pair.expected)};
        if (device == WSYNC_CPU) {
            delta_apply_on_cpu(&delta, pool);
        } else {
            assert_ok(device_gpus()->apply_changes(device, &delta, stream, &error));
            testbed_synchronize(device, stream);
        }
        download(device, image, memory, size);
        ck_assert_msg(memcmp(image, expected, size) == 0, "seed %d differs", (int)seed);
        testbed_release(device, delta.changes.counts);
        testbed_release(device, delta.changes.bytes);
        free(image);
        free(expected);
        chunk_pair_destroy(&pair);
    }
    copy_pool_destroy(pool);
    testbed_stream_destroy(device, stream);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "cpu");
    TCase *gpu_tests = suite_gpu_case(suite, "gpu", 1);
    testbed_add_test(tests, gpu_tests, a_search_lists_the_changes_and_brings_the_base_up_to_date);
    testbed_add_test(tests, gpu_tests,
                     applying_changes_gives_the_new_version_and_touches_nothing_else);
    tcase_add_test(tests, the_portable_loop_finds_the_same);
}
