/* NVIDIA GPUs as devices. */
#include <inttypes.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/device/backends.h"
#include "common/device/cuda_context.h"
#include "common/device/cuda_pages.h"

/* Smaller allocations share a block with their neighbours, and a handle exposes all of it. */
#define ALLOCATION_UNIT (UINT64_C(2) << 20)

_Static_assert(sizeof(cudaIpcMemHandle_t) == sizeof(device_handle), "a handle is CUDA's own");

/* Makes one runtime call on the device, and returns its status from the calling function. */
#define RETURN_CALL(device, action, call, error)                                                   \
    do {                                                                                           \
        cuda_scope scope;                                                                          \
        TRY(cuda_enter(device, &scope, error));                                                    \
        return cuda_finish(&scope, call, device, action, error);                                   \
    } while (0)

/* The same for a call that frees something. Its failure is ignored, since nothing could be done. */
#define CLEAN_UP(device, call)                                                                     \
    do {                                                                                           \
        cuda_scope scope;                                                                          \
        if (cuda_enter(device, &scope, NULL) == WSYNC_OK) {                                        \
            cuda_finish(&scope, call, device, "clean up", NULL);                                   \
        }                                                                                          \
    } while (0)

static wsync_status gpu_count(int *count, wsync_error *error) {
    const cuda_driver *driver = NULL;
    *count = 0;
    return cuda_start(&driver, count, error);
}

static wsync_status gpu_current(wsync_device *device, wsync_error *error) {
    const cuda_driver *driver = NULL;
    TRY(cuda_start(&driver, NULL, error));
    int ordinal = 0;
    cudaError_t result = cudaGetDevice(&ordinal);
    *device = WSYNC_CUDA(ordinal);
    return cuda_status(result, *device, "find the current device", error);
}

static wsync_status gpu_describe(wsync_device device, gpu_uuid *uuid, char *name, size_t name_size,
                                 wsync_error *error) {
    const cuda_driver *driver = NULL;
    TRY(cuda_start(&driver, NULL, error));
    CUdevice gpu = 0;
    CUuuid found;
    TRY(cuda_driver_status(driver->device_at(&gpu, WSYNC_CUDA_ORDINAL(device)), device,
                           "find a GPU", error));
    TRY(cuda_driver_status(driver->device_uuid(&found, gpu), device, "read the UUID", error));
    memcpy(uuid->bytes, found.bytes, sizeof uuid->bytes);
    if (name) {
        char whole[256] = "";
        TRY(cuda_driver_status(driver->device_name(whole, sizeof whole - 1, gpu), device,
                               "read the name", error));
        snprintf(name, name_size, "%s", whole);
    }
    return WSYNC_OK;
}

static wsync_status gpu_allocate(wsync_device device, uint64_t size, void **memory,
                                 wsync_error *error) {
    char action[64];
    snprintf(action, sizeof action, "allocate %" PRIu64 " bytes", size);
    uint64_t rounded = round_up(LARGER(SMALLER(size, (uint64_t)INT64_MAX), 1), ALLOCATION_UNIT);
    RETURN_CALL(device, action, cudaMalloc(memory, rounded), error);
}

static void gpu_release(wsync_device device, void *memory) {
    if (memory) {
        CLEAN_UP(device, cudaFree(memory));
    }
}

/* All zero for an address that CUDA does not know. */
typedef struct pointer_facts {
    CUdeviceptr base;
    size_t size;
    unsigned long long id;
    unsigned memory_type;
    int ordinal;
    uint64_t exportable; /* a boolean of unstated width */
} pointer_facts;

/* One call to the driver, which needs no context for it. */
static wsync_status inspect(wsync_device device, const void *pointer, pointer_facts *facts,
                            wsync_error *error) {
    const cuda_driver *driver = NULL;
    *facts = (pointer_facts){0};
    TRY(cuda_start(&driver, NULL, error));
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
    };
    void *values[] = {&facts->base,        &facts->size,    &facts->id,
                      &facts->memory_type, &facts->ordinal, &facts->exportable};
    return cuda_driver_status(
        driver->pointer_attributes(COUNT_OF(attributes), attributes, values, (uintptr_t)pointer),
        device, "inspect a pointer", error);
}

static wsync_status gpu_find_allocation(wsync_device device, const void *pointer,
                                        device_allocation *allocation, wsync_error *error) {
    pointer_facts facts;
    TRY(inspect(device, pointer, &facts, error));
    if (facts.memory_type != CU_MEMORYTYPE_DEVICE || WSYNC_CUDA(facts.ordinal) != device) {
        return error_set(error, WSYNC_ERR_INVALID, "%p is not in the memory of %s", pointer,
                         device_name(device).text);
    }
    if (!facts.exportable) {
        return cuda_find_page(device, pointer, allocation, error);
    }
    char *base = (char *)pointer - ((uintptr_t)pointer - facts.base);
    *allocation = (device_allocation){.base = base, .size = facts.size, .id = facts.id};
    return WSYNC_OK;
}

/* The driver never reuses a buffer id in a process, so an equal id means the same allocation. */
static bool gpu_is_live(const device_allocation *allocation) {
    uint64_t id = allocation->is_page
                      ? cuda_page_id(allocation->base)
                      : cuda_pointer_attribute(allocation->base, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    return id != 0 && id == allocation->id;
}

static wsync_status gpu_export(wsync_device device, void *base, device_handle *handle,
                               wsync_error *error) {
    *handle = (device_handle){0};
    RETURN_CALL(device, "make a cudaIpc handle",
                cudaIpcGetMemHandle((cudaIpcMemHandle_t *)handle, base), error);
}

/* The driver counts the opens of one handle, and gives the same address for each. But if two
 * threads make the first at once, it refuses one as "already mapped". */
static pthread_mutex_t import_lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t open_in_turn(const cudaIpcMemHandle_t *handle, void **base) {
    pthread_mutex_lock(&import_lock);
    cudaError_t result = cudaIpcOpenMemHandle(base, *handle, cudaIpcMemLazyEnablePeerAccess);
    pthread_mutex_unlock(&import_lock);
    return result;
}

static cudaError_t close_in_turn(void *base) {
    pthread_mutex_lock(&import_lock);
    cudaError_t result = cudaIpcCloseMemHandle(base);
    pthread_mutex_unlock(&import_lock);
    return result;
}

static void gpu_close_import(wsync_device device, void *base) {
    if (base) {
        CLEAN_UP(device, close_in_turn(base));
    }
}

static wsync_status open_handle(wsync_device device, const device_handle *handle, void **base,
                                wsync_error *error) {
    cudaIpcMemHandle_t theirs;
    memcpy(&theirs, handle, sizeof theirs);
    RETURN_CALL(device, "open a cudaIpc handle", open_in_turn(&theirs, base), error);
}

static wsync_status gpu_import(wsync_device device, const device_handle *handle, uint64_t size,
                               void **base, wsync_error *error) {
    void *opened = NULL;
    TRY(open_handle(device, handle, &opened, error));
    pointer_facts facts;
    wsync_status status = inspect(device, opened, &facts, error);
    uint64_t available = facts.base + facts.size - (uintptr_t)opened;
    if (status == WSYNC_OK && size > available) {
        status =
            error_set(error, WSYNC_ERR_PROTOCOL,
                      "the shared memory has %" PRIu64 " bytes, not %" PRIu64, available, size);
    }
    if (status != WSYNC_OK) {
        gpu_close_import(device, opened);
        return status;
    }
    *base = opened;
    return WSYNC_OK;
}

static wsync_status gpu_enable_peer(wsync_device device, wsync_device owner, wsync_error *error) {
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    cudaError_t result = cudaDeviceEnablePeerAccess(WSYNC_CUDA_ORDINAL(owner), 0);
    if (result == cudaErrorPeerAccessAlreadyEnabled) {
        cudaGetLastError();
        result = cudaSuccess;
    }
    return cuda_finish(&scope, result, device, "enable peer access", error);
}

/* CUDA refuses to register a range twice, but a producer and a consumer in one process both pin
 * their ring. So pinned ranges are counted. */
typedef struct pinned_range {
    struct pinned_range *next;
    void *memory;
    uint64_t size;
    wsync_device registrar;
    size_t users;
} pinned_range;

static pthread_mutex_t pin_lock = PTHREAD_MUTEX_INITIALIZER;
static pinned_range *pinned_ranges;

static pinned_range **link_to_range(const void *memory) {
    pinned_range **link = &pinned_ranges;
    while (*link && (*link)->memory != memory) {
        link = &(*link)->next;
    }
    return link;
}

static wsync_status register_range(wsync_device device, void *memory, uint64_t size, unsigned flags,
                                   wsync_error *error) {
    flags |= cudaHostRegisterPortable | cudaHostRegisterMapped;
    RETURN_CALL(device, "pin host memory", cudaHostRegister(memory, size, flags), error);
}

static wsync_status hold_range(wsync_device device, void *memory, uint64_t size, unsigned flags,
                               wsync_error *error) {
    pinned_range **link = link_to_range(memory);
    if (*link) {
        if (size > (*link)->size) {
            return error_set(error, WSYNC_ERR_INVALID, "a shorter range at %p is pinned", memory);
        }
        (*link)->users++;
        return WSYNC_OK;
    }
    pinned_range *range = malloc(sizeof *range);
    wsync_status status =
        range ? register_range(device, memory, size, flags, error) : error_no_memory(error);
    if (status != WSYNC_OK) {
        free(range);
        return status;
    }
    *range = (pinned_range){.memory = memory, .size = size, .registrar = device, .users = 1};
    *link = range;
    return WSYNC_OK;
}

static void gpu_unpin(wsync_device device, void *memory) {
    (void)device;
    pthread_mutex_lock(&pin_lock);
    pinned_range **link = link_to_range(memory);
    pinned_range *range = *link;
    if (range && --range->users == 0) {
        *link = range->next;
        CLEAN_UP(range->registrar, cudaHostUnregister(memory));
        free(range);
    }
    pthread_mutex_unlock(&pin_lock);
}

static wsync_status map_range(wsync_device device, void *memory, void **mapped,
                              wsync_error *error) {
    RETURN_CALL(device, "map host memory", cudaHostGetDevicePointer(mapped, memory, 0), error);
}

static wsync_status pin_with(wsync_device device, void *memory, uint64_t size, unsigned flags,
                             void **mapped, wsync_error *error) {
    pthread_mutex_lock(&pin_lock);
    wsync_status status = hold_range(device, memory, size, flags, error);
    pthread_mutex_unlock(&pin_lock);
    TRY(status);
    status = map_range(device, memory, mapped, error);
    if (status != WSYNC_OK) {
        gpu_unpin(device, memory);
    }
    return status;
}

static wsync_status gpu_pin(wsync_device device, void *memory, uint64_t size, void **mapped,
                            wsync_error *error) {
    return pin_with(device, memory, size, 0, mapped, error);
}

static wsync_status gpu_pin_read_only(wsync_device device, void *memory, uint64_t size,
                                      void **mapped, wsync_error *error) {
    return pin_with(device, memory, size, cudaHostRegisterReadOnly, mapped, error);
}

static wsync_status gpu_copy(wsync_device device, void *target, const void *source, uint64_t size,
                             wsync_stream stream, wsync_error *error) {
    if (size == 0) {
        return WSYNC_OK;
    }
    RETURN_CALL(device, "copy", cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream),
                error);
}

static wsync_status gpu_zero(wsync_device device, void *target, uint64_t size, wsync_stream stream,
                             wsync_error *error) {
    if (size == 0) {
        return WSYNC_OK;
    }
    RETURN_CALL(device, "clear memory", cudaMemsetAsync(target, 0, size, stream), error);
}

static wsync_status gpu_launch(wsync_device device, const copy_launch *launch, copy_pool *pool,
                               wsync_stream stream, wsync_error *error) {
    (void)pool;
    RETURN_CALL(device, "launch the copy kernel", (cudaError_t)copy_on_cuda(launch, stream), error);
}

static wsync_status gpu_find_changes(wsync_device device, const delta_search *search,
                                     wsync_stream stream, wsync_error *error) {
    RETURN_CALL(device, "search for changes", (cudaError_t)delta_find_on_cuda(search, stream),
                error);
}

static wsync_status gpu_apply_changes(wsync_device device, const delta_application *delta,
                                      wsync_stream stream, wsync_error *error) {
    RETURN_CALL(device, "apply changes", (cudaError_t)delta_apply_on_cuda(delta, stream), error);
}

static wsync_status gpu_fence_create(wsync_device device, device_fence **fence,
                                     wsync_error *error) {
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    cudaEvent_t event = NULL;
    cudaError_t result = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    *fence = (device_fence *)event;
    return cuda_finish(&scope, result, device, "create an event", error);
}

static void gpu_fence_destroy(wsync_device device, device_fence *fence) {
    if (fence) {
        CLEAN_UP(device, cudaEventDestroy((cudaEvent_t)fence));
    }
}

static wsync_status gpu_fence_record(wsync_device device, device_fence *fence, wsync_stream stream,
                                     wsync_error *error) {
    RETURN_CALL(device, "record an event", cudaEventRecord((cudaEvent_t)fence, stream), error);
}

static wsync_status gpu_fence_query(wsync_device device, device_fence *fence, bool *passed,
                                    wsync_error *error) {
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    cudaError_t result = cudaEventQuery((cudaEvent_t)fence);
    *passed = result == cudaSuccess;
    if (result == cudaErrorNotReady) {
        cudaGetLastError();
        result = cudaSuccess;
    }
    return cuda_finish(&scope, result, device, "finish the queued work", error);
}

static wsync_status gpu_stream_create(wsync_device device, wsync_stream *stream,
                                      wsync_error *error) {
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    cudaStream_t created = NULL;
    cudaError_t result = cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking);
    *stream = created;
    return cuda_finish(&scope, result, device, "create a stream", error);
}

static void gpu_stream_destroy(wsync_device device, wsync_stream stream) {
    if (stream) {
        CLEAN_UP(device, cudaStreamDestroy(stream));
    }
}

static wsync_status gpu_stream_wait(wsync_device device, wsync_stream stream, device_fence *fence,
                                    wsync_error *error) {
    RETURN_CALL(device, "order two streams", cudaStreamWaitEvent(stream, (cudaEvent_t)fence, 0),
                error);
}

const gpu_backend built_in_gpus = {
    .ops =
        {
            .allocate = gpu_allocate,
            .release = gpu_release,
            .export_memory = gpu_export,
            .import_memory = gpu_import,
            .close_import = gpu_close_import,
            .pin = gpu_pin,
            .unpin = gpu_unpin,
            .copy = gpu_copy,
            .zero = gpu_zero,
            .launch = gpu_launch,
            .fence_create = gpu_fence_create,
            .fence_destroy = gpu_fence_destroy,
            .fence_record = gpu_fence_record,
            .fence_query = gpu_fence_query,
        },
    .pages = &cuda_page_ops,
    .count = gpu_count,
    .current = gpu_current,
    .describe = gpu_describe,
    .find_allocation = gpu_find_allocation,
    .is_live = gpu_is_live,
    .pin_read_only = gpu_pin_read_only,
    .enable_peer = gpu_enable_peer,
    .stream_create = gpu_stream_create,
    .stream_destroy = gpu_stream_destroy,
    .stream_wait = gpu_stream_wait,
    .find_changes = gpu_find_changes,
    .apply_changes = gpu_apply_changes,
};

void device_trace_begin(const char *name) {
    nvtxRangePushA(name);
}

void device_trace_end(void) {
    nvtxRangePop();
}
