/* Deltas: round trips, sizes, the documented format, and damage. */
#include <stdlib.h>
#include <zstd.h>

#include "tests/kernels/chunk_pair.h"
#include "tests/support/suite.h"

static wsync_error error = WSYNC_ERROR_INIT;
static delta_codec codec;

static blob encode(const chunk_pair *pair, copy_pool *pool) {
    uint64_t room = 2 * pair->size + 100;
    uint64_t size = 0;
    char *delta = malloc(room);
    assert_ok(
        delta_encode(&codec, &pair->layout, pair->expected, pool, delta, room, &size, &error));
    ck_assert_uint_gt(size, 0);
    return (blob){delta, size, room};
}

START_TEST(a_delta_decodes_to_its_changes_however_many_threads_made_it) {
    copy_pool *pool = copy_pool_create(3);
    for (uint64_t seed = 0; seed < 20; seed++) {
        uint64_t state = seed;
        /* The first has more tiles than a block holds. */
        chunk_pair pair = seed == 0 ? chunk_pair_draw(&state, 9000, 40)
                                    : chunk_pair_draw(&state, 2 * seed, 150000);
        blob alone = encode(&pair, NULL);
        blob shared = encode(&pair, pool);
        ck_assert(span_equals(blob_span(&alone), blob_span(&shared)));
        delta_changes found = chunk_pair_allocate(&pair);
        assert_ok(delta_decode(&codec, &pair.layout, blob_span(&alone), pool, found, &error));
        chunk_pair_expect(&pair, found);
        chunk_pair_free(found);
        blob_destroy(&alone);
        blob_destroy(&shared);
        chunk_pair_destroy(&pair);
    }
    copy_pool_destroy(pool);
}
END_TEST

START_TEST(a_delta_that_does_not_fit_is_not_written) {
    chunk_pair pair = chunk_pair_drift(&(uint64_t){1}, 2, 100000, 20);
    blob delta = encode(&pair, NULL);
    uint64_t size = 1;
    assert_ok(delta_encode(&codec, &pair.layout, pair.expected, NULL, NULL, delta.size - 1, &size,
                           &error));
    ck_assert_uint_eq(size, 0);
    blob_destroy(&delta);
    chunk_pair_destroy(&pair);
}
END_TEST

START_TEST(two_percent_of_small_steps_take_under_one_and_a_half_percent) {
    chunk_pair pair = chunk_pair_drift(&(uint64_t){1}, 2, 2 << 20, 20);
    blob delta = encode(&pair, NULL);
    ck_assert_uint_le(delta.size, pair.size * 15 / 1000);
    blob_destroy(&delta);
    chunk_pair_destroy(&pair);
}
END_TEST

/* For 300 words of two bytes, and then three of one. */
typedef struct handmade {
    uint32_t tiles;
    uint32_t dense_bytes;
    size_t plain_size;
    uint8_t plain[16];
    int extra; /* bytes more or fewer at the end */
    const char *problem;
} handmade;

#define EXAMPLE                                                                                    \
    { 2, 0, 0xff, 0xff, 5, 37, 0, 1, 2, 3, 0, 0 }
static const handmade handmade_deltas[] = {
    {2, 3, 12, EXAMPLE, 0, NULL},
    {2, 3, 12, EXAMPLE, -1, "ends early"},
    {2, 3, 12, EXAMPLE, 1, "after its last block"},
    {0, 3, 12, EXAMPLE, 0, "do not fit the chunk's tiles"},
    {3, 3, 12, EXAMPLE, 0, "do not fit the chunk's tiles"},
    {1, 3, 12, EXAMPLE, 0, "ends early"},
    {2, 2, 12, EXAMPLE, -1, "dense tiles do not fit"},
    {2, UINT32_MAX, 12, EXAMPLE, 0, "ends early"},
    {2, 3, 11, EXAMPLE, 0, "do not fit its counts"},
    {2, 3, 13, EXAMPLE, 0, "do not fit its counts"},
    {2, 3, 3, EXAMPLE, 0, "lacks its counts"},
    {2, 3, 12, {150, 0, 0xff, 0xff}, 0, "too many changes"},
    {2, 3, 12, {2, 0, 0xff, 0xff, 5, 38, 0, 1, 2, 3, 0, 0}, 0, "outside its tile"},
    {2, 3, 12, {2, 0, 0xff, 0xff, 5, 0xff, 0, 0xff, 2, 3, 0, 0}, 0, "outside its tile"},
};

START_TEST(the_documented_example_decodes_and_each_misfit_is_named) {
    const handmade *row = &handmade_deltas[_i];
    char delta[128] = "";
    size_t packed = ZSTD_compress(delta + 12, 100, row->plain, row->plain_size, 1);
    memcpy(delta, (uint32_t[]){row->tiles, (uint32_t)packed, row->dense_bytes}, 12);
    memcpy(delta + 12 + packed, "abc", 4);
    delta_layout layout = {
        .runs = (delta_run[]){{0, 600, 0, 2}, {608, 3, 1, 1}}, .count = 2, .tiles = 2};
    uint16_t counts[2];
    uint16_t words[312];
    wsync_status status =
        delta_decode(&codec, &layout, (span){delta, 15 + packed + (size_t)row->extra}, NULL,
                     (delta_changes){counts, (char *)words}, &error);
    if (row->problem != NULL) {
        assert_fails(status, WSYNC_ERR_CORRUPT, row->problem);
        return;
    }
    assert_ok(status);
    ck_assert(counts[0] == 2 && counts[1] == DELTA_DENSE);
    ck_assert(words[0] == 1 && words[1] == 0xfffe && words[2] == 5 && words[3] == 299);
    ck_assert_mem_eq(words + 304, "abc", 3);
}
END_TEST

static size_t mutate(char *bytes, size_t size, uint64_t *state) {
    for (uint64_t turns = 1 + chunk_pair_random(state) % 3; turns > 0; turns--) {
        uint64_t chance = chunk_pair_random(state);
        size_t at = (chance >> 16) % (chance % 2 ? size : SMALLER(size, 24));
        bytes[at] = (char)(chance & 2 ? chance >> 8 : bytes[at] ^ 1U << (chance >> 8) % 8);
    }
    return chunk_pair_random(state) % 8 == 0 ? 1 + chunk_pair_random(state) % size : size;
}

/* The frame's checksum would stop nearly all other damage before the planes are read. */
static size_t mutate_within_frame(char *delta, uint64_t *state) {
    static char plain[1 << 20];
    static char dense[1 << 20];
    uint32_t header[3];
    memcpy(header, delta, sizeof(header));
    size_t size = ZSTD_decompress(plain, sizeof(plain), delta + 12, header[1]);
    memcpy(dense, delta + 12 + header[1], header[2]);
    size = mutate(plain, size, state);
    header[1] = (uint32_t)ZSTD_compress(delta + 12, ZSTD_compressBound(size), plain, size, -5);
    memcpy(delta, header, sizeof(header));
    memcpy(delta + 12 + header[1], dense, header[2]);
    return 12 + (size_t)header[1] + header[2];
}

static bool stays_within_runs(const chunk_pair *pair, delta_changes found) {
    bool is_within = true;
    for (const delta_run *run = pair->layout.runs; run < pair->layout.runs + pair->layout.count;
         run++) {
        for (uint64_t tile = 0; tile < delta_run_tiles(run); tile++) {
            uint32_t count = found.counts[run->first_tile + tile];
            const char *list = found.bytes + run->offset + tile * DELTA_TILE_BYTES;
            const uint16_t *positions =
                (const uint16_t *)(list + delta_positions_at(count % DELTA_DENSE, run->width));
            for (uint32_t i = 0; count != DELTA_DENSE && i < count; i++) {
                is_within &= positions[i] * run->width < delta_tile_bytes(run, tile) &&
                             (i == 0 || positions[i] > positions[i - 1]);
            }
        }
    }
    return is_within;
}

START_TEST(a_damaged_delta_is_refused_or_stays_within_its_tiles) {
    size_t outcomes[2] = {0};
    bool is_safe = true;
    for (uint64_t seed = 0; seed < 40; seed++) {
        uint64_t state = seed;
        chunk_pair pair = chunk_pair_draw(&state, 1 + seed % 6, 9000);
        blob sound = encode(&pair, NULL);
        delta_changes found = chunk_pair_allocate(&pair);
        char *draft = malloc(2 * sound.capacity + 1024);
        for (int turn = 0; turn < 400; turn++) {
            memcpy(draft, sound.data, sound.size);
            size_t size =
                turn % 2 ? mutate(draft, sound.size, &state) : mutate_within_frame(draft, &state);
            char *exact = memcpy(malloc(size), draft, size);
            wsync_status status =
                delta_decode(&codec, &pair.layout, (span){exact, size}, NULL, found, &error);
            outcomes[status == WSYNC_OK]++;
            is_safe &=
                status == WSYNC_OK ? stays_within_runs(&pair, found) : status == WSYNC_ERR_CORRUPT;
            free(exact);
        }
        ck_assert_msg(is_safe, "seed %d", (int)seed);
        free(draft);
        chunk_pair_free(found);
        blob_destroy(&sound);
        chunk_pair_destroy(&pair);
    }
    ck_assert(outcomes[0] > 1000 && outcomes[1] > 1000);
}
END_TEST

static void destroy_codec(void) {
    delta_codec_destroy(&codec);
}

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "delta");
    tcase_add_checked_fixture(tests, NULL, destroy_codec);
    tcase_add_test(tests, a_delta_decodes_to_its_changes_however_many_threads_made_it);
    tcase_add_test(tests, a_delta_that_does_not_fit_is_not_written);
    tcase_add_test(tests, two_percent_of_small_steps_take_under_one_and_a_half_percent);
    tcase_add_loop_test(tests, the_documented_example_decodes_and_each_misfit_is_named, 0,
                        COUNT_OF(handmade_deltas));
    tcase_add_test(tests, a_damaged_delta_is_refused_or_stays_within_its_tiles);
}
