/* Times planning alone: Qwen3-30B-A3B, held as FSDP holds it by 1 to 1,024 producers, for one rank
 * of a tensor-parallel consumer. It makes the calls that a consumer and a producer make. No tensor
 * has memory, and nothing moves.
 *
 *     planning [MOST_PRODUCERS] */
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/support/harness.h"
#include "cli/trial/model.h"
#include "common/base/clock.h"
#include "common/protocol/shard_map_codec.h"
#include "consumer/input/piece_request.h"
#include "consumer/output/destinations.h"
#include "consumer/transfer/source_plans.h"
#include "producer/send/duplicates.h"
#include "producer/send/packer.h"

enum {
    RUNS = 5,
    CONSUMER_RANKS = 4,
    CONSUMER_RANK = 1
};

static resources own = {.gpu = WSYNC_CPU};
static chunk_ring ring = {.device = WSYNC_CPU, .chunk_bytes = UINT64_C(1) << 40}; /* one chunk */
static model engine;
static target bound = {.resources = &own};

/* Gives the views addresses one after another, with no memory behind them. */
static void place_views(wsync_view *views, size_t count) {
    uintptr_t address = 4096;
    for (wsync_view *view = views; view < views + count; view++) {
        view->data = (void *)address; // NOLINT(performance-no-int-to-ptr)
        address += 2 * (uintptr_t)(view->shape[0] * (view->ndim == 2 ? view->shape[1] : 1));
    }
}

static void bind_engine(void) {
    model_shape shape;
    must(model_shape_find("qwen3-30b-a3b", &shape, &failure));
    const model_storage storage = {.device = WSYNC_CPU,
                                   .dtype = WSYNC_BFLOAT16,
                                   .cut = MODEL_TENSOR_PARALLEL,
                                   .part = CONSUMER_RANK,
                                   .parts = CONSUMER_RANKS};
    must(model_describe(&engine, &shape, &storage, &failure));
    place_views(engine.views, engine.count);
    must(target_bind(&bound, engine.views, engine.count, 0, &failure));
}

/* ---- What the producers hold, which is not timed ---- */

typedef struct shard {
    int64_t offset[2];
    int64_t shape[2];
} shard;

static wsync_view shard_of(size_t tensor, int64_t rank, int64_t ranks, shard *part) {
    wsync_view view = engine.views[tensor];
    const int64_t *whole = view.global_shape;
    int64_t rows = (whole[0] + ranks - 1) / ranks;
    int64_t first = SMALLER(rank * rows, whole[0]);
    *part = (shard){{first, 0}, {SMALLER(rows, whole[0] - first), whole[1]}};
    view.offset = part->offset;
    view.shape = part->shape;
    return view;
}

static void hold_shards(manifest *held, int64_t rank, int64_t ranks) {
    manifest_clear(held);
    for (size_t i = 0; i < engine.count; i++) {
        shard part;
        wsync_view view = shard_of(i, rank, ranks, &part);
        must(manifest_add_view(held, span_of_text(view.name), &view, NO_TENSOR, &failure));
    }
}

static void register_shards(tensor_list *made, int64_t rank, int64_t ranks) {
    wsync_view *views = calloc(engine.count, sizeof(*views));
    shard *parts = calloc(engine.count, sizeof(*parts));
    require(views != NULL && parts != NULL, "out of memory");
    for (size_t i = 0; i < engine.count; i++) {
        views[i] = shard_of(i, rank, ranks, &parts[i]);
    }
    place_views(views, engine.count);
    must(tensor_list_create(made, views, engine.count, true, &(dtype_rules){0}, &failure));
    free(views);
    free(parts);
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

/* ---- What is timed ---- */

typedef enum phase {
    DECODING,
    REQUESTING,
    TABLES,
    PHASES
} phase;

typedef struct result {
    int64_t times[PHASES];
    int64_t total;
    int64_t producer_time;
    uint64_t pieces;
    size_t lists;
    uint64_t wants_bytes;
    size_t heap_bytes;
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

static size_t heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* As in that rank's first update, once the ranks have exchanged the shard map. */
static int64_t plan_as_producer(span encoded, const piece_request *request, size_t rank) {
    tensor_list list = {0};
    register_shards(&list, (int64_t)rank, (int64_t)request->rank_count);
    own.values.rank = (int32_t)rank;
    rank_update ranks = {.own = &own, .map_id = 1};
    duplicates copies = {.map_id = 0};
    packer packing = {.route.ring = &ring, .has_digests = true};
    pack_source source = {.list = &list, .scales = &(scale_tables){{0, 0}}, .is_complete = true};
    plan_runner_init(&copies.runner, true, &own.values, NULL, NULL);
    plan_runner_init(&packing.runner, true, &own.values, NULL, NULL);
    lap();
    must(shard_map_decode(&ranks.map, encoded, &failure));
    must(duplicates_prepare(&copies, &list, &ranks, true, &failure));
    must(packer_assign(&packing, TRANSPORT_TCP, &list, blob_span(&request->encoded[rank]),
                       &failure));
    must(packer_prepare(&packing, &source, WSYNC_CPU, NULL, &failure));
    int64_t time = lap();
    packing.route.ring = NULL;
    packer_release(&packing);
    duplicates_release(&copies);
    shard_map_destroy(&ranks.map);
    tensor_list_destroy(&list);
    return time;
}

/* Gives each rank that is read a source, as an input does once it has chosen their routes. */
static void open_sources(input *from, const piece_request *request) {
    from->sources = calloc(request->rank_count, sizeof(input_source));
    require(from->sources != NULL, "out of memory");
    for (size_t rank = 0; rank < request->rank_count; rank++) {
        if (rank == 0 || source_choice_payload(&request->choice, rank)->count > 0) {
            input_source *added = &from->sources[from->source_count++];
            *added = piece_request_source(request, rank);
            added->ring = &ring;
            added->layout = 1;
        }
    }
}

/* Gives the rank that sends the most pieces. */
static size_t count_pieces(result *run, const piece_request *request) {
    size_t busiest = 0;
    for (size_t rank = 0; rank < request->rank_count; rank++) {
        size_t count = source_choice_payload(&request->choice, rank)->count;
        busiest = count > source_choice_payload(&request->choice, busiest)->count ? rank : busiest;
        run->pieces += count;
        run->wants_bytes += request->encoded[rank].size;
    }
    run->lists = request->choice.list_count;
    require(request->bytes == bound.binding.list.described.bytes,
            "the pieces are not the wanted bytes");
    return busiest;
}

/* From nothing, as in a consumer's first update. */
static result plan_once(span encoded) {
    result run = {0};
    shard_map holders = {0};
    plan_runner runner;
    plan_runner_init(&runner, false, &own.values, NULL, NULL);
    input from = {.resources = &own, .tensors = &holders.tensors, .manifest_generation = 1};
    read_state state = {.input = &from, .runner = &runner, .has_digests = true};
    destinations into = {0};
    piece_request request = {0};
    source_plans plans = {0};
    size_t heap_before = heap_in_use();
    lap();
    must(shard_map_decode(&holders, encoded, &failure));
    run.times[DECODING] = lap();

    must(destinations_start(&into, &state, &bound, NULL, &failure));
    want_list_reset(&state.wants, WANT_SHARED_REGIONS);
    must(want_list_extend(&state.wants, from.tensors, &failure));
    must(into.base.ops->list_uses(&into.base, &state.wants, 0, true, &failure));
    lap();
    must(piece_request_build(&request, &holders, &state.wants, WSYNC_CPU, &failure));
    open_sources(&from, &request);
    run.times[REQUESTING] = lap();
    bool must_build = false;
    must(source_plans_start(&plans, &into.base, &must_build, &failure));
    must(source_plans_build(&plans, &failure));
    run.times[TABLES] = lap();

    run.total = run.times[DECODING] + run.times[REQUESTING] + run.times[TABLES];
    run.heap_bytes = heap_in_use() - heap_before;
    run.producer_time = plan_as_producer(encoded, &request, count_pieces(&run, &request));
    source_plans_destroy(&plans);
    free(from.sources);
    piece_request_destroy(&request);
    want_list_destroy(&state.wants);
    shard_map_destroy(&holders);
    return run;
}

static int compare_results(const void *left, const void *right) {
    int64_t a = ((const result *)left)->total;
    int64_t b = ((const result *)right)->total;
    return (a > b) - (a < b);
}

static void print_row(int64_t ranks) {
    blob encoded = encode_shard_map(ranks);
    result runs[RUNS];
    for (int i = 0; i < RUNS; i++) {
        runs[i] = plan_once(blob_span(&encoded));
    }
    qsort(runs, RUNS, sizeof(*runs), compare_results);
    const result *median = &runs[RUNS / 2];
    printf("| %" PRId64 " | %.0f | %.1f | %" PRIu64 " | %zu |", ranks, (double)encoded.size / 1e3,
           (double)median->wants_bytes / 1e3, median->pieces, median->lists);
    for (phase i = 0; i < PHASES; i++) {
        printf(" %.1f |", 1e3 * clock_seconds(median->times[i]));
    }
    printf(" %.0f | %.0f | %.0f |\n", 1e3 * clock_seconds(median->total),
           (double)median->heap_bytes / 1e6, 1e3 * clock_seconds(median->producer_time));
    (void)fflush(stdout);
    blob_destroy(&encoded);
}

int main(int argc, char **argv) {
    const char *usage = "usage: planning [MOST_PRODUCERS], from 1 to 1024";
    require(argc <= 2, usage);
    int64_t most = argc > 1 ? read_count(argv[1], 1024, usage) : 1024;
    bind_engine();
    printf("Qwen3-30B-A3B, %zu tensors; rank %d of %d wants %.1f GB. CPU time, median of %d.\n\n",
           engine.count, CONSUMER_RANK, CONSUMER_RANKS,
           (double)bound.binding.list.described.bytes / 1e9, RUNS);
    printf("| Producers | Shard map, kB | Wants, kB | Pieces | Lists | Decode, ms | Wants, ms | "
           "Tables, ms | Total, ms | Heap, MB | One producer, ms |\n"
           "|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n");
    for (int64_t ranks = 1; ranks <= most; ranks *= 4) {
        print_row(ranks);
    }
    return 0;
}
