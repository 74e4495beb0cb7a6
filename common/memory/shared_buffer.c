#include "common/memory/shared_buffer.h"

#include <inttypes.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "common/base/identity.h"
#include "common/control/codec.h"

typedef struct ticket_record {
    uint64_t process; /* that made the buffer */
    uint64_t serial;  /* of the buffer in that process */
    uint64_t size;
    span gpu; /* its UUID; empty for host memory */
    span handle;
} ticket_record;

static const codec_field ticket_fields[] = {
    CODEC_FIELD(ticket_record, process, CODEC_UINT), CODEC_FIELD(ticket_record, serial, CODEC_UINT),
    CODEC_FIELD(ticket_record, size, CODEC_UINT),    CODEC_FIELD(ticket_record, gpu, CODEC_BYTES),
    CODEC_FIELD(ticket_record, handle, CODEC_BYTES),
};
static const codec_schema ticket_schema = {ticket_fields, COUNT_OF(ticket_fields)};

typedef enum region_origin {
    REGION_CREATED,
    REGION_ADOPTED,
    REGION_IMPORTED
} region_origin;

/* One mapping in this process. Only `users` changes, under the registry's lock. */
typedef struct shared_region {
    uint64_t maker; /* the process and serial of its ticket */
    uint64_t serial;
    uint64_t size;
    gpu_uuid gpu;
    device_handle handle;
    region_origin origin;
    wsync_device device;
    void *data;
    uint64_t mapper; /* the process that has it mapped, which a forked child is not */
    size_t users;
} shared_region;

/* The regions made here, by serial. A process cannot open its own cudaIpc handle. */
static void *registry;
static uint64_t last_serial;
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_now(void) {
    pthread_mutex_lock(&registry_lock);
}

static void unlock_registry(void) {
    pthread_mutex_unlock(&registry_lock);
}

static void guard_forks(void) {
    pthread_atfork(lock_now, unlock_registry, unlock_registry);
}

static void lock_registry(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    lock_now();
}

static int compare_serials(const void *left, const void *right) {
    uint64_t a = ((const shared_region *)left)->serial;
    uint64_t b = ((const shared_region *)right)->serial;
    return (a > b) - (a < b);
}

static wsync_status share(shared_buffer *self, region_origin origin, wsync_device device,
                          void *data, uint64_t size, wsync_error *error) {
    uint64_t process = identity_of_process();
    shared_region made = {.maker = process,
                          .size = size,
                          .origin = origin,
                          .device = device,
                          .data = data,
                          .mapper = process,
                          .users = 1};
    if (device != WSYNC_CPU) {
        TRY(device_gpus()->describe(device, &made.gpu, NULL, 0, error));
    }
    TRY(device_ops_of(device)->export_memory(device, data, &made.handle, error));
    shared_region *region = malloc(sizeof *region);
    if (!region) {
        return error_no_memory(error);
    }
    *region = made;
    lock_registry();
    region->serial = ++last_serial;
    bool listed = tsearch(region, &registry, compare_serials) != NULL;
    unlock_registry();
    if (!listed) {
        free(region);
        return error_no_memory(error);
    }
    *self = (shared_buffer){data, size, device, region};
    return WSYNC_OK;
}

wsync_status shared_buffer_create(shared_buffer *self, wsync_device device, uint64_t size,
                                  wsync_error *error) {
    *self = (shared_buffer){0};
    TRY(device_check(device, error));
    const device_ops *ops = device_ops_of(device);
    void *data = NULL;
    TRY(ops->allocate(device, size, &data, error));
    wsync_status status = share(self, REGION_CREATED, device, data, size, error);
    if (status != WSYNC_OK) {
        ops->release(device, data);
    }
    return status;
}

wsync_status shared_buffer_adopt(shared_buffer *self, wsync_device device,
                                 const device_allocation *allocation, wsync_error *error) {
    *self = (shared_buffer){0};
    if (device == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "host memory cannot be shared after it has been allocated");
    }
    TRY(device_check(device, error));
    return share(self, REGION_ADOPTED, device, allocation->base, allocation->size, error);
}

wsync_status shared_buffer_ticket(const shared_buffer *self, blob *ticket, wsync_error *error) {
    const shared_region *region = self->region;
    ticket_record record = {
        .process = region->maker,
        .serial = region->serial,
        .size = region->size,
        .gpu = {(const char *)&region->gpu, region->device == WSYNC_CPU ? 0 : sizeof region->gpu},
        .handle = {(const char *)&region->handle, sizeof region->handle},
    };
    return codec_encode(&ticket_schema, &record, ticket, error);
}

static wsync_status check_gpu_is_visible(const gpu_uuid *offered, wsync_device device,
                                         wsync_error *error) {
    gpu_uuid own;
    wsync_device owner = WSYNC_CPU;
    TRY(device_check(device, error));
    TRY(device_gpus()->describe(device, &own, NULL, 0, error));
    if (memcmp(&own, offered, sizeof own) == 0 || device_find_gpu(offered, &owner)) {
        return WSYNC_OK;
    }
    return error_set(
        error, WSYNC_ERR_DEVICE,
        "IPC handle not found for GPU %s; offered: %s, which this process does not see",
        device_uuid_text(&own).text, device_uuid_text(offered).text);
}

/* Describes the region that the ticket asks for, if `device` could use it. */
static wsync_status read_ticket(span ticket, wsync_device device, shared_region *wanted,
                                wsync_error *error) {
    ticket_record record;
    TRY(codec_decode(&ticket_schema, ticket, &record, error));
    bool on_gpu = record.gpu.size > 0;
    if (record.handle.size != sizeof wanted->handle ||
        (on_gpu && record.gpu.size != sizeof wanted->gpu)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "malformed ticket for a shared buffer");
    }
    if (on_gpu != (device != WSYNC_CPU)) {
        return error_set(error, WSYNC_ERR_MISMATCH, "a buffer in %s memory cannot be mapped for %s",
                         on_gpu ? "GPU" : "host", device_name(device).text);
    }
    *wanted = (shared_region){.maker = record.process,
                              .serial = record.serial,
                              .size = record.size,
                              .origin = REGION_IMPORTED,
                              .device = device,
                              .mapper = identity_of_process(),
                              .users = 1};
    memcpy(&wanted->handle, record.handle.data, sizeof wanted->handle);
    if (!on_gpu) {
        return WSYNC_OK;
    }
    memcpy(&wanted->gpu, record.gpu.data, sizeof wanted->gpu);
    return check_gpu_is_visible(&wanted->gpu, device, error);
}

static wsync_status open_own(shared_buffer *self, const shared_region *wanted, wsync_error *error) {
    lock_registry();
    shared_region *const *found = (shared_region *const *)tfind(wanted, &registry, compare_serials);
    shared_region *region = found ? *found : NULL;
    bool valid = region && region->mapper == wanted->mapper && region->size == wanted->size &&
                 (region->device == WSYNC_CPU) == (wanted->device == WSYNC_CPU);
    if (valid) {
        region->users++;
    }
    unlock_registry();
    if (!valid) {
        return error_set(error, WSYNC_ERR_PEER, "the shared buffer no longer exists");
    }
    *self = (shared_buffer){region->data, region->size, wanted->device, region};
    wsync_status status = region->device == wanted->device
                              ? WSYNC_OK
                              : device_gpus()->enable_peer(wanted->device, region->device, error);
    if (status != WSYNC_OK) {
        shared_buffer_close(self);
    }
    return status;
}

wsync_status shared_buffer_open(shared_buffer *self, span ticket, wsync_device device,
                                wsync_error *error) {
    *self = (shared_buffer){0};
    shared_region wanted;
    TRY(read_ticket(ticket, device, &wanted, error));
    if (wanted.maker == wanted.mapper) {
        return open_own(self, &wanted, error);
    }
    const device_ops *ops = device_ops_of(device);
    TRY(ops->import_memory(device, &wanted.handle, wanted.size, &wanted.data, error));
    shared_region *region = malloc(sizeof *region);
    if (!region) {
        ops->close_import(device, wanted.data);
        return error_no_memory(error);
    }
    *region = wanted;
    *self = (shared_buffer){region->data, region->size, device, region};
    return WSYNC_OK;
}

shared_buffer shared_buffer_retain(const shared_buffer *self) {
    lock_registry();
    self->region->users++;
    unlock_registry();
    return *self;
}

void shared_buffer_close(shared_buffer *self) {
    shared_region *region = self->region;
    *self = (shared_buffer){0};
    if (!region) {
        return;
    }
    lock_registry();
    bool last = --region->users == 0;
    if (last && region->origin != REGION_IMPORTED) {
        tdelete(region, &registry, compare_serials);
    }
    unlock_registry();
    if (!last) {
        return;
    }
    const device_ops *ops = device_ops_of(region->device);
    bool mapped_here = region->mapper == identity_of_process();
    if (mapped_here && region->origin == REGION_CREATED) {
        ops->release(region->device, region->data);
    } else if (mapped_here && region->origin == REGION_IMPORTED) {
        ops->close_import(region->device, region->data);
    }
    free(region);
}
