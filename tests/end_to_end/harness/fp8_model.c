#include "tests/end_to_end/harness/fp8_model.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/tensor/region.h"
#include "tests/kernels/fp8_reference.h"
#include "tests/kernels/reference.h"

typedef struct tensor {
    const char *name;
    wsync_dtype dtype;
    int ndim;
    int64_t shape[FP8_MODEL_DIMS];
    bool is_quantized;
    bool is_transposed;
    bool is_tied; /* to the first */
} tensor;

static const tensor tensors[] = {
    {"embed.weight", WSYNC_BFLOAT16, 2, {300, 264}, true, false, false},
    {"router", WSYNC_BFLOAT16, 2, {9, 7}, false, false, false},
    {"ragged.weight", WSYNC_FLOAT32, 2, {129, 130}, true, false, false},
    {"empty.weight", WSYNC_FLOAT32, 2, {200, 0}, true, false, false},
    {"experts", WSYNC_FLOAT16, 3, {2, 140, 150}, true, false, false},
    {"turned.weight", WSYNC_BFLOAT16, 2, {131, 270}, true, true, false},
    {"head.weight", WSYNC_BFLOAT16, 2, {300, 264}, true, false, true},
};

static int64_t count_of(int ndim, const int64_t *shape) {
    return (ndim == 3 ? shape[0] : 1) * shape[ndim - 2] * shape[ndim - 1];
}

static size_t bytes_of(const wsync_view *view) {
    return (size_t)count_of(view->ndim, view->shape) * wsync_dtype_bits(view->dtype) / 8;
}

static void cut(wsync_view *view, int64_t (*dims)[FP8_MODEL_DIMS], fp8_slice slice, int64_t unit) {
    int axis = view->ndim - (slice.of_columns ? 1 : 2);
    int64_t extent = dims[1][axis];
    int64_t first = SMALLER(slice.first, extent);
    int64_t end = slice.end > 0 ? SMALLER(slice.end, extent) : extent;
    for (int i = 0; i < view->ndim; i++) {
        dims[0][i] = dims[1][i] = i < view->ndim - 2 ? dims[1][i] : (dims[1][i] + unit - 1) / unit;
    }
    dims[2][axis] = first / unit;
    dims[0][axis] = first < end ? (end + unit - 1) / unit - first / unit : 0;
    view->shape = dims[0];
    view->global_shape = dims[1];
    view->offset = dims[2];
}

static void add_part(fp8_parts *self, const tensor *whole, fp8_kind kind, fp8_slice slice,
                     wsync_device device) {
    size_t at = self->count++;
    ck_assert_uint_lt(at, FP8_MODEL_MOST_PARTS);
    snprintf(self->names[at], sizeof self->names[at], "%s%s", whole->name,
             kind == FP8_SCALES ? "_scale_inv" : "");
    wsync_view *view = &self->views[at];
    *view = (wsync_view){.struct_size = sizeof *view,
                         .name = self->names[at],
                         .dtype = kind == FP8_SCALES                          ? WSYNC_FLOAT32
                                  : kind == FP8_VALUES && whole->is_quantized ? WSYNC_FLOAT8_E4M3FN
                                                                              : whole->dtype,
                         .device = device,
                         .ndim = whole->ndim};
    memcpy(self->dims[at][1], whole->shape, sizeof whole->shape);
    cut(view, self->dims[at], slice, kind == FP8_SCALES ? 128 : 1);
    if (kind == FP8_SOURCES && whole->is_transposed) {
        self->dims[at][3][0] = 1;
        self->dims[at][3][1] = view->shape[0];
        view->strides = self->dims[at][3];
    }
    view->data = kind == FP8_SOURCES && whole->is_tied
                     ? view[tensors - whole].data
                     : testbed_allocate(device, 2 * bytes_of(view) + 256);
}

void fp8_parts_add(fp8_parts *self, unsigned kinds, fp8_slice slice, wsync_device device) {
    for (const tensor *whole = tensors; whole < tensors + COUNT_OF(tensors); whole++) {
        for (unsigned kind = FP8_SOURCES; kind <= FP8_SCALES; kind *= 2) {
            if ((kinds & kind) && (kind != FP8_SCALES || whole->is_quantized)) {
                add_part(self, whole, (fp8_kind)kind, slice, device);
            }
        }
    }
}

void fp8_parts_destroy(fp8_parts *self) {
    for (const wsync_view *view = self->views; view < self->views + self->count; view++) {
        if (view->dtype != WSYNC_BFLOAT16 || strcmp(view->name, "head.weight") != 0) {
            testbed_release(view->device, view->data);
        }
    }
}

static const tensor *tensor_of(const wsync_view *view) {
    const tensor *whole = tensors;
    while (strncmp(view->name, whole->name, strlen(whole->name)) != 0) {
        whole++;
    }
    return whole->is_tied ? tensors : whole;
}

static copy_type type_of(wsync_dtype dtype) {
    return dtype == WSYNC_FLOAT32    ? COPY_FLOAT32
           : dtype == WSYNC_BFLOAT16 ? COPY_BFLOAT16
           : dtype == WSYNC_FLOAT16  ? COPY_FLOAT16
                                     : COPY_BITS8;
}

/* Exact in every float type. Large ones are rare, so the parts of a block differ in their largest.
 * Those of version 2 are smaller, so a scale that is left over shows. */
static float *make_values(const tensor *whole, int64_t version) {
    int64_t count = count_of(whole->ndim, whole->shape);
    float *values = malloc((size_t)count * sizeof *values + 1);
    ck_assert_ptr_nonnull(values);
    unsigned short state[3] = {1, (unsigned short)version, (unsigned short)(whole - tensors)};
    for (int64_t i = 0; i < count; i++) {
        long bits = nrand48(state);
        long power = 1L << __builtin_ctzl((unsigned long)bits >> 9 | 1 << 16);
        values[i] = (float)((bits % 511 - 255) * power) / (version == 2 ? 16384.0F : 1024.0F);
    }
    return values;
}

/* The view's part of a row-major array that has the shape of its whole tensor. */
static uint8_t *take_part(const wsync_view *view, const void *all, copy_type type) {
    copy_box box = {.source_type = type,
                    .target_type = type_of(view->dtype),
                    .store = true,
                    .source_digest = COPY_NO_DIGEST,
                    .target_digest = COPY_NO_DIGEST,
                    .ndim = view->ndim};
    int64_t in_whole = 1;
    int64_t in_part = 1;
    for (int axis = view->ndim - 1; axis >= 0; axis--) {
        box.shape[axis] = view->shape[axis];
        box.source_strides[axis] = in_whole;
        box.target_strides[axis] = view->strides ? view->strides[axis] : in_part;
        box.source +=
            (uint64_t)(region_of_view(view).offset[axis] * in_whole) * reference_size(type);
        in_whole *= view_whole_shape(view)[axis];
        in_part *= view->shape[axis];
    }
    uint8_t *part = malloc(bytes_of(view) + 1);
    ck_assert_ptr_nonnull(part);
    reference_copy(&box, all, part, NULL);
    return part;
}

void fp8_model_write(const wsync_view *view, int64_t version, wsync_stream stream) {
    size_t bytes = bytes_of(view);
    if (bytes == 0) {
        return;
    }
    float *values = make_values(tensor_of(view), version);
    uint8_t *part = take_part(view, values, COPY_FLOAT32);
    char *staged = (char *)view->data + bytes;
    testbed_write(view->device, staged, part, bytes);
    testbed_queue_delay(view->device, stream, MILLISECOND);
    testbed_queue_copy(view->device, stream, view->data, staged, bytes);
    free(part);
    free(values);
}

void fp8_model_check(const wsync_view *view, int64_t version) {
    const tensor *whole = tensor_of(view);
    size_t bytes = bytes_of(view);
    if (bytes == 0) {
        return;
    }
    static uint8_t codes[300 * 300];
    static uint8_t got[300 * 300];
    float scales[64];
    float *values = make_values(whole, version);
    const int64_t *sides = whole->shape + whole->ndim - 2;
    fp8_reference(values, whole->ndim == 3 ? whole->shape[0] : 1, sides[0], sides[1], codes,
                  scales);
    uint8_t *expected = !whole->is_quantized           ? take_part(view, values, COPY_FLOAT32)
                        : view->dtype == WSYNC_FLOAT32 ? take_part(view, scales, COPY_FLOAT32)
                                                       : take_part(view, codes, COPY_BITS8);
    testbed_read(view->device, got, view->data, bytes);
    ck_assert_msg(memcmp(got, expected, bytes) == 0, "%s %s differs in version %d", view->name,
                  region_describe(region_of_view(view)).text, (int)version);
    free(expected);
    free(values);
}
