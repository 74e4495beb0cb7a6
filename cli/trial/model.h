/* Synthetic models: real models' tensor names and shapes, in memory laid out as a framework's
 * allocator would, with contents that depend on a version. */
#ifndef CLI_TRIAL_MODEL_H
#define CLI_TRIAL_MODEL_H

#include "common/settings/settings.h"
#include "common/tensor/name_filter.h"

typedef struct model_shape {
    const char *name;
    int64_t layers;
    int64_t hidden;
    int64_t heads;
    int64_t kv_heads;
    int64_t head_size;
    int64_t width;   /* of a layer's MLP, or of each of its experts */
    int64_t experts; /* 0 for a dense model */
    int64_t vocabulary;
    bool tied; /* has no lm_head of its own */
    bool norms_heads;
} model_shape;

/* Ignores case. The failure lists the models that there are. */
WSYNC_MUST_USE wsync_status model_shape_find(const char *name, model_shape *shape,
                                             wsync_error *error);

typedef enum model_cut {
    MODEL_WHOLE,
    MODEL_BY_ROWS, /* every tensor, as FSDP does */
    /* As an engine does: q, k and v lie in one matrix, as do gate and up; o and down are cut by
     * columns; norms and routers are whole. */
    MODEL_TENSOR_PARALLEL
} model_cut;

typedef struct model_storage {
    wsync_device device;
    wsync_dtype dtype; /* bfloat16 or float32 */
    bool transposed;   /* matrices are column-major */
    /* Matrices with such names are held as FP8 and scales, made from `fp8_source`. */
    char fp8[SETTINGS_TEXT_BYTES];
    wsync_dtype fp8_source;
    model_cut cut;
    int64_t part; /* that is held, of `parts` */
    int64_t parts;
} model_storage;

/* Starts zeroed. */
typedef struct model {
    model_storage storage;
    wsync_view *views;
    size_t count;
    uint64_t elements; /* of the whole model, without scales */
    name_filter quantized;
    struct model_tensor *tensors; /* what the views point to */
    void **allocations;
    size_t allocation_count;
} model;

/* Lists the tensors, with no memory behind them. Destroy the model on failure too. */
WSYNC_MUST_USE wsync_status model_describe(model *self, const model_shape *shape,
                                           const model_storage *storage, wsync_error *error);
WSYNC_MUST_USE wsync_status model_allocate(model *self, wsync_error *error);
void model_destroy(model *self);

/* Both are complete on return, and share no code with the library's copies and digests. A bfloat16
 * model holds the rounded values of a float32 one. A difference is WSYNC_ERR_CORRUPT. */
WSYNC_MUST_USE wsync_status model_fill(const model *self, int64_t version, wsync_error *error);
WSYNC_MUST_USE wsync_status model_check(const model *self, int64_t version, wsync_error *error);

#endif
