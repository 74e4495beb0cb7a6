#include "common/collective/gpu/nccl_backend.h"

static wsync_status load(int *version, wsync_error *error) {
    *version = 0;
    return error_set(error, WSYNC_ERR_UNSUPPORTED, "NCCL needs a build with CUDA");
}

const nccl_backend built_in_nccl = {.load = load};
