#include "tests/kernels/rig.h"

#include <stdlib.h>

#include "common/device/device.h"
#include "kernels/cpu/copy_loops.h"
#include "kernels/fp8_records.h"
#include "tests/kernels/reference.h"

enum {
    PAGE = 4096,
    GUARD = 64,
    UNTOUCHED = 0xA5
};

const copy_type rig_type_pairs[RIG_TYPE_PAIRS][2] = {
    {COPY_BITS8, COPY_BITS8},      {COPY_BITS16, COPY_BITS16},    {COPY_BITS32, COPY_BITS32},
    {COPY_BITS64, COPY_BITS64},    {COPY_FLOAT32, COPY_FLOAT32},  {COPY_BFLOAT16, COPY_BFLOAT16},
    {COPY_FLOAT16, COPY_FLOAT16},  {COPY_FLOAT32, COPY_BFLOAT16}, {COPY_FLOAT32, COPY_FLOAT16},
    {COPY_BFLOAT16, COPY_FLOAT32}, {COPY_BFLOAT16, COPY_FLOAT16}, {COPY_FLOAT16, COPY_FLOAT32},
    {COPY_FLOAT16, COPY_BFLOAT16}};

uint64_t rig_random(void) {
    static unsigned short state[3] = {1, 2, 3};
    uint64_t high = (uint32_t)jrand48(state);
    return high << 32 | (uint32_t)jrand48(state);
}

int64_t rig_between(int64_t lowest, int64_t highest) {
    return lowest + (int64_t)(rig_random() % (uint64_t)(highest - lowest + 1));
}

copy_box rig_box(const copy_type types[2], int ndim, const int64_t *shape) {
    copy_box box = {.source_type = types[0],
                    .target_type = types[1],
                    .store = true,
                    .source_digest = 0,
                    .target_digest = 1,
                    .ndim = ndim};
    int64_t stride = 1;
    for (int dim = ndim - 1; dim >= 0; stride *= shape[dim--]) {
        box.shape[dim] = shape[dim];
        box.source_strides[dim] = box.target_strides[dim] = box.position_strides[dim] = stride;
    }
    return box;
}

/* Grows a buffer to hold one side of a box, and gives the offset of its first element. */
static uint64_t place(uint64_t *buffer_size, uint64_t misalignment, const copy_box *box,
                      const int64_t *strides, copy_type type) {
    uint64_t below = 0;
    uint64_t above = reference_size(type);
    for (int dim = 0; dim < box->ndim; dim++) {
        int64_t last = box->shape[dim] ? box->shape[dim] - 1 : 0;
        *(strides[dim] < 0 ? &below : &above) += last * labs(strides[dim]) * reference_size(type);
    }
    uint64_t first = (*buffer_size / GUARD + 2) * GUARD + misalignment + below;
    *buffer_size = first + above;
    return first;
}

void rig_add(rig *boxes, copy_box box) {
    box.source = place(&boxes->source_size, box.source, &box, box.source_strides, box.source_type);
    box.target = place(&boxes->target_size, box.target, &box, box.target_strides, box.target_type);
    if ((boxes->count & (boxes->count + 1)) == 0) {
        boxes->boxes = realloc(boxes->boxes, 2 * (boxes->count + 1) * sizeof box);
        ck_assert_ptr_nonnull(boxes->boxes);
    }
    boxes->boxes[boxes->count++] = box;
}

static uint64_t whole_pages(uint64_t size) {
    return (size / PAGE + 1) * PAGE;
}

static const wsync_device gpu = WSYNC_CUDA(0);

static void send_to_gpu(rig_buffer *memory) {
    const device_ops *ops = device_ops_of(gpu);
    wsync_error error = {0};
    if (memory->pinned) {
        assert_ok(ops->pin(gpu, memory->host, whole_pages(memory->size), &memory->device, &error));
    } else if (memory->size > 0) {
        assert_ok(ops->allocate(gpu, memory->size, &memory->device, &error));
        assert_ok(ops->copy(gpu, memory->device, memory->host, memory->size, NULL, &error));
    }
}

static void fetch_from_gpu(rig_buffer *memory) {
    const device_ops *ops = device_ops_of(gpu);
    wsync_error error = {0};
    if (memory->pinned) {
        ops->unpin(gpu, memory->host);
    } else if (memory->size > 0) {
        assert_ok(ops->copy(gpu, memory->host, memory->device, memory->size, NULL, &error));
        ops->release(gpu, memory->device);
    }
}

static void run_on_gpu(copy_launch launch, rig_engine engine, rig_buffer source,
                       rig_buffer target) {
    wsync_error error = {0};
    assert_ok(device_check(gpu, &error));
    source.pinned = target.pinned = engine == RIG_GPU_PINNED;
    rig_buffer digests = {.host = launch.digests, .size = RIG_DIGESTS * sizeof(uint64_t)};
    rig_buffer table = {.host = launch.table->bytes, .size = launch.table->size};
    digests.size = launch.digests ? digests.size : 0;
    /* Fetching the table, which is never empty, waits for the kernel. */
    rig_buffer *all[] = {&table, &digests, &source, &target};
    for (size_t i = 0; i < 4; i++) {
        send_to_gpu(all[i]);
    }
    launch.uploaded = engine == RIG_GPU_ARGUMENTS ? NULL : table.device;
    launch.source_base = (uintptr_t)source.device;
    launch.target_base = (uintptr_t)target.device;
    launch.digests = digests.device;
    assert_ok(device_ops_of(gpu)->launch(gpu, &launch, NULL, NULL, &error));
    for (size_t i = 0; i < 4; i++) {
        fetch_from_gpu(all[i]);
    }
}

static void run_on_cpu(copy_launch launch, rig_engine engine, rig_buffer source,
                       rig_buffer target) {
    launch.source_base = (uintptr_t)source.host;
    launch.target_base = (uintptr_t)target.host;
    if (engine == RIG_PORTABLE) {
        copy_launch quantizing = launch;
        quantizing.batch = fp8_part_of(launch.batch);
        fp8_run_tiles(&quantizing, &copy_portable_loops, 0, quantizing.batch.tiles);
        launch.batch = fp8_rest_of(launch.batch);
        copy_run_tiles(&launch, &copy_portable_loops, 0, launch.batch.tiles);
        return;
    }
    copy_pool *pool = engine == RIG_POOL ? copy_pool_create(3) : NULL;
    copy_on_cpu(&launch, pool);
    copy_pool_destroy(pool);
}

void rig_launch(copy_launch launch, rig_engine engine, rig_buffer source, rig_buffer target) {
    (engine < RIG_GPU ? run_on_cpu : run_on_gpu)(launch, engine, source, target);
}

rig_buffer rig_make_buffer(uint64_t size) {
    rig_buffer memory = {.host = aligned_alloc(PAGE, whole_pages(size)), .size = size};
    ck_assert_ptr_nonnull(memory.host);
    memset(memory.host, UNTOUCHED, size);
    return memory;
}

static rig_buffer make_source(const rig *boxes) {
    rig_buffer source = rig_make_buffer(boxes->source_size);
    if (boxes->contents) {
        memcpy(source.host, boxes->contents, source.size);
        return source;
    }
    for (uint64_t i = 0; i * 8 < source.size; i++) {
        ((uint64_t *)source.host)[i] = rig_random();
    }
    return source;
}

void rig_assert_same_bytes(const uint8_t *got, const uint8_t *expected, uint64_t size) {
    if (memcmp(got, expected, size) == 0) {
        return;
    }
    uint64_t at = 0;
    while (got[at] == expected[at]) {
        at++;
    }
    ck_abort_msg("byte %lu of %lu is %02x, not %02x", at, size, got[at], expected[at]);
}

/* Moves every third box away, and gives it a shift that brings it back. */
static copy_box shift_some(copy_box box, size_t index, copy_shift *shifts) {
    if (index % 3 == 2) {
        copy_shift *shift = &shifts[index];
        *shift = (copy_shift){rig_random() * reference_size(box.target_type), rig_random()};
        box.target -= shift->target;
        box.position -= shift->position;
        box.shift = (uint32_t)index + 1;
    }
    return box;
}

void rig_check(rig *boxes, rig_engine engine) {
    rig_buffer source = make_source(boxes);
    rig_buffer target = rig_make_buffer(boxes->target_size + GUARD);
    rig_buffer expected = rig_make_buffer(target.size);
    uint64_t digests[RIG_DIGESTS] = {1, 2, 3};
    uint64_t expected_digests[RIG_DIGESTS] = {1, 2, 3};

    /* An earlier batch, which must not run. */
    copy_table table = {0};
    copy_box other = rig_box(rig_type_pairs[0], 0, NULL);
    bool added = copy_table_add(&table, &other);
    (void)copy_table_cut(&table);
    copy_shift *shifts = calloc(boxes->count + 1, sizeof *shifts);
    ck_assert_ptr_nonnull(shifts);
    for (size_t i = 0; i < boxes->count; i++) {
        copy_box box =
            engine == RIG_GPU_ARGUMENTS ? boxes->boxes[i] : shift_some(boxes->boxes[i], i, shifts);
        added = added && copy_table_add(&table, &box);
        reference_copy(&boxes->boxes[i], source.host, expected.host, expected_digests);
    }
    ck_assert(added);
    copy_launch launch = {.table = &table,
                          .batch = copy_table_cut(&table),
                          .digests = boxes->without_digests ? NULL : digests};
    ck_assert(copy_table_add_shifts(&table, shifts, boxes->count));
    launch.shift_start = table.shift_start;
    rig_launch(launch, engine, source, target);

    rig_assert_same_bytes(target.host, expected.host, target.size);
    for (size_t i = 0; launch.digests && i < RIG_DIGESTS; i++) {
        ck_assert_uint_eq(digests[i], expected_digests[i]);
    }
    copy_table_destroy(&table);
    free(shifts);
    free(source.host);
    free(target.host);
    free(expected.host);
    free(boxes->boxes);
    *boxes = (rig){0};
}

void rig_add_test(Suite *suite, const TTest *test) {
    static TCase *on_cpu;
    static TCase *on_gpu;
    if (!on_cpu) {
        on_cpu = suite_case(suite, "cpu");
        on_gpu = suite_gpu_case(suite, "gpu", 1);
    }
    tcase_add_loop_test(on_cpu, test, RIG_PORTABLE, RIG_GPU);
    tcase_add_loop_test(on_gpu, test, RIG_GPU, RIG_ENGINES);
}
