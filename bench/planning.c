/* Times planning alone: Qwen3-30B-A3B, held as FSDP holds it by 1 to 1,024 producers, for one rank
 * of a tensor-parallel consumer. No tensor has memory, and nothing moves.
 *
 *     planning [MOST_PRODUCERS] */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/support/harness.h"
#include "cli/trial/model.h"
#include "common/base/clock.h"
#include "common/plan/plan.h"
#include "common/protocol/piece_codec.h"
#include "common/protocol/shard_map_codec.h"

enum {
    RUNS = 5,
    CONSUMER_RANKS = 4,
    CONSUMER_RANK = 1
};

static model engine; /* the consumer's parts, with no memory */
static want *wants;
static uint64_t *addresses;
static uint64_t wanted_bytes;

static void describe_model(void) {
    model_shape shape;
    must(model_shape_find("qwen3-30b-a3b", &shape, &failure));
    const model_storage storage = {.dtype = WSYNC_BFLOAT16,
                                   .cut = MODEL_TENSOR_PARALLEL,
                                   .part = CONSUMER_RANK,
                                   .parts = CONSUMER_RANKS};
    must(model_describe(&engine, &shape, &storage, &failure));
    wants = calloc(engine.count, sizeof *wants);
    addresses = calloc(engine.count, sizeof *addresses);
    require(wants != NULL && addresses != NULL, "out of memory");
    for (uint32_t i = 0; i < engine.count; i++) {
        const wsync_view *view = &engine.views[i];
        wants[i] = (want){i, {view->ndim, view->offset, view->shape}};
        addresses[i] = wanted_bytes;
        wanted_bytes += 2 * (uint64_t)(view->shape[0] * (view->ndim == 2 ? view->shape[1] : 1));
    }
}

/* ---- The producers' part, which is not timed ---- */

static void hold_shards(manifest *held, int64_t rank, int64_t ranks) {
    manifest_clear(held);
    for (const wsync_view *next = engine.views; next < engine.views + engine.count; next++) {
        const int64_t *whole = next->global_shape;
        int64_t rows = (whole[0] + ranks - 1) / ranks;
        int64_t offset[2] = {SMALLER(rank * rows, whole[0]), 0};
        int64_t shape[2] = {SMALLER(rows, whole[0] - offset[0]), whole[1]};
        wsync_view view = {.dtype = WSYNC_BFLOAT16,
                           .ndim = next->ndim,
                           .shape = shape,
                           .global_shape = whole,
                           .offset = offset};
        must(manifest_add_view(held, span_of_text(next->name), &view, NO_TENSOR, &failure));
    }
}

static blob encode_shard_map(int64_t ranks) {
    manifest held = {0};
    blob encoded = {0};
    blob first = {0};
    blob other = {0};
    blob regions = {0};
    shard_map_rank_info info = {"tcp://10.128.100.100:45678", UINT64_MAX, true, {0}};
    must(shard_map_encode_header((size_t)ranks, &encoded, &failure));
    for (int64_t rank = 0; rank < ranks; rank++) {
        blob *name_list = rank == 0 ? &first : &other;
        hold_shards(&held, rank, ranks);
        must(shard_map_encode_holdings(&held, name_list, &regions, &failure));
        bool is_alike = rank > 0 && span_equals(blob_span(&first), blob_span(&other));
        must(shard_map_encode_rank(&info, is_alike ? 0 : NO_RANK, blob_span(&regions), &encoded,
                                   &failure));
        require(is_alike || blob_append(&encoded, name_list->data, name_list->size),
                "out of memory");
    }
    manifest_destroy(&held);
    blob_destroy(&first);
    blob_destroy(&other);
    blob_destroy(&regions);
    return encoded;
}

/* ---- The consumer's ---- */

static void build_table(plan *copies, const piece_list *list) {
    byte_range all = {0, list->pieces.payload_bytes};
    for (uint32_t i = 0; i < list->pieces.count; i++) {
        const wsync_view *target = &engine.views[list->wants[i]];
        const int64_t strides[WSYNC_MAX_DIMS] = {target->ndim == 2 ? target->shape[1] : 1, 1};
        region part = manifest_region(&list->pieces, i);
        uint64_t address = addresses[list->wants[i]];
        for (int axis = 0; axis < part.ndim; axis++) {
            int64_t skipped = part.offset[axis] - target->offset[axis];
            address += 2 * (uint64_t)(skipped * strides[axis]);
        }
        plan_copy copy = {.tensors = &list->pieces,
                          .tensor = i,
                          .device = WSYNC_CUDA(0),
                          .source = plan_side_of_payload(&list->pieces.entries[i]),
                          .target = {address, WSYNC_BFLOAT16, strides},
                          .store = true,
                          .source_digest = i,
                          .target_digest = COPY_NO_DIGEST};
        must(plan_add(copies, &copy, all, &failure));
    }
    must(plan_cut(copies, &failure));
}

typedef enum phase {
    DECODING,
    SOURCE_CHOICE,
    ENCODING,
    TABLES,
    PHASES
} phase;

typedef struct result {
    int64_t times[PHASES];
    int64_t total;
    uint64_t pieces;
    uint64_t wants_bytes;
} result;

/* Of the processor, in the kernel too, so that other work on the machine counts for little. */
static int64_t lap(void) {
    static int64_t last;
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    int64_t elapsed = now.tv_sec * SECOND + now.tv_nsec - last;
    last += elapsed;
    return elapsed;
}

/* From nothing, as in a consumer's first update. */
static result plan_once(span encoded) {
    result run = {0};
    shard_map holders = {0};
    source_choice sources = {0};
    blob asked = {0};
    lap();
    must(shard_map_decode(&holders, encoded, &failure));
    run.times[DECODING] = lap();
    must(source_choice_build(&sources, &holders, wants, engine.count, NULL, &failure));
    run.times[SOURCE_CHOICE] = lap();
    for (size_t rank = 0; rank < sources.rank_count; rank++) {
        must(piece_list_encode(&sources.lists[rank], &asked, &failure));
    }
    run.times[ENCODING] = lap();
    plan *plans = calloc(sources.rank_count, sizeof(*plans));
    require(plans != NULL, "out of memory");
    for (size_t rank = 0; rank < sources.rank_count; rank++) {
        build_table(&plans[rank], &sources.lists[rank]);
    }
    run.times[TABLES] = lap();

    uint64_t bytes = 0;
    for (size_t rank = 0; rank < sources.rank_count; rank++) {
        run.pieces += sources.lists[rank].pieces.count;
        bytes += sources.lists[rank].pieces.bytes;
        plan_destroy(&plans[rank]);
    }
    require(bytes == wanted_bytes, "the pieces are not the wanted bytes");
    for (phase i = 0; i < PHASES; i++) {
        run.total += run.times[i];
    }
    run.wants_bytes = asked.size;
    free(plans);
    blob_destroy(&asked);
    source_choice_destroy(&sources);
    shard_map_destroy(&holders);
    return run;
}

static int compare_results(const void *left, const void *right) {
    int64_t a = ((const result *)left)->total;
    int64_t b = ((const result *)right)->total;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    const char *usage = "usage: planning [MOST_PRODUCERS], from 1 to 1024";
    require(argc <= 2, usage);
    int64_t most = argc > 1 ? read_count(argv[1], 1024, usage) : 1024;
    describe_model();
    printf("Qwen3-30B-A3B, %zu tensors; rank %d of %d wants %.1f GB. CPU time, median of %d.\n\n",
           engine.count, CONSUMER_RANK, CONSUMER_RANKS, (double)wanted_bytes / 1e9, RUNS);
    printf(
        "| Producers | Shard map, kB | Wants, kB | Pieces | Decode, ms | Source, ms | Encode, ms | "
        "Tables, ms | Total, ms |\n|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n");
    for (int64_t ranks = 1; ranks <= most; ranks *= 4) {
        blob encoded = encode_shard_map(ranks);
        result runs[RUNS];
        for (int i = 0; i < RUNS; i++) {
            runs[i] = plan_once(blob_span(&encoded));
        }
        qsort(runs, RUNS, sizeof(*runs), compare_results);
        const result *median = &runs[RUNS / 2];
        printf("| %" PRId64 " | %.0f | %.0f | %" PRIu64 " |", ranks, (double)encoded.size / 1e3,
               (double)median->wants_bytes / 1e3, median->pieces);
        for (phase i = 0; i < PHASES; i++) {
            printf(" %.1f |", 1e3 * clock_seconds(median->times[i]));
        }
        printf(" %.0f |\n", 1e3 * clock_seconds(median->total));
        (void)fflush(stdout);
        blob_destroy(&encoded);
    }
    return 0;
}
