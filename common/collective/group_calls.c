/* The collectives: their arguments are checked here, and the host or the GPU does the rest. */
#include "common/collective/group.h"
#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

static wsync_status check_tensor(const wsync_view *view, const char *role, uint64_t *size,
                                 wsync_error *error) {
    if (!view || view->struct_size < sizeof *view) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the %s is NULL, or did not start from WSYNC_VIEW_INIT", role);
    }
    wsync_status status = view_check_shape(view->dtype, view->ndim, view->shape, size, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "the %s", role);
        return status;
    }
    if (*size > 0 && !view->data) {
        return error_set(error, WSYNC_ERR_INVALID, "the %s has elements, but its data is NULL",
                         role);
    }
    if (!strides_are_row_major(view->ndim, view->shape, view->strides)) {
        return error_set(error, WSYNC_ERR_INVALID, "the %s, %s, is not contiguous; copy it first",
                         role, view_describe(view).text);
    }
    return WSYNC_OK;
}

/* `expected` has the dtype, device and shape that the output must have. */
static wsync_status check_output(const wsync_view *output, const wsync_view *expected,
                                 wsync_error *error) {
    uint64_t size = 0;
    TRY(check_tensor(output, "output", &size, error));
    if (output->dtype != expected->dtype || output->device != expected->device ||
        !shapes_equal(output->ndim, output->shape, expected->ndim, expected->shape)) {
        return error_set(error, WSYNC_ERR_INVALID, "the output must be %s on %s, not %s on %s",
                         view_describe(expected).text, device_name(expected->device).text,
                         view_describe(output).text, device_name(output->device).text);
    }
    return WSYNC_OK;
}

static bool overlap(const void *first, uint64_t first_size, const void *second,
                    uint64_t second_size) {
    return (uintptr_t)first < (uintptr_t)second + second_size &&
           (uintptr_t)second < (uintptr_t)first + first_size;
}

static wsync_status describe_broadcast(const wsync_group *self, const wsync_view *tensor,
                                       int32_t source, group_call *call, wsync_error *error) {
    TRY(check_tensor(tensor, "tensor", &call->size, error));
    if (source < 0 || source >= self->link.ranks) {
        return error_set(error, WSYNC_ERR_INVALID, "the source must be a rank from 0 to %d, not %d",
                         (int)self->link.ranks - 1, (int)source);
    }
    call->detail = (uint64_t)source;
    return WSYNC_OK;
}

static wsync_status describe_gather(const wsync_group *self, const wsync_view *input,
                                    const wsync_view *output, int32_t dim, group_call *call,
                                    wsync_error *error) {
    TRY(check_tensor(input, "input", &call->size, error));
    int64_t shape[WSYNC_MAX_DIMS] = {1};
    int ndim = LARGER(input->ndim, 1);
    for (int axis = 0; axis < input->ndim; axis++) {
        shape[axis] = input->shape[axis];
    }
    if (dim < -ndim || dim >= ndim) {
        return error_set(error, WSYNC_ERR_INVALID, "dim must be from %d to %d for %s, not %d",
                         -ndim, ndim - 1, view_describe(input).text, (int)dim);
    }
    int axis = dim < 0 ? dim + ndim : dim;
    if (!dtype_tensor_bytes(input->dtype, ndim - axis, shape + axis, &call->detail) ||
        __builtin_mul_overflow(shape[axis], self->link.ranks, &shape[axis])) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the rows of %s from dim %d on are too large, or do not fill whole bytes",
                         view_describe(input).text, (int)dim);
    }
    wsync_view expected = {
        .dtype = input->dtype, .device = input->device, .ndim = ndim, .shape = shape};
    TRY(check_output(output, &expected, error));
    bool is_own_part =
        (call->detail == call->size || self->link.ranks == 1) &&
        (uintptr_t)input->data - (uintptr_t)output->data == call->size * (uint64_t)self->link.rank;
    if (!is_own_part &&
        overlap(input->data, call->size, output->data, call->size * (uint64_t)self->link.ranks)) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the input overlaps the output, and is not this rank's part of it");
    }
    return WSYNC_OK;
}

static wsync_status describe_reduce(const wsync_view *input, const wsync_view *output,
                                    wsync_reduction reduction, group_call *call,
                                    wsync_error *error) {
    TRY(check_tensor(input, "input", &call->size, error));
    reduce_type type = REDUCE_FLOAT32;
    if (!call_reduce_type(input->dtype, &type)) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "it takes float32, float16, bfloat16, int32 and int64, not %s",
                         wsync_dtype_name(input->dtype));
    }
    if (reduction != WSYNC_SUM && reduction != WSYNC_MIN && reduction != WSYNC_MAX) {
        return error_set(error, WSYNC_ERR_INVALID, "%d is not a reduction", (int)reduction);
    }
    call->detail = reduction;
    if (output != input) {
        TRY(check_output(output, input, error));
    }
    if (input->data != output->data && overlap(input->data, call->size, output->data, call->size)) {
        return error_set(error, WSYNC_ERR_INVALID, "the output overlaps a part of the input");
    }
    return WSYNC_OK;
}

static wsync_status run_on_gpu(wsync_group *self, const group_call *call, const wsync_view *input,
                               const wsync_view *output, wsync_stream stream, wsync_error *error) {
    if (!self->gpu && gpu_is_capturing(input->device, stream)) {
        error_write(error, WSYNC_ERR_INVALID,
                    "prepare the group for the GPU, or make one call, before capturing a graph");
        return group_refuse(self, call->kind, WSYNC_ERR_INVALID, error);
    }
    if (!self->gpu) {
        TRY(wsync_group_prepare(self, input->device, error));
    }
    gpu_call queued = {*call, input->data, output->data, self->buffers, stream};
    return group_finish(self, call->kind, gpu_run(self->gpu, &queued, &self->failure), error);
}

/* `described` is the status of the check of the arguments. */
static wsync_status run(wsync_group *self, wsync_status described, group_call *call,
                        const wsync_view *input, const wsync_view *output, wsync_stream stream,
                        wsync_error *error) {
    if (described != WSYNC_OK) {
        return group_refuse(self, call->kind, described, error);
    }
    call->dtype = (uint16_t)input->dtype;
    call->on_gpu = input->device != WSYNC_CPU;
    TRY(group_begin(self, call->kind, input->device, error));
    if (call->on_gpu) {
        return run_on_gpu(self, call, input, output, stream, error);
    }
    wsync_status status = host_run(&self->host, call, input->data, output->data, &self->failure);
    return group_finish(self, call->kind, status, error);
}

wsync_status wsync_group_barrier(wsync_group *group, wsync_error *error) {
    TRY(group_begin(group, CALL_BARRIER, WSYNC_CPU, error));
    group_call call = {.kind = CALL_BARRIER};
    return group_finish(group, CALL_BARRIER,
                        rounds_wait_for_all(&group->rounds, &call, 0, &group->failure), error);
}

wsync_status wsync_group_broadcast(wsync_group *group, const wsync_view *tensor, int32_t src,
                                   wsync_stream stream, wsync_error *error) {
    TRY(group_check_handle(group, error));
    group_call call = {.kind = CALL_BROADCAST};
    wsync_status described = describe_broadcast(group, tensor, src, &call, error);
    return run(group, described, &call, tensor, tensor, stream, error);
}

wsync_status wsync_group_all_gather(wsync_group *group, const wsync_view *input,
                                    const wsync_view *output, int32_t dim, wsync_stream stream,
                                    wsync_error *error) {
    TRY(group_check_handle(group, error));
    group_call call = {.kind = CALL_ALL_GATHER};
    wsync_status described = describe_gather(group, input, output, dim, &call, error);
    return run(group, described, &call, input, output, stream, error);
}

wsync_status wsync_group_all_reduce(wsync_group *group, const wsync_view *input,
                                    const wsync_view *output, wsync_reduction op,
                                    wsync_stream stream, wsync_error *error) {
    TRY(group_check_handle(group, error));
    output = output ? output : input;
    group_call call = {.kind = CALL_ALL_REDUCE};
    wsync_status described = describe_reduce(input, output, op, &call, error);
    return run(group, described, &call, input, output, stream, error);
}
