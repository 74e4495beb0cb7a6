/* The host as a device. Shared memory is System V's: a segment that is marked for removal can still
 * be attached, goes away with its last user however that ends, and is not limited by the size of a
 * container's /dev/shm. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/device/backends.h"

/* This is both the exported handle and the start of the segment. A segment's id can repeat across
 * IPC namespaces, hosts and time, so an importer also compares the random token. */
typedef struct segment_label {
    uint64_t token;
    int64_t id;
} segment_label;

static size_t page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

static segment_label *label_of(void *memory) {
    return (void *)((char *)memory - page_size());
}

/* NULL, with errno, on failure. */
static segment_label *attach(int id, size_t size) {
    void *start = shmat(id, NULL, 0);
    if ((intptr_t)start == -1) {
        return NULL;
    }
    /* A data loader's workers must not keep the memory after their parent has died. */
    madvise(start, size, MADV_DONTFORK);
    madvise(start, size, MADV_HUGEPAGE);
    return start;
}

static wsync_status host_allocate(wsync_device device, uint64_t size, void **memory,
                                  wsync_error *error) {
    (void)device;
    size_t whole = size <= INT64_MAX ? page_size() + size : SIZE_MAX;
    int id = shmget(IPC_PRIVATE, whole, IPC_CREAT | 0600);
    segment_label *label = id < 0 ? NULL : attach(id, whole);
    int cause = errno;
    if (id >= 0) {
        shmctl(id, IPC_RMID, NULL);
    }
    if (!label) {
        errno = cause;
        error_write_errno(error, "cannot allocate %" PRIu64 " bytes of shared memory%s", size,
                          cause == EINVAL || cause == ENOSPC
                              ? " within the limits kernel.shmmax, shmall and shmmni"
                              : "");
        if (error) {
            error->status = WSYNC_ERR_OUT_OF_MEMORY;
        }
        return WSYNC_ERR_OUT_OF_MEMORY;
    }
    *label = (segment_label){identity_random(), id};
    *memory = (char *)label + page_size();
    return WSYNC_OK;
}

static void host_detach(wsync_device device, void *memory) {
    (void)device;
    if (memory) {
        shmdt(label_of(memory));
    }
}

static wsync_status host_export(wsync_device device, void *base, device_handle *handle,
                                wsync_error *error) {
    (void)device, (void)error;
    *handle = (device_handle){0};
    memcpy(handle->bytes, label_of(base), sizeof(segment_label));
    return WSYNC_OK;
}

static wsync_status not_here(wsync_error *error) {
    return error_set(error, WSYNC_ERR_RESOURCE,
                     "the shared memory is not here: its owner has freed it, or is another user, "
                     "or is on another host or in another IPC namespace (containers need "
                     "--ipc=host or a shared one)");
}

static wsync_status host_import(wsync_device device, const device_handle *handle, uint64_t size,
                                void **base, wsync_error *error) {
    (void)device;
    segment_label wanted;
    memcpy(&wanted, handle->bytes, sizeof wanted);
    struct shmid_ds segment;
    if (wanted.token == 0 || wanted.id < 0 || wanted.id > INT32_MAX ||
        shmctl((int)wanted.id, IPC_STAT, &segment) != 0 || segment.shm_perm.cuid != geteuid() ||
        segment.shm_segsz < page_size()) {
        return not_here(error);
    }
    segment_label *label = attach((int)wanted.id, segment.shm_segsz);
    if (!label) {
        return errno == EINVAL || errno == EIDRM
                   ? not_here(error)
                   : error_from_errno(error, "cannot map shared memory");
    }
    uint64_t available = segment.shm_segsz - page_size();
    bool same = label->token == wanted.token;
    if (!same || size > available) {
        shmdt(label);
        return !same ? not_here(error)
                     : error_set(error, WSYNC_ERR_PROTOCOL,
                                 "the shared memory has %" PRIu64 " bytes, not %" PRIu64, available,
                                 size);
    }
    *base = (char *)label + page_size();
    return WSYNC_OK;
}

static wsync_status host_pin(wsync_device device, void *memory, uint64_t size, void **mapped,
                             wsync_error *error) {
    (void)device, (void)size, (void)error;
    *mapped = memory;
    return WSYNC_OK;
}

static void host_unpin(wsync_device device, void *memory) {
    (void)device, (void)memory;
}

static wsync_status host_copy(wsync_device device, void *target, const void *source, uint64_t size,
                              wsync_stream stream, wsync_error *error) {
    (void)device, (void)stream, (void)error;
    if (size > 0) {
        memcpy(target, source, size);
    }
    return WSYNC_OK;
}

static wsync_status host_zero(wsync_device device, void *target, uint64_t size, wsync_stream stream,
                              wsync_error *error) {
    (void)device, (void)stream, (void)error;
    if (size > 0) {
        memset(target, 0, size);
    }
    return WSYNC_OK;
}

static wsync_status host_launch(wsync_device device, const copy_launch *launch, copy_pool *pool,
                                wsync_stream stream, wsync_error *error) {
    (void)device, (void)stream, (void)error;
    copy_on_cpu(launch, pool);
    return WSYNC_OK;
}

/* The host's work is done when it returns, so one fence that has always passed serves everyone. */
static wsync_status host_fence_create(wsync_device device, device_fence **fence,
                                      wsync_error *error) {
    (void)device, (void)error;
    static char passed;
    *fence = (device_fence *)&passed;
    return WSYNC_OK;
}

static void host_fence_destroy(wsync_device device, device_fence *fence) {
    (void)device, (void)fence;
}

static wsync_status host_fence_record(wsync_device device, device_fence *fence, wsync_stream stream,
                                      wsync_error *error) {
    (void)device, (void)fence, (void)stream, (void)error;
    return WSYNC_OK;
}

static wsync_status host_fence_query(wsync_device device, device_fence *fence, bool *passed,
                                     wsync_error *error) {
    (void)device, (void)fence, (void)error;
    *passed = true;
    return WSYNC_OK;
}

const device_ops host_ops = {
    .allocate = host_allocate,
    .release = host_detach,
    .export_memory = host_export,
    .import_memory = host_import,
    .close_import = host_detach,
    .pin = host_pin,
    .unpin = host_unpin,
    .copy = host_copy,
    .zero = host_zero,
    .launch = host_launch,
    .fence_create = host_fence_create,
    .fence_destroy = host_fence_destroy,
    .fence_record = host_fence_record,
    .fence_query = host_fence_query,
};
