#include "producer/send/dtype_rules.h"

#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

wsync_status dtype_rules_init(dtype_rules *self, const settings *values, wsync_error *error) {
    self->dtype = values->dtype;
    TRY(name_filter_add_list(&self->kept, values->keep_dtype, error));
    return name_filter_add_list(&self->quantized, values->fp8, error);
}

void dtype_rules_destroy(dtype_rules *self) {
    name_filter_destroy(&self->kept);
    name_filter_destroy(&self->quantized);
}

wsync_status dtype_rules_apply(const dtype_rules *self, const wsync_view *view, wsync_dtype *dtype,
                               wsync_error *error) {
    if (self->quantized.patterns.count == 0 || !name_filter_matches(&self->quantized, view->name)) {
        bool converts = self->dtype != 0 && dtype_is_castable(view->dtype) &&
                        !name_filter_matches(&self->kept, view->name);
        *dtype = converts ? self->dtype : view->dtype;
        return WSYNC_OK;
    }
    *dtype = WSYNC_FLOAT8_E4M3FN;
    return dtype_is_castable(view->dtype) && view->ndim >= 2
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID,
                           "an fp8 pattern matches %.300s, which is %s; only float32, bfloat16 and "
                           "float16 of at least two dimensions can be quantised",
                           view->name, view_describe_whole(view).text);
}

static wsync_status check_patterns(const char *setting, const name_filter *patterns,
                                   const manifest *tensors, wsync_error *error) {
    const char *unused = name_filter_unused(patterns, tensors);
    return unused == NULL
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID,
                           "the %s pattern \"%.300s\" matches no tensor that is published; correct "
                           "or remove it",
                           setting, unused);
}

wsync_status dtype_rules_check_full(const dtype_rules *self, const manifest *tensors,
                                    wsync_error *error) {
    if (tensors->bytes == 0) {
        return error_set(error, WSYNC_ERR_INVALID, "a full update must have some weights, but %s",
                         tensors->count > 0 ? "all its tensors are empty"
                                            : "it has no tensors; if they come from an iterator, "
                                              "make a new one for each version");
    }
    if (self->allows_unused) {
        return WSYNC_OK;
    }
    TRY(check_patterns("fp8", &self->quantized, tensors, error));
    return self->dtype != 0 ? check_patterns("keep_dtype", &self->kept, tensors, error) : WSYNC_OK;
}
