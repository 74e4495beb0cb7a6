#include "common/transport/resources.h"

#include "common/base/identity.h"

static wsync_status claim(resources *self, wsync_device wanted, wsync_error *error) {
    if (wanted == WSYNC_CPU || wanted == self->gpu) {
        return WSYNC_OK;
    }
    if (self->gpu != WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "tensors are on %s, but this end already works with %s; open one end for "
                         "each GPU",
                         device_name(wanted).text, device_name(self->gpu).text);
    }
    TRY(device_check(wanted, error));
    self->gpu = wanted;
    return WSYNC_OK;
}

wsync_status resources_claim_current_gpu(resources *self, wsync_error *error) {
    wsync_device current = self->gpu;
    if (current == WSYNC_CPU) {
        TRY(device_check(WSYNC_CUDA(0), error));
        TRY(device_gpus()->current(&current, error));
    }
    return claim(self, current, error);
}

bool resources_claim_gpu_by_uuid(resources *self, const gpu_uuid *uuid) {
    return self->gpu != WSYNC_CPU || device_find_gpu(uuid, &self->gpu);
}

wsync_status resources_claim_gpu(resources *self, wsync_device wanted, wsync_stream stream,
                                 wsync_error *error) {
    TRY(claim(self, wanted, error));
    return stream != NULL ? resources_claim_current_gpu(self, error) : WSYNC_OK;
}

static wsync_status claim_configured_gpu(resources *self, wsync_error *error) {
    int32_t device = self->values.device;
    if (device == DEVICE_AUTO) {
        return WSYNC_OK;
    }
    wsync_status status = device == DEVICE_ANY_GPU ? resources_claim_current_gpu(self, error)
                                                   : claim(self, device, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "the setting `device` names a GPU that does not work here, so "
                                 "change it or leave it at auto");
    }
    return status;
}

wsync_status resources_resolve_rank(settings *values, wsync_error *error) {
    values->world_size = LARGER(values->world_size, 1);
    if (values->rank < 0 && values->world_size > 1) {
        return error_set(error, WSYNC_ERR_SETTINGS, "world_size is %d, so `rank` must be set too",
                         values->world_size);
    }
    values->rank = LARGER(values->rank, 0);
    if (values->rank >= values->world_size) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "rank is %d, but world_size is only %d; set world_size to the number of "
                         "ranks, and count them from 0",
                         values->rank, values->world_size);
    }
    return WSYNC_OK;
}

wsync_status resources_check_replica(const settings *values, wsync_error *error) {
    if (values->world_size > 1 && values->replica[0] == '\0') {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "world_size is %d, so `replica` must name the replica that this consumer "
                         "is a rank of",
                         values->world_size);
    }
    return WSYNC_OK;
}

wsync_status resources_init(resources *self, const wsync_settings *source, wsync_error *error) {
    self->process = identity_of_process();
    if (source == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "the settings are NULL");
    }
    self->values = *settings_values(source);
    TRY(resources_resolve_rank(&self->values, error));
    TRY(claim_configured_gpu(self, error));
    self->pool = copy_pool_create(self->values.threads);
    return self->pool != NULL ? WSYNC_OK : error_no_memory(error);
}

bool resources_is_inherited(const resources *self) {
    return self->process != identity_of_process();
}

void resources_destroy(resources *self) {
    event_loop_destroy(&self->event_loop);
    if (self->pool != NULL) {
        copy_pool_destroy(self->pool);
    }
}
