#include "common/memory/shared_buffer.h"

#include <inttypes.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/base/identity.h"
#include "common/control/codec.h"
#include "common/memory/page_server.h"

typedef struct ticket_record {
    uint64_t process; /* that made the buffer */
    uint64_t serial;  /* of the buffer in that process */
    uint64_t size;
    span gpu; /* its UUID; empty for host memory */
    span handle;
    span key;   /* of a page server; these two stand in place of `handle` */
    span pages; /* their sizes */
} ticket_record;

static const codec_field ticket_fields[] = {
    CODEC_FIELD(ticket_record, process, CODEC_UINT), CODEC_FIELD(ticket_record, serial, CODEC_UINT),
    CODEC_FIELD(ticket_record, size, CODEC_UINT),    CODEC_FIELD(ticket_record, gpu, CODEC_BYTES),
    CODEC_FIELD(ticket_record, handle, CODEC_BYTES), CODEC_FIELD(ticket_record, key, CODEC_BYTES),
    CODEC_FIELD(ticket_record, pages, CODEC_BYTES),
};
static const codec_schema ticket_schema = {ticket_fields, COUNT_OF(ticket_fields)};

typedef enum region_origin {
    REGION_CREATED,
    REGION_ADOPTED,
    REGION_IMPORTED
} region_origin;

/* One mapping in this process. `users` changes under the registry's lock. */
typedef struct shared_region {
    uint64_t maker; /* the process and serial of its ticket */
    uint64_t serial;
    uint64_t size;
    gpu_uuid gpu;
    device_handle handle;
    region_origin origin;
    wsync_device device;
    void *data;
    uint64_t holder; /* the process that has it mapped, which a forked child is not */
    size_t users;
    bool is_read_only;

    /* If it is made of pages. */
    page_range range;    /* unless they are adopted */
    page_server *server; /* unless they are imported, like the next */
    blob page_sizes;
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

static shared_region own_region(region_origin origin, wsync_device device, void *data,
                                uint64_t size) {
    uint64_t process = identity_of_process();
    return (shared_region){.maker = process,
                           .size = size,
                           .origin = origin,
                           .device = device,
                           .data = data,
                           .holder = process,
                           .users = 1};
}

static void free_contents(shared_region *region) {
    blob_destroy(&region->page_sizes);
    if (region->holder != identity_of_process()) {
        return;
    }
    const device_ops *ops = device_ops_of(region->device);
    page_server_stop(region->server);
    if (region->range.data != NULL) {
        page_range_close(&region->range);
    } else if (region->origin == REGION_CREATED) {
        ops->release(region->device, region->data);
    } else if (region->origin == REGION_IMPORTED) {
        ops->close_import(region->device, region->data);
    }
}

/* Makes the buffer of a region, or frees the region's contents if `status` or this is a failure. */
static wsync_status finish(shared_buffer *self, shared_region *made, wsync_status status,
                           wsync_error *error) {
    shared_region *region = status == WSYNC_OK ? malloc(sizeof *region) : NULL;
    bool is_kept = region != NULL;
    if (is_kept) {
        *region = *made;
    }
    if (is_kept && made->origin != REGION_IMPORTED) {
        lock_registry();
        region->serial = ++last_serial;
        is_kept = tsearch(region, &registry, compare_serials) != NULL;
        unlock_registry();
    }
    if (!is_kept) {
        free(region);
        free_contents(made);
        return status == WSYNC_OK ? error_no_memory(error) : status;
    }
    *self = (shared_buffer){made->data, made->size, made->device, region};
    return WSYNC_OK;
}

/* ---- Sharing ---- */

static wsync_status export_handle(shared_region *region, wsync_error *error) {
    if (region->device != WSYNC_CPU) {
        TRY(device_gpus()->describe(region->device, &region->gpu, NULL, 0, error));
    }
    return device_ops_of(region->device)
        ->export_memory(region->device, region->data, &region->handle, error);
}

static wsync_status offer_pages(shared_region *region, const device_allocation *pages, size_t count,
                                int64_t timeout, wsync_error *error) {
    TRY(device_gpus()->describe(region->device, &region->gpu, NULL, 0, error));
    for (size_t i = 0; i < count; i++) {
        if (!blob_append(&region->page_sizes, &pages[i].size, sizeof pages[i].size)) {
            return error_no_memory(error);
        }
        region->size += pages[i].size;
    }
    return page_server_start(&region->server, region->device, pages, count, timeout, error);
}

wsync_status shared_buffer_create(shared_buffer *self, wsync_device device, uint64_t size,
                                  wsync_error *error) {
    *self = (shared_buffer){0};
    TRY(device_check(device, error));
    void *data = NULL;
    TRY(device_ops_of(device)->allocate(device, size, &data, error));
    shared_region made = own_region(REGION_CREATED, device, data, size);
    return finish(self, &made, export_handle(&made, error), error);
}

static wsync_status create_page(shared_buffer *self, wsync_device device, uint64_t size,
                                int64_t timeout, wsync_error *error) {
    shared_region made = own_region(REGION_CREATED, device, NULL, 0);
    TRY(device_check(device, error));
    TRY(page_range_allocate(&made.range, device, size, error));
    made.data = made.range.data;
    device_allocation page;
    wsync_status status = device_gpus()->find_allocation(device, made.data, &page, error);
    return finish(self, &made,
                  status == WSYNC_OK ? offer_pages(&made, &page, 1, timeout, error) : status,
                  error);
}

wsync_status shared_buffer_create_for_readers(shared_buffer *self, wsync_device device,
                                              uint64_t size, int64_t timeout, wsync_error *error) {
    return device != WSYNC_CPU && create_page(self, device, size, timeout, NULL) == WSYNC_OK
               ? WSYNC_OK
               : shared_buffer_create(self, device, size, error);
}

wsync_status shared_buffer_adopt(shared_buffer *self, wsync_device device,
                                 const device_allocation *allocation, wsync_error *error) {
    *self = (shared_buffer){0};
    if (device == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "host memory cannot be shared after it has been allocated");
    }
    if (allocation->is_page) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "cudaIpc cannot share the memory: it comes from expandable segments or "
                         "another allocator that maps pages");
    }
    TRY(device_check(device, error));
    shared_region made = own_region(REGION_ADOPTED, device, allocation->base, allocation->size);
    return finish(self, &made, export_handle(&made, error), error);
}

wsync_status shared_buffer_adopt_pages(shared_buffer *self, wsync_device device,
                                       const device_allocation *pages, size_t count,
                                       int64_t timeout, wsync_error *error) {
    *self = (shared_buffer){0};
    shared_region made = own_region(REGION_ADOPTED, device, NULL, 0);
    return finish(self, &made, offer_pages(&made, pages, count, timeout, error), error);
}

wsync_status shared_buffer_ticket(const shared_buffer *self, blob *ticket, wsync_error *error) {
    const shared_region *region = self->region;
    ticket_record record = {
        .process = region->maker,
        .serial = region->serial,
        .size = region->size,
        .gpu = {(const char *)&region->gpu, region->device == WSYNC_CPU ? 0 : sizeof region->gpu},
        .pages = blob_span(&region->page_sizes),
    };
    if (region->server != NULL) {
        record.key = (span){(const char *)page_server_key(region->server), sizeof(page_key)};
    } else {
        record.handle = (span){(const char *)&region->handle, sizeof region->handle};
    }
    return codec_encode(&ticket_schema, &record, ticket, error);
}

/* ---- Opening ---- */

/* Describes the region that the ticket asks for, if `device` could use it. */
static wsync_status read_ticket(span ticket, wsync_device device, ticket_record *record,
                                shared_region *wanted, wsync_error *error) {
    TRY(codec_decode(&ticket_schema, ticket, record, error));
    bool on_gpu = record->gpu.size > 0;
    bool is_named = record->key.size > 0 ? on_gpu && record->key.size == sizeof(page_key)
                                         : record->handle.size == sizeof wanted->handle;
    if (!is_named || (on_gpu && record->gpu.size != sizeof wanted->gpu)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "malformed ticket for a shared buffer");
    }
    if (on_gpu != (device != WSYNC_CPU)) {
        return error_set(error, WSYNC_ERR_MISMATCH, "a buffer in %s memory cannot be mapped for %s",
                         on_gpu ? "GPU" : "host", device_name(device).text);
    }
    *wanted = own_region(REGION_IMPORTED, device, NULL, record->size);
    wanted->maker = record->process;
    wanted->serial = record->serial;
    if (record->key.size == 0) {
        memcpy(&wanted->handle, record->handle.data, sizeof wanted->handle);
    }
    if (on_gpu) {
        memcpy(&wanted->gpu, record->gpu.data, sizeof wanted->gpu);
    }
    return device_check(device, error);
}

/* CUDA can map the memory of a GPU that CUDA_VISIBLE_DEVICES hides, if the cards are linked. So a
 * hidden GPU is only the likely cause of a failure, and no reason not to try. */
static wsync_status blame_hidden_gpu(const shared_region *wanted, wsync_status status,
                                     wsync_error *error) {
    gpu_uuid own;
    wsync_device owner = WSYNC_CPU;
    if (status == WSYNC_ERR_DEVICE && wanted->device != WSYNC_CPU &&
        !device_find_gpu(&wanted->gpu, &owner) &&
        device_gpus()->describe(wanted->device, &own, NULL, 0, NULL) == WSYNC_OK) {
        error_add_context(
            error, "IPC handle not found for GPU %s; offered: %s, which this process does not see",
            device_uuid_text(&own).text, device_uuid_text(&wanted->gpu).text);
    }
    return status;
}

static wsync_status open_own(shared_buffer *self, const shared_region *wanted, wsync_error *error) {
    lock_registry();
    shared_region *const *found = (shared_region *const *)tfind(wanted, &registry, compare_serials);
    shared_region *region = found ? *found : NULL;
    bool valid = region && region->holder == wanted->holder && region->size == wanted->size &&
                 region->server == NULL &&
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

static wsync_status open_handle(shared_buffer *self, shared_region *wanted, wsync_error *error) {
    if (wanted->maker == wanted->holder) {
        return open_own(self, wanted, error);
    }
    wsync_status status =
        device_ops_of(wanted->device)
            ->import_memory(wanted->device, &wanted->handle, wanted->size, &wanted->data, error);
    TRY(blame_hidden_gpu(wanted, status, error));
    return finish(self, wanted, WSYNC_OK, error);
}

/* The maker's own process maps them afresh too, and so cannot write to them either. */
static wsync_status open_pages(shared_buffer *self, const ticket_record *record,
                               shared_region *wanted, mapper user, wsync_error *error) {
    page_key key;
    memcpy(&key, record->key.data, sizeof key);
    TRY(blame_hidden_gpu(wanted, page_range_map(&wanted->range, &key, record->pages, user, error),
                         error));
    wanted->data = wanted->range.data;
    wanted->size = wanted->range.size;
    return finish(self, wanted, WSYNC_OK, error);
}

wsync_status shared_buffer_open(shared_buffer *self, span ticket, wsync_device device,
                                wsync_error *error) {
    *self = (shared_buffer){0};
    ticket_record record;
    shared_region wanted;
    TRY(read_ticket(ticket, device, &record, &wanted, error));
    return record.key.size == 0
               ? open_handle(self, &wanted, error)
               : error_set(error, WSYNC_ERR_PROTOCOL, "the shared buffer is only for reading");
}

wsync_status shared_buffer_open_for_reading(shared_buffer *self, span ticket, mapper user,
                                            wsync_error *error) {
    *self = (shared_buffer){0};
    ticket_record record;
    shared_region wanted;
    TRY(read_ticket(ticket, user.device, &record, &wanted, error));
    if (record.key.size > 0) {
        return open_pages(self, &record, &wanted, user, error);
    }
    TRY(open_handle(self, &wanted, error));
    if (user.device == WSYNC_CPU && self->region->origin == REGION_IMPORTED) {
        self->region->is_read_only = mprotect(self->data, self->size, PROT_READ) == 0;
    }
    return WSYNC_OK;
}

wsync_status shared_buffer_pin(shared_buffer *self, wsync_device gpu, void **mapped,
                               wsync_error *error) {
    const gpu_backend *gpus = device_gpus();
    if (self->region->is_read_only) {
        if (gpus->pin_read_only(gpu, self->data, self->size, mapped, NULL) == WSYNC_OK) {
            return WSYNC_OK;
        }
        self->region->is_read_only = mprotect(self->data, self->size, PROT_READ | PROT_WRITE) != 0;
    }
    return gpus->ops.pin(gpu, self->data, self->size, mapped, error);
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
    if (last) {
        free_contents(region);
        free(region);
    }
}
