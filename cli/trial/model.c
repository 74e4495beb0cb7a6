#include "cli/trial/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "cli/trial/model_values.h"
#include "common/base/memory.h"
#include "common/device/device.h"

/* PyTorch's caching allocator: small and middling tensors share blocks, large ones get their
 * own. */
#define MEBIBYTE (UINT64_C(1) << 20)
#define LARGEST_SMALL_TENSOR MEBIBYTE
#define SMALL_BLOCK (2 * MEBIBYTE)
#define SMALLEST_LARGE_TENSOR (10 * MEBIBYTE)
#define MIDDLING_BLOCK (20 * MEBIBYTE)
#define TENSOR_ALIGNMENT 512

typedef struct model_tensor {
    char name[96];
    int64_t shape[2];
    int64_t strides[2];
    int64_t whole_shape[2];
    int64_t offset[2];
    size_t next_fused; /* the tensor whose rows follow this one's; 0 for none */
    model_form form;
    uint32_t number; /* among the tensors that are not scales */
} model_tensor;

static const model_shape shapes[] = {
    /* name, layers, hidden, heads, kv_heads, head_size, width, experts, vocabulary, tied, norms */
    {"small", 8, 768, 6, 2, 128, 2048, 0, 32000, false, true},
    {"qwen3-0.6b", 28, 1024, 16, 8, 128, 3072, 0, 151936, true, true},
    {"qwen3-8b", 36, 4096, 32, 8, 128, 12288, 0, 151936, false, true},
    {"llama-3.1-8b", 32, 4096, 32, 8, 128, 14336, 0, 128256, false, false},
    {"qwen3-30b-a3b", 48, 2048, 32, 4, 128, 768, 128, 151936, false, true},
};

wsync_status model_shape_find(const char *name, model_shape *shape, wsync_error *error) {
    char known[128] = "";
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        if (strcasecmp(name, shapes[i].name) == 0) {
            *shape = shapes[i];
            return WSYNC_OK;
        }
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "", shapes[i].name);
    }
    return error_set(error, WSYNC_ERR_SETTINGS, "there is no model \"%s\"; choose from %s", name,
                     known);
}

static void quantize_last(model *self, const char *name) {
    size_t index = self->count++;
    if (!self->views) {
        return;
    }
    model_tensor *weight = &self->tensors[index - 1];
    model_tensor *scales = &self->tensors[index];
    weight->form = MODEL_FP8;
    *scales = (model_tensor){.shape = {model_blocks((uint32_t)weight->shape[0]),
                                       model_blocks((uint32_t)weight->shape[1])},
                             .form = MODEL_SCALES,
                             .number = weight->number};
    snprintf(scales->name, sizeof scales->name, "%.80s_scale_inv", name);
    wsync_view *view = &self->views[index];
    *view = view[-1];
    view[-1].dtype = WSYNC_FLOAT8_E4M3FN;
    view->dtype = WSYNC_FLOAT32;
    view->name = scales->name;
    view->shape = scales->shape;
}

/* A vector has 0 columns. Until the model has its arrays, this only counts. */
static void add_plain(model *self, const char *name, int64_t rows, int64_t columns) {
    size_t index = self->count++;
    if (!self->views) {
        return;
    }
    model_tensor *tensor = &self->tensors[index];
    *tensor = (model_tensor){.shape = {rows, columns}, .strides = {1, rows}};
    tensor->number = index > 0 ? tensor[-1].number + 1 : 0;
    snprintf(tensor->name, sizeof tensor->name, "%s", name);
    self->views[index] = (wsync_view){
        .struct_size = sizeof(wsync_view),
        .name = tensor->name,
        .dtype = self->storage.dtype,
        .device = self->storage.device,
        .ndim = columns ? 2 : 1,
        .shape = tensor->shape,
        .strides = columns && self->storage.transposed ? tensor->strides : NULL,
    };
    self->elements += (uint64_t)(rows * LARGER(columns, 1));
}

static void add_tensor(model *self, const char *prefix, const char *name, int64_t rows,
                       int64_t columns) {
    char whole[sizeof self->tensors->name];
    snprintf(whole, sizeof whole, "%s%s.weight", prefix, name);
    add_plain(self, whole, rows, columns);
    if (columns && name_filter_matches(&self->quantized, whole)) {
        quantize_last(self, whole);
    }
}

static void add_mlp(model *self, const model_shape *shape, const char *prefix) {
    add_tensor(self, prefix, "gate_proj", shape->width, shape->hidden);
    add_tensor(self, prefix, "up_proj", shape->width, shape->hidden);
    add_tensor(self, prefix, "down_proj", shape->hidden, shape->width);
}

static void add_layer(model *self, const model_shape *shape, int layer) {
    char prefix[64];
    snprintf(prefix, sizeof prefix, "model.layers.%d.", layer);
    int64_t queries = shape->heads * shape->head_size;
    int64_t keys = shape->kv_heads * shape->head_size;
    add_tensor(self, prefix, "self_attn.q_proj", queries, shape->hidden);
    add_tensor(self, prefix, "self_attn.k_proj", keys, shape->hidden);
    add_tensor(self, prefix, "self_attn.v_proj", keys, shape->hidden);
    add_tensor(self, prefix, "self_attn.o_proj", shape->hidden, queries);
    if (shape->norms_heads) {
        add_tensor(self, prefix, "self_attn.q_norm", shape->head_size, 0);
        add_tensor(self, prefix, "self_attn.k_norm", shape->head_size, 0);
    }
    char mlp[64];
    if (shape->experts) {
        add_tensor(self, prefix, "mlp.gate", shape->experts, shape->hidden);
    } else {
        snprintf(mlp, sizeof mlp, "model.layers.%d.mlp.", layer);
        add_mlp(self, shape, mlp);
    }
    for (int expert = 0; expert < shape->experts; expert++) {
        snprintf(mlp, sizeof mlp, "model.layers.%d.mlp.experts.%d.", layer, expert);
        add_mlp(self, shape, mlp);
    }
    add_tensor(self, prefix, "input_layernorm", shape->hidden, 0);
    add_tensor(self, prefix, "post_attention_layernorm", shape->hidden, 0);
}

static void add_tensors(model *self, const model_shape *shape) {
    self->count = 0;
    add_tensor(self, "model.", "embed_tokens", shape->vocabulary, shape->hidden);
    for (int layer = 0; layer < shape->layers; layer++) {
        add_layer(self, shape, layer);
    }
    add_tensor(self, "model.", "norm", shape->hidden, 0);
    if (!shape->tied) {
        add_tensor(self, "", "lm_head", shape->vocabulary, shape->hidden);
    }
}

static bool is_named(const model_tensor *tensor, const char *part) {
    return strstr(tensor->name, part) != NULL;
}

/* -1 if the tensor stays whole. */
static int choose_axis(const model *self, const model_tensor *tensor) {
    if (self->storage.cut == MODEL_BY_ROWS) {
        return 0;
    }
    if (tensor->shape[1] == 0 || is_named(tensor, "mlp.gate.")) {
        return -1;
    }
    return is_named(tensor, "o_proj") || is_named(tensor, "down_proj") ? 1 : 0;
}

/* Where there are more parts than units, such as KV heads, several parts hold the same one. */
static void cut_weight(const model *self, model_tensor *tensor, int axis, int64_t unit) {
    int64_t units = tensor->shape[axis] / unit;
    int64_t first = units * self->storage.part / self->storage.parts;
    int64_t end = LARGER(units * (self->storage.part + 1) / self->storage.parts, first + 1);
    tensor->offset[axis] = first * unit;
    tensor->shape[axis] = (end - first) * unit;
    tensor->strides[1] = tensor->shape[0];
}

static wsync_status cut_scales(model_tensor *scales, int axis, wsync_error *error) {
    const model_tensor *weight = scales - 1;
    int64_t end = weight->offset[axis] + weight->shape[axis];
    scales->offset[axis] = model_blocks((uint32_t)weight->offset[axis]);
    scales->shape[axis] = model_blocks((uint32_t)weight->shape[axis]);
    if (end % 128 != 0 && end != weight->whole_shape[axis]) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "so many parts would cut a block of %s; choose another number",
                         weight->name);
    }
    return WSYNC_OK;
}

static wsync_status cut(model *self, const model_shape *shape, wsync_error *error) {
    bool is_engine = self->storage.cut == MODEL_TENSOR_PARALLEL;
    for (size_t i = 0; i < self->count; i++) {
        model_tensor *tensor = &self->tensors[i];
        memcpy(tensor->whole_shape, tensor->shape, sizeof tensor->shape);
        self->views[i].global_shape = tensor->whole_shape;
        self->views[i].offset = tensor->offset;
        int axis = choose_axis(self, tensor);
        if (axis >= 0 && tensor->form == MODEL_SCALES) {
            TRY(cut_scales(tensor, axis, error));
        } else if (axis >= 0) {
            bool has_heads = is_engine && is_named(tensor, "self_attn");
            cut_weight(self, tensor, axis, has_heads ? shape->head_size : 1);
        }
        if (is_engine && (is_named(tensor, "k_proj") || is_named(tensor, "v_proj") ||
                          is_named(tensor, "up_proj"))) {
            model_tensor *above = tensor - (tensor->form == MODEL_PLAIN ? 1 : 2);
            above->next_fused = above->form == tensor->form ? i : 0;
        }
    }
    return WSYNC_OK;
}

wsync_status model_describe(model *self, const model_shape *shape, const model_storage *storage,
                            wsync_error *error) {
    self->storage = *storage;
    TRY(name_filter_add_list(&self->quantized, storage->fp8, error));
    add_tensors(self, shape);
    self->tensors = calloc(self->count, sizeof *self->tensors);
    self->views = calloc(self->count, sizeof *self->views);
    self->allocations = calloc(self->count, sizeof *self->allocations);
    if (!self->tensors || !self->views || !self->allocations) {
        return error_no_memory(error);
    }
    add_tensors(self, shape);
    return storage->cut == MODEL_WHOLE ? WSYNC_OK : cut(self, shape, error);
}

static model_values values_of(const model *self, size_t index, int64_t version) {
    const model_tensor *tensor = &self->tensors[index];
    const wsync_view *view = &self->views[index - (tensor->form == MODEL_SCALES)];
    int64_t pitch = view->ndim == 2 ? view_whole_shape(view)[1] : 1;
    const int64_t *offset = self->tensors[view - self->views].offset;
    return (model_values){
        .data = self->views[index].data,
        .rows = (uint32_t)view->shape[0],
        .columns = view->ndim == 2 ? (uint32_t)view->shape[1] : 1,
        .seed = model_mix(model_mix((uint32_t)version + 1) + tensor->number) +
                (uint32_t)(offset[0] * pitch + offset[1]),
        .row_gap = view->ndim == 2 ? (uint32_t)(pitch - view->shape[1]) : 0,
        .wide =
            (tensor->form == MODEL_PLAIN ? view->dtype : self->storage.fp8_source) == WSYNC_FLOAT32,
        .transposed = view->strides != NULL,
        .form = tensor->form,
        .scales = tensor->form == MODEL_FP8 ? view[1].data : NULL,
    };
}

/* What is left of an allocation. */
typedef struct block {
    char *next;
    uint64_t left;
} block;

static wsync_status add_block(model *self, uint64_t size, block *fresh, wsync_error *error) {
    wsync_device device = self->storage.device;
    void *memory = NULL;
    if (device != WSYNC_CPU) {
        TRY(device_ops_of(device)->allocate(device, size, &memory, error));
    } else if (posix_memalign(&memory, TENSOR_ALIGNMENT, size) != 0) {
        /* The host's table gives shared memory, which is not what a framework holds. */
        return error_no_memory(error);
    }
    self->allocations[self->allocation_count++] = memory;
    *fresh = (block){memory, size};
    return WSYNC_OK;
}

static uint64_t bytes_of(const model *self, size_t index) {
    uint64_t elements = model_count(values_of(self, index, 0));
    return elements * wsync_dtype_bits(self->views[index].dtype) / 8;
}

wsync_status model_allocate(model *self, wsync_error *error) {
    block small = {0};
    block large = {0};
    for (size_t i = 0; i < self->count; i++) {
        if (self->views[i].data) {
            continue; /* it is fused to an earlier one */
        }
        uint64_t size = bytes_of(self, i);
        for (size_t next = i; (next = self->tensors[next].next_fused) != 0;) {
            size += bytes_of(self, next);
        }
        size = round_up(size, TENSOR_ALIGNMENT);
        block *from = size <= LARGEST_SMALL_TENSOR ? &small : &large;
        if (from->left < size) {
            uint64_t shared = from == &small ? SMALL_BLOCK : MIDDLING_BLOCK;
            uint64_t whole = size < SMALLEST_LARGE_TENSOR ? shared : round_up(size, SMALL_BLOCK);
            TRY(add_block(self, whole, from, error));
        }
        self->views[i].data = from->next;
        for (size_t above = i, next; (next = self->tensors[above].next_fused) != 0; above = next) {
            self->views[next].data = (char *)self->views[above].data + bytes_of(self, above);
        }
        from->next += size;
        from->left -= size;
    }
    return WSYNC_OK;
}

void model_destroy(model *self) {
    wsync_device device = self->storage.device;
    for (size_t i = 0; i < self->allocation_count; i++) {
        if (device == WSYNC_CPU) {
            free(self->allocations[i]);
        } else {
            device_ops_of(device)->release(device, self->allocations[i]);
        }
    }
    name_filter_destroy(&self->quantized);
    free(self->allocations);
    free(self->tensors);
    free(self->views);
    *self = (model){0};
}

static wsync_status visit(const model *self, int64_t version, bool write, wsync_error *error) {
    model_values *tensors = calloc(self->count, sizeof *tensors);
    if (!tensors) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < self->count; i++) {
        tensors[i] = values_of(self, i, version);
    }
    model_pass pass = {tensors, (uint32_t)self->count, write, MODEL_ALL_EQUAL};
    wsync_status status = WSYNC_OK;
    if (self->storage.device == WSYNC_CPU) {
        model_pass_on_host(&pass);
    } else {
        const char *refusal = model_pass_on_gpu(&pass, WSYNC_CUDA_ORDINAL(self->storage.device));
        if (refusal) {
            status = error_set(error, WSYNC_ERR_DEVICE, "cannot reach the model: %s", refusal);
        }
    }
    if (status == WSYNC_OK && pass.first_different != MODEL_ALL_EQUAL) {
        status = error_set(error, WSYNC_ERR_CORRUPT, "%s does not hold version %" PRId64,
                           self->views[pass.first_different].name, version);
    }
    free(tensors);
    return status;
}

wsync_status model_fill(const model *self, int64_t version, wsync_error *error) {
    return visit(self, version, true, error);
}

wsync_status model_check(const model *self, int64_t version, wsync_error *error) {
    return visit(self, version, false, error);
}
