/* Calculates the bytes on each link when a model of a trillion parameters goes from 256 trainer
 * ranks to 128 engine ranks. The planner chooses every piece's source. No tensor has memory,
 * nothing moves, and nothing is timed.
 *
 *     links */
#include <stdio.h>
#include <stdlib.h>

#include "bench/support/harness.h"
#include "common/shard/source_choice.h"
#include "common/tensor/blocks.h"

enum {
    TRAINER_RANKS = 256,
    ENGINE_RANKS = 128,
    LAYERS = 61, /* of which the first is dense */
    EXPERTS = 384,
    HIDDEN = 7168,
    WHOLE = -1
};

static const double link_bytes_per_second = 50e9; /* 400 Gbit/s */

/* ---- The model ---- */

typedef enum occurrence {
    BEFORE_LAYERS,
    IN_EVERY_LAYER,
    IN_DENSE_LAYER,
    IN_SPARSE_LAYERS,
    IN_EVERY_EXPERT,
    AFTER_LAYERS
} occurrence;

typedef struct tensor_kind {
    const char *name;
    occurrence where;
    int64_t shape[2];
    int axis; /* that tensor parallelism cuts, or WHOLE */
    bool is_quantized;
} tensor_kind;

static const tensor_kind kinds[] = {
    {"embed_tokens", BEFORE_LAYERS, {163840, HIDDEN}, 0, false},
    {"input_layernorm", IN_EVERY_LAYER, {HIDDEN, 1}, WHOLE, false},
    {"q_a_proj", IN_EVERY_LAYER, {1536, HIDDEN}, WHOLE, true},
    {"q_a_layernorm", IN_EVERY_LAYER, {1536, 1}, WHOLE, false},
    {"q_b_proj", IN_EVERY_LAYER, {12288, 1536}, 0, true},
    {"kv_a_proj", IN_EVERY_LAYER, {576, HIDDEN}, WHOLE, true},
    {"kv_a_layernorm", IN_EVERY_LAYER, {512, 1}, WHOLE, false},
    {"kv_b_proj", IN_EVERY_LAYER, {16384, 512}, 0, true},
    {"o_proj", IN_EVERY_LAYER, {HIDDEN, 8192}, 1, true},
    {"post_attention_layernorm", IN_EVERY_LAYER, {HIDDEN, 1}, WHOLE, false},
    {"gate_proj", IN_DENSE_LAYER, {18432, HIDDEN}, 0, true},
    {"up_proj", IN_DENSE_LAYER, {18432, HIDDEN}, 0, true},
    {"down_proj", IN_DENSE_LAYER, {HIDDEN, 18432}, 1, true},
    {"router", IN_SPARSE_LAYERS, {EXPERTS, HIDDEN}, WHOLE, false},
    {"shared.gate_proj", IN_SPARSE_LAYERS, {2048, HIDDEN}, 0, true},
    {"shared.up_proj", IN_SPARSE_LAYERS, {2048, HIDDEN}, 0, true},
    {"shared.down_proj", IN_SPARSE_LAYERS, {HIDDEN, 2048}, 1, true},
    {"expert.gate_proj", IN_EVERY_EXPERT, {2048, HIDDEN}, 0, true},
    {"expert.up_proj", IN_EVERY_EXPERT, {2048, HIDDEN}, 0, true},
    {"expert.down_proj", IN_EVERY_EXPERT, {HIDDEN, 2048}, 1, true},
    {"norm", AFTER_LAYERS, {HIDDEN, 1}, WHOLE, false},
    {"lm_head", AFTER_LAYERS, {163840, HIDDEN}, 0, false},
};

enum {
    KINDS = COUNT_OF(kinds),
    MOST_TENSORS = 2 * LAYERS * (KINDS + 3 * EXPERTS)
};

typedef struct tensor {
    char name[64];
    uint32_t class_index; /* twice its kind, and one more for FP8 scales */
    int layer;
    int expert; /* -1 for none */
} tensor;

static tensor tensors[MOST_TENSORS];
static size_t tensor_count;
static bool is_fp8;

static void add_kind(size_t kind, int layer, int expert) {
    for (uint32_t is_scales = 0; is_scales <= (is_fp8 && kinds[kind].is_quantized); is_scales++) {
        tensor *added = &tensors[tensor_count++];
        *added = (tensor){"", 2 * (uint32_t)kind + is_scales, layer, expert};
        (void)snprintf(added->name, sizeof(added->name), "%d.%d.%s%s", layer, expert,
                       kinds[kind].name, is_scales ? SCALES_SUFFIX : "");
    }
}

static void list_tensors(void) {
    tensor_count = 0;
    for (int layer = 0; layer < LAYERS; layer++) {
        const bool occurs[] = {[BEFORE_LAYERS] = layer == 0,  [IN_EVERY_LAYER] = true,
                               [IN_DENSE_LAYER] = layer == 0, [IN_SPARSE_LAYERS] = layer > 0,
                               [IN_EVERY_EXPERT] = layer > 0, [AFTER_LAYERS] = layer == LAYERS - 1};
        for (size_t kind = 0; kind < KINDS; kind++) {
            bool is_expert = kinds[kind].where == IN_EVERY_EXPERT;
            for (int i = 0; occurs[kinds[kind].where] && i < (is_expert ? EXPERTS : 1); i++) {
                add_kind(kind, layer, is_expert ? i : -1);
            }
        }
    }
}

/* ---- What each rank holds ---- */

/* Tensor-parallel and expert-parallel ranks are neighbours, and pipeline stages are furthest apart.
 * Ranks that none of those tells apart are replicas. */
typedef struct layout {
    const char *name;
    int tensor_ranks;
    int expert_ranks; /* if 1, tensor parallelism cuts the experts too */
    int stages;
    bool cuts_all_rows; /* over the tensor ranks, as FSDP does */
} layout;

static const layout trainers[] = {
    {"FSDP", TRAINER_RANKS, 1, 1, true},
    {"TP 4, PP 4, EP 32", 4, 32, 4, false},
    {"TP 2, PP 8, EP 32", 2, 32, 8, false},
    {"PP 16, EP 16", 1, 16, 16, false},
};

static const layout engines[] = {
    {"8 of TP 16", 16, 1, 1, false},
    {"4 of TP 8, EP 32", 8, 32, 1, false},
    {"1 of EP 128", 1, 128, 1, false},
};

/* The sparse layers are spread evenly. Where some stages must have one fewer, those are the
 * outermost, since the first and the last have the vocabulary too. */
static int stage_of(int layer, int stages) {
    int fewer = (stages - (LAYERS - 1) % stages) % stages;
    int stage = 0;
    for (int end = 1;; stage++) {
        bool is_short = stage < fewer / 2 || stage >= stages - (fewer + 1) / 2;
        end += (LAYERS - 1 + fewer) / stages - is_short;
        if (layer < end) {
            return stage;
        }
    }
}

static bool has_tensor(const layout *by, int rank, const tensor *held) {
    return (held->expert < 0 ||
            held->expert * by->expert_ranks / EXPERTS == rank % by->expert_ranks) &&
           stage_of(held->layer, by->stages) == rank * by->stages / TRAINER_RANKS;
}

static blocks region_of(const layout *by, int rank, uint32_t class_index) {
    const tensor_kind *kind = &kinds[class_index / 2];
    blocks part = {2, {0, 0}, {kind->shape[0], kind->shape[1]}};
    bool is_whole_expert = kind->where == IN_EVERY_EXPERT && by->expert_ranks > 1;
    int axis = by->cuts_all_rows ? 0 : is_whole_expert ? WHOLE : kind->axis;
    if (axis != WHOLE) {
        int64_t size = (kind->shape[axis] + by->tensor_ranks - 1) / by->tensor_ranks;
        part.offset[axis] = SMALLER(rank % by->tensor_ranks * size, kind->shape[axis]);
        part.shape[axis] = SMALLER(size, kind->shape[axis] - part.offset[axis]);
    }
    return class_index % 2 == 1 ? blocks_owned(blocks_region(&part)) : part;
}

static void add_name_list(shard_map *map, const layout *trainer, int rank) {
    for (const tensor_kind *kind = kinds; kind < kinds + KINDS; kind++) {
        wsync_dtype dtype = is_fp8 && kind->is_quantized ? WSYNC_FLOAT8_E4M3FN : WSYNC_BFLOAT16;
        blocks scales = blocks_of_shape(2, kind->shape);
        must(shard_map_add_class(map, dtype, 2, kind->shape, &failure));
        must(shard_map_add_class(map, WSYNC_FLOAT32, 2, scales.shape, &failure));
    }
    for (const tensor *next = tensors; next < tensors + tensor_count; next++) {
        if (has_tensor(trainer, rank, next)) {
            must(shard_map_add_entry(map, span_of_text(next->name), next->class_index, NO_TENSOR,
                                     &failure));
        }
    }
}

static void map_trainer(shard_map *map, const layout *trainer) {
    shard_map_clear(map);
    for (int rank = 0; rank < TRAINER_RANKS; rank++) {
        int like = rank - rank % (TRAINER_RANKS / trainer->stages) + rank % trainer->expert_ranks;
        must(shard_map_add_rank(map, (shard_map_rank_info){0}, span_of_text(""),
                                like == rank ? NO_RANK : (uint32_t)like, &failure));
        if (like == rank) {
            add_name_list(map, trainer, rank);
        }
        for (uint32_t i = 0; i < 2 * KINDS; i++) {
            blocks part = region_of(trainer, rank, i);
            must(shard_map_add_region(map, blocks_region(&part), &failure));
        }
    }
    must(shard_map_finish(map, &failure));
}

/* ---- The links ---- */

/* Adds what one engine rank reads to `sent`, and gives its sum. */
static double plan_rank(const shard_map *map, const tensor *const *by_number, const layout *engine,
                        int rank, double *sent) {
    static want wants[MOST_TENSORS];
    blocks parts[2 * KINDS];
    for (uint32_t i = 0; i < COUNT_OF(parts); i++) {
        parts[i] = region_of(engine, rank, i);
    }
    size_t count = 0;
    for (uint32_t i = 0; i < tensor_count; i++) {
        if (has_tensor(engine, rank, by_number[i])) {
            wants[count++] = (want){i, blocks_region(&parts[by_number[i]->class_index])};
        }
    }
    source_choice sources = {0};
    must(source_choice_build(&sources, map, wants, count, NULL, &failure));
    double received = 0;
    for (size_t source = 0; source < TRAINER_RANKS; source++) {
        double bytes = (double)source_choice_payload(&sources, source)->payload_bytes;
        sent[source] += bytes;
        received += bytes;
    }
    source_choice_destroy(&sources);
    return received;
}

static double largest_of(const double *values, size_t count) {
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        largest = LARGER(largest, values[i]);
    }
    return largest;
}

/* No choice of sources can move bytes from one pipeline stage to another. */
static double mean_of_busiest_stage(const double *sent, int stages) {
    double means[TRAINER_RANKS] = {0};
    for (int rank = 0; rank < TRAINER_RANKS; rank++) {
        means[rank * stages / TRAINER_RANKS] += sent[rank] * stages / TRAINER_RANKS;
    }
    return largest_of(means, TRAINER_RANKS);
}

static void print_row(const shard_map *map, const layout *trainer, const layout *engine) {
    static const tensor *by_number[MOST_TENSORS];
    for (size_t i = 0; i < tensor_count; i++) {
        by_number[manifest_find(&map->tensors, span_of_text(tensors[i].name))] = &tensors[i];
    }
    /* Every replica of the engine wants the same, and so makes the same choice. */
    int ranks = LARGER(engine->tensor_ranks, engine->expert_ranks);
    double replicas = (double)ENGINE_RANKS / ranks;
    double sent[TRAINER_RANKS] = {0};
    double received[ENGINE_RANKS] = {0};
    double total = 0;
    for (int rank = 0; rank < ranks; rank++) {
        received[rank] = plan_rank(map, by_number, engine, rank, sent);
        total += replicas * received[rank];
    }
    double most_sent = replicas * largest_of(sent, TRAINER_RANKS);
    double most_received = largest_of(received, ENGINE_RANKS);
    double mean_sent = total / TRAINER_RANKS;
    printf("| %s | %s | %s | %.1f | %.2f | %.2f | %.1f | %.2f | %.2f |\n",
           is_fp8 ? "FP8" : "bfloat16", trainer->name, engine->name, mean_sent / 1e9,
           most_sent / mean_sent,
           replicas * mean_of_busiest_stage(sent, trainer->stages) / mean_sent,
           total / ENGINE_RANKS / 1e9, most_received * ENGINE_RANKS / total,
           LARGER(most_sent, most_received) / link_bytes_per_second);
    (void)fflush(stdout);
}

int main(void) {
    shard_map map = {0};
    printf("| Sent as | Trainer | Engines | Mean sent, GB | Busiest | Bound | Mean received, GB | "
           "Busiest | Least time, s |\n|---|---|---|--:|--:|--:|--:|--:|--:|\n");
    for (int form = 0; form < 2; form++) {
        is_fp8 = form == 1;
        list_tensors();
        for (const layout *trainer = trainers; trainer < trainers + COUNT_OF(trainers); trainer++) {
            map_trainer(&map, trainer);
            for (size_t i = 0; i < COUNT_OF(engines); i++) {
                print_row(&map, trainer, &engines[i]);
            }
        }
    }
    shard_map_destroy(&map);
    return 0;
}
