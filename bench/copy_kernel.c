/* Times the copy kernel alone on the tensors of real models, in each layout, beside one plain copy
 * of as many bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "bench/support/harness.h"
#include "cli/trial/median.h"
#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/device/device.h"
#include "common/memory/block.h"
#include "kernels/fp8.h"

enum {
    RUNS = 7,
    ALIGNMENT = 512, /* as in PyTorch's allocator */
    HEAD_SIZE = 128,
    QUERY_WIDTH = 32 * HEAD_SIZE,
    VOCABULARY = 151936
};

typedef struct model {
    const char *name;
    int layers;
    int experts;
    int64_t hidden;
    int64_t kv_width;
    int64_t mlp_width;
    bool has_embeddings;
} model;

/* Each device runs every layout on its first model, and contiguous copies on the others. */
static const model gpu_models[] = {
    {"Qwen3-8B", 36, 0, 4096, 1024, 12288, true},
    {"Qwen3-30B-A3B, 16 layers", 16, 128, 2048, 512, 768, true},
    {"Qwen3-30B-A3B, 48 layers, experts of width 256", 48, 128, 2048, 512, 256, true}};
static const model cpu_models[] = {{"Qwen3-8B, 2 layers alone", 2, 0, 4096, 1024, 12288, false}};

typedef enum layout {
    CONTIGUOUS,
    MISALIGNED,
    TRANSPOSED,
    TRANSPOSED_TARGET,
    EVERY_OTHER_ROW,
    EVERY_OTHER_COLUMN,
    OUTER_AXES_SWAPPED,
    AXES_REVERSED
} layout;

typedef struct workload {
    const char *name;
    layout layout;
    copy_type source_type;
} workload;

static const workload workloads[] = {{"contiguous", CONTIGUOUS, COPY_BFLOAT16},
                                     {"from float32", CONTIGUOUS, COPY_FLOAT32},
                                     {"source off by one element", MISALIGNED, COPY_BFLOAT16},
                                     {"transposed source", TRANSPOSED, COPY_BFLOAT16},
                                     {"transposed float32 source", TRANSPOSED, COPY_FLOAT32},
                                     {"transposed target", TRANSPOSED_TARGET, COPY_BFLOAT16},
                                     {"every other row", EVERY_OTHER_ROW, COPY_BFLOAT16},
                                     {"every other column", EVERY_OTHER_COLUMN, COPY_BFLOAT16},
                                     {"permute(1, 0, 2)", OUTER_AXES_SWAPPED, COPY_BFLOAT16},
                                     {"permute(2, 1, 0)", AXES_REVERSED, COPY_BFLOAT16}};

static struct {
    wsync_device device;
    const device_ops *ops;
    copy_pool *pool;
    device_fence *fence;
    bool quantizes;
} bench;

/* The two buffers of one model. Tensors of every layout are laid over the same bytes. */
typedef struct arena {
    char *source;
    char *target;
    uint64_t bytes; /* of the model in bfloat16; the source has twice as many */
} arena;

typedef struct tensor_list {
    copy_box *boxes;
    size_t count;
    size_t capacity;
    uint64_t bytes;
} tensor_list;

static void *allocate(uint64_t size) {
    void *memory = NULL;
    must(bench.ops->allocate(bench.device, size, &memory, &failure));
    return memory;
}

static void copy(void *target, const void *source, uint64_t size) {
    must(bench.ops->copy(bench.device, target, source, size, NULL, &failure));
}

static void launch(const copy_launch *work) {
    must(bench.ops->launch(bench.device, work, bench.pool, NULL, &failure));
}

static void finish(void) {
    must(bench.ops->fence_record(bench.device, bench.fence, NULL, &failure));
    must(device_wait(bench.device, bench.fence, 60 * SECOND, NULL, &failure));
}

/* The median, in seconds. */
static double measure(void (*run)(void *), void *argument) {
    double times[RUNS];
    for (int i = 0; i < RUNS; i++) {
        finish();
        int64_t start = clock_now();
        run(argument);
        finish();
        times[i] = clock_seconds(clock_now() - start);
    }
    return median_of(times, RUNS);
}

static copy_box matrix_at(uint64_t offset, int64_t rows, int64_t columns) {
    return (copy_box){.source = offset,
                      .target = offset,
                      .source_type = COPY_BFLOAT16,
                      .target_type = COPY_BFLOAT16,
                      .store = true,
                      .source_digest = COPY_NO_DIGEST,
                      .ndim = 2,
                      .shape = {rows, columns},
                      .source_strides = {columns, 1},
                      .target_strides = {columns, 1},
                      .position_strides = {columns, 1}};
}

static void add_tensors(tensor_list *list, int count, int64_t rows, int64_t columns) {
    for (int i = 0; i < count; i++) {
        require(array_reserve(&list->boxes, &list->capacity, list->count + 1, sizeof(copy_box)),
                "out of memory");
        list->boxes[list->count] = matrix_at(list->bytes, rows, columns);
        list->boxes[list->count].target_digest = (uint32_t)list->count;
        list->count++;
        list->bytes += round_up((uint64_t)(rows * columns * 2), ALIGNMENT);
    }
}

static tensor_list list_tensors(const model *shape) {
    tensor_list list = {0};
    int64_t hidden = shape->hidden;
    add_tensors(&list, shape->has_embeddings ? 2 : 0, VOCABULARY, hidden);
    add_tensors(&list, 1, 1, hidden);
    for (int layer = 0; layer < shape->layers; layer++) {
        add_tensors(&list, 1, QUERY_WIDTH, hidden);
        add_tensors(&list, 2, shape->kv_width, hidden);
        add_tensors(&list, 1, hidden, QUERY_WIDTH);
        add_tensors(&list, 2, 1, HEAD_SIZE);
        add_tensors(&list, 2, 1, hidden);
        add_tensors(&list, shape->experts > 0, shape->experts, hidden);
        for (int expert = 0; expert < LARGER(shape->experts, 1); expert++) {
            add_tensors(&list, 2, shape->mlp_width, hidden);
            add_tensors(&list, 1, hidden, shape->mlp_width);
        }
    }
    return list;
}

/* Splits the columns into heads, and stores the source with the three axes in another order. */
static void permute(copy_box *box, bool reversed) {
    int64_t rows = box->shape[0];
    int64_t heads = box->shape[1] / HEAD_SIZE;
    box->ndim = 3;
    box->shape[1] = heads;
    box->shape[2] = HEAD_SIZE;
    box->target_strides[1] = box->position_strides[1] = HEAD_SIZE;
    box->target_strides[2] = box->position_strides[2] = 1;
    box->source_strides[0] = reversed ? 1 : HEAD_SIZE;
    box->source_strides[1] = reversed ? rows : rows * HEAD_SIZE;
    box->source_strides[2] = reversed ? rows * heads : 1;
}

static copy_box arrange(copy_box box, const workload *work) {
    box.source_type = work->source_type;
    box.source = 2 * box.target + (work->layout == MISALIGNED ? 2 : 0);
    if (work->layout == TRANSPOSED || work->layout == TRANSPOSED_TARGET) {
        int64_t *strides = work->layout == TRANSPOSED ? box.source_strides : box.target_strides;
        strides[0] = 1;
        strides[1] = box.shape[0];
    } else if (work->layout == OUTER_AXES_SWAPPED || work->layout == AXES_REVERSED) {
        permute(&box, work->layout == AXES_REVERSED);
    } else if (work->layout == EVERY_OTHER_ROW) {
        box.source_strides[0] *= 2;
    } else if (work->layout == EVERY_OTHER_COLUMN) {
        box.source_strides[0] *= 2;
        box.source_strides[1] = 2;
    }
    return box;
}

/* Reads back what `box` wrote, and stores nothing. */
static copy_box rereading(copy_box box) {
    box.source = box.target;
    box.source_type = box.target_type;
    memcpy(box.source_strides, box.target_strides, sizeof box.source_strides);
    box.store = false;
    return box;
}

static copy_launch prepare(copy_table *table, const tensor_list *list, const workload *work,
                           const arena *memory, bool reread) {
    for (size_t i = 0; i < list->count; i++) {
        copy_box box = arrange(list->boxes[i], work);
        box = reread ? rereading(box) : box;
        require(copy_table_add(table, &box), "out of memory");
    }
    void *uploaded = allocate(table->size);
    copy(uploaded, table->bytes, table->size);
    return (copy_launch){.table = table,
                         .uploaded = uploaded,
                         .batch = copy_table_cut(table),
                         .source_base = (uintptr_t)(reread ? memory->target : memory->source),
                         .target_base = (uintptr_t)memory->target};
}

/* Runs once, frees the launch's table, and gives the sum of all tensors' digests. */
static uint64_t digest_and_release(copy_launch *work, copy_table *table, size_t count) {
    uint64_t *digests = calloc(count, sizeof *digests);
    require(digests != NULL, "out of memory");
    copy(work->digests, digests, count * sizeof *digests);
    launch(work);
    copy(digests, work->digests, count * sizeof *digests);
    finish();
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += digests[i];
    }
    free(digests);
    bench.ops->release(bench.device, (void *)work->uploaded);
    copy_table_destroy(table);
    return sum;
}

static void run_launch(void *work) {
    launch(work);
}

static void run_floor(void *argument) {
    const arena *memory = argument;
    copy(memory->target, memory->source, memory->bytes);
}

static void time_workload(const tensor_list *list, const workload *work, arena *memory,
                          double floor) {
    must(bench.ops->zero(bench.device, memory->target, memory->bytes, NULL, &failure));
    copy_table table = {0};
    copy_launch copying = prepare(&table, list, work, memory, false);
    double plain = measure(run_launch, &copying);
    copy_table reread_table = {0};
    copy_launch reread = prepare(&reread_table, list, work, memory, true);
    copying.digests = reread.digests = allocate(list->count * sizeof(uint64_t));
    uint64_t written = digest_and_release(&reread, &reread_table, list->count);
    double digested = measure(run_launch, &copying);
    require(digest_and_release(&copying, &table, list->count) == written && written != 0,
            "the target does not match the source's digest");
    bench.ops->release(bench.device, copying.digests);
    printf("  %-28s %8.2f ms %6.3f    with digest %8.2f ms %6.3f\n", work->name, plain * 1e3,
           plain / floor, digested * 1e3, digested / floor);
}

static void add_quantized(copy_table *table, const tensor_list *list, const workload *work,
                          fp8_pass pass, uint64_t scales) {
    for (size_t i = 0; i < list->count; i++) {
        fp8_box box = {.values = arrange(list->boxes[i], work), .pass = pass, .scales = scales};
        box.values.target_type = COPY_BITS8;
        memcpy(box.tensor_shape, box.values.shape, sizeof box.tensor_shape);
        require(fp8_table_add(table, &box), "out of memory");
        scales += (uint64_t)(fp8_blocks(box.values.shape[0]) * fp8_blocks(box.values.shape[1])) *
                  sizeof(float);
    }
}

/* Times each pass to FP8, with digests. One pass must give the same bytes as two. */
static void time_quantized(const tensor_list *list, const workload *work, arena *memory,
                           double floor) {
    static const char *const names[] = {"measure", "encode", "fused"};
    uint64_t scale_bytes = list->bytes / 64;
    char *scales = allocate(scale_bytes);
    must(bench.ops->zero(bench.device, scales, scale_bytes, NULL, &failure));
    uint64_t *digests = allocate(list->count * sizeof *digests);
    uint64_t sums[COUNT_OF(names)];
    printf("  %-28s", work->name);
    for (fp8_pass pass = FP8_MEASURE; pass <= FP8_FUSED; pass++) {
        copy_table table = {0};
        add_quantized(&table, list, work, pass, (uintptr_t)scales - (uintptr_t)memory->source);
        copy_launch quantizing = {.table = &table,
                                  .batch = copy_table_cut(&table),
                                  .source_base = (uintptr_t)memory->source,
                                  .target_base = (uintptr_t)memory->target,
                                  .digests = digests};
        void *uploaded = allocate(table.size);
        copy(uploaded, table.bytes, table.size);
        quantizing.uploaded = uploaded;
        double seconds = measure(run_launch, &quantizing);
        sums[pass] = digest_and_release(&quantizing, &table, list->count);
        printf("  %s %7.2f ms %6.3f", names[pass], seconds * 1e3, seconds / floor);
    }
    putchar('\n');
    require(sums[FP8_ENCODE] == sums[FP8_FUSED] && sums[FP8_FUSED] != 0, "the passes disagree");
    bench.ops->release(bench.device, digests);
    bench.ops->release(bench.device, scales);
}

/* As for tensors that come from an iterator: each has a table and a launch of its own. */
static void time_single_tensors(const arena *memory, int64_t elements) {
    const uint64_t count = SMALLER(UINT64_C(4000), memory->bytes / (uint64_t)(2 * elements));
    copy_table table = {0};
    copy_launch work = {.table = &table,
                        .source_base = (uintptr_t)memory->source,
                        .target_base = (uintptr_t)memory->target,
                        .digests = allocate(sizeof(uint64_t))};
    finish();
    int64_t start = clock_now();
    for (uint64_t i = 0; i < count; i++) {
        copy_box box = matrix_at(i * 2 * (uint64_t)elements, 1, elements);
        copy_table_clear(&table);
        require(copy_table_add(&table, &box), "out of memory");
        work.batch = copy_table_cut(&table);
        launch(&work);
    }
    finish();
    printf("  a table and a launch for each tensor of %4ld KiB: %.2f us\n", (long)elements / 512,
           clock_seconds(clock_now() - start) * 1e6 / (double)count);
    bench.ops->release(bench.device, work.digests);
    copy_table_destroy(&table);
}

/* As for a shm ring: the kernel reaches across the bus itself, where cudaMemcpy uses DMA. */
static void time_bus(char *on_gpu) {
    const uint64_t bytes = UINT64_C(256) << 20;
    memory_block block = {0};
    must(block_allocate_pinned(&block, bench.device, bytes, &failure));
    char *pinned = block.data;
    const arena ways[] = {{on_gpu, pinned, bytes}, {pinned, on_gpu, bytes}};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        arena way = ways[i];
        copy_table table = {0};
        copy_box box = matrix_at(0, 1, (int64_t)bytes / 2);
        require(copy_table_add(&table, &box), "out of memory");
        copy_launch work = {.table = &table,
                            .batch = copy_table_cut(&table),
                            .source_base = (uintptr_t)way.source,
                            .target_base = (uintptr_t)way.target};
        printf("  %s pinned memory: %.1f GB/s, and %.1f by cudaMemcpy\n", i == 0 ? "to" : "from",
               (double)bytes / 1e9 / measure(run_launch, &work),
               (double)bytes / 1e9 / measure(run_floor, &way));
        copy_table_destroy(&table);
    }
    block_free(&block);
}

/* Memory of zeros would copy faster, and have a digest of zero. */
static void fill_randomly(char *memory, uint64_t size) {
    static uint32_t seed[1000003];
    for (size_t i = 0; i < COUNT_OF(seed); i++) {
        seed[i] = (uint32_t)mrand48();
    }
    copy(memory, seed, sizeof seed);
    for (uint64_t filled = sizeof seed; filled < size; filled *= 2) {
        copy(memory + filled, memory, SMALLER(filled, size - filled));
    }
}

static void time_model(const model *shape, bool every_layout) {
    tensor_list list = list_tensors(shape);
    arena memory = {allocate(2 * list.bytes), allocate(list.bytes), list.bytes};
    fill_randomly(memory.source, 2 * list.bytes);
    double floor = measure(run_floor, &memory);
    printf("%s: %zu tensors, %.2f GB\n  %-28s %8.2f ms %6.3f    %.1f GB/s\n", shape->name,
           list.count, (double)list.bytes / 1e9, "the floor", floor * 1e3, 1.0,
           (double)list.bytes / 1e9 / floor);
    for (size_t i = 0; i < (every_layout ? COUNT_OF(workloads) : 1); i++) {
        if (!bench.quantizes) {
            time_workload(&list, &workloads[i], &memory, floor);
        } else if (workloads[i].layout < OUTER_AXES_SWAPPED) {
            time_quantized(&list, &workloads[i], &memory, floor);
        }
    }
    every_layout = every_layout && !bench.quantizes;
    if (every_layout) {
        time_single_tensors(&memory, 2048);
        time_single_tensors(&memory, INT64_C(768) * 2048);
    }
    if (every_layout && bench.device != WSYNC_CPU) {
        time_bus(memory.source);
    }
    bench.ops->release(bench.device, memory.source);
    bench.ops->release(bench.device, memory.target);
    free(list.boxes);
}

int main(int argc, char **argv) {
    bench.quantizes = argc > 1 && strcmp(argv[1], "fp8") == 0;
    argc -= bench.quantizes;
    argv += bench.quantizes;
    bool on_gpu = argc == 2 && strcmp(argv[1], "cuda") == 0;
    bool on_cpu = (argc == 2 || argc == 3) && strcmp(argv[1], "cpu") == 0;
    const char *threads = argc == 3 ? argv[2] : "0";
    if (!(on_gpu || on_cpu) || strspn(threads, "0123456789") != strlen(threads)) {
        fputs("usage: copy_kernel [fp8] cuda\n       copy_kernel [fp8] cpu [THREADS]\n", stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    bench.device = on_gpu ? WSYNC_CUDA(0) : WSYNC_CPU;
    must(device_check(bench.device, &failure));
    bench.ops = device_ops_of(bench.device);
    bench.pool = copy_pool_create((unsigned)strtoul(threads, NULL, 10));
    must(bench.ops->fence_create(bench.device, &bench.fence, &failure));
    for (size_t i = 0; i < (on_gpu ? COUNT_OF(gpu_models) : COUNT_OF(cpu_models)); i++) {
        time_model(on_gpu ? &gpu_models[i] : &cpu_models[i], i == 0);
    }
    bench.ops->fence_destroy(bench.device, bench.fence);
    copy_pool_destroy(bench.pool);
    return EXIT_SUCCESS;
}
