/* The input is a count of runs, two bytes for each, and a delta of that chunk; or, if the count's
 * top bit is set, the planes of one block, which are packed here, since few changes to a frame get
 * past zstd. Whatever is accepted must apply within its runs, and survive being encoded again. */
#include <zstd.h>

#include "common/delta/delta.h"
#include "tests/fuzz/target.h"

enum {
    MOST_RUNS = 4,
    HEADER_BYTES = 12
};

static delta_codec codec;

/* Two bits of width, and then either few words or about a multiple of 1,024. */
static uint64_t lay_out(delta_layout *layout, const uint8_t *data) {
    uint64_t size = 0;
    for (size_t i = 0; i < layout->count; i++, data += 2) {
        uint32_t width = 1U << (data[0] & 3);
        uint64_t words = 1 + data[1] + (data[0] >> 2) * UINT64_C(1024);
        layout->runs[i] = (delta_run){size, words * width, layout->tiles, width};
        layout->tiles += delta_run_tiles(&layout->runs[i]);
        size += round_up(words * width, 16);
    }
    return size;
}

static size_t pack(char *delta, size_t room, const delta_layout *layout, span planes) {
    size_t packed =
        ZSTD_compress(delta + HEADER_BYTES, room - HEADER_BYTES, planes.data, planes.size, -5);
    REQUIRE(!ZSTD_isError(packed));
    memcpy(delta, (uint32_t[]){(uint32_t)layout->tiles, (uint32_t)packed, 0}, HEADER_BYTES);
    return HEADER_BYTES + packed;
}

/* Gives a hash of what zeros become. Each run has an allocation of its own, of just its size. */
static uint64_t apply(const delta_layout *layout, delta_changes changes) {
    uint64_t hash = 0;
    for (const delta_run *run = layout->runs; run < layout->runs + layout->count; run++) {
        char *words = calloc(run->bytes, 1);
        delta_target target = {.run = *run, .address = (uintptr_t)words};
        delta_apply_on_cpu(&(delta_application){&target, 1, changes}, NULL);
        hash = 3 * hash + span_hash((span){words, SMALLER(run->bytes, 4096)});
        free(words);
    }
    return hash;
}

static void check(const delta_layout *layout, delta_changes changes, uint64_t size) {
    uint64_t hash = apply(layout, changes);
    uint64_t room = 2 * size + 1024;
    char *delta = malloc(room);
    REQUIRE(delta_encode(&codec, layout, changes, NULL, delta, room, &size, NULL) == WSYNC_OK);
    REQUIRE(delta_decode(&codec, layout, (span){delta, size}, NULL, changes, NULL) == WSYNC_OK);
    REQUIRE(apply(layout, changes) == hash);
    free(delta);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    delta_layout layout = {.runs = (delta_run[MOST_RUNS]){{0}},
                           .count = size > 0 ? 1 + data[0] % MOST_RUNS : 1};
    size_t start = 1 + 2 * layout.count;
    if (size < start) {
        return 0;
    }
    uint64_t chunk_bytes = lay_out(&layout, data + 1);
    span delta = {(const char *)data + start, size - start};
    size_t room = HEADER_BYTES + ZSTD_compressBound(delta.size);
    char *packed = malloc(room);
    if (data[0] >> 7) {
        delta = (span){packed, pack(packed, room, &layout, delta)};
    }
    delta_changes changes = {malloc(layout.tiles * sizeof(uint16_t)), malloc(chunk_bytes)};
    wsync_status status = delta_decode(&codec, &layout, delta, NULL, changes, NULL);
    REQUIRE(status == WSYNC_OK || status == WSYNC_ERR_CORRUPT);
    if (status == WSYNC_OK) {
        check(&layout, changes, chunk_bytes);
    }
    free(changes.counts);
    free(changes.bytes);
    free(packed);
    return 0;
}
