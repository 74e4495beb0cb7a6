#include "common/device/cuda_pages.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "common/device/cuda_context.h"

#define AS_DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

/* Makes a call with `driver` on the device, and returns its status from the calling function. */
#define RETURN_DRIVER_CALL(device, action, call, error)                                            \
    do {                                                                                           \
        const cuda_driver *driver = NULL;                                                          \
        cuda_scope scope;                                                                          \
        TRY(cuda_start(&driver, NULL, error));                                                     \
        TRY(cuda_enter(device, &scope, error));                                                    \
        CUresult result = call;                                                                    \
        cuda_leave(&scope);                                                                        \
        return cuda_driver_status(result, device, action, error);                                  \
    } while (0)

/* The driver gives a page a new buffer id each time that it is mapped, even if the same memory goes
 * back to the same address. Every publish asks this of every page, so it is one call. */
uint64_t cuda_page_id(const void *pointer) {
    const cuda_driver *driver = NULL;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MAPPED,
                                        CU_POINTER_ATTRIBUTE_BUFFER_ID};
    uint64_t is_mapped = 0;
    uint64_t buffer = 0;
    void *values[] = {&is_mapped, &buffer};
    bool is_known = cuda_start(&driver, NULL, NULL) == WSYNC_OK &&
                    driver->pointer_attributes(COUNT_OF(attributes), attributes, values,
                                               (uintptr_t)pointer) == CUDA_SUCCESS;
    return is_known && is_mapped ? buffer : 0;
}

static wsync_status find_bounds(wsync_device device, const void *pointer, CUdeviceptr *base,
                                size_t *size, wsync_error *error) {
    RETURN_DRIVER_CALL(device, "find a page", driver->address_range(base, size, (uintptr_t)pointer),
                       error);
}

wsync_status cuda_find_page(wsync_device device, const void *pointer, device_allocation *page,
                            wsync_error *error) {
    if (cuda_pointer_attribute(pointer, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) != 0) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED, "its memory comes from cudaMallocAsync");
    }
    if (cuda_pointer_attribute(pointer, CU_POINTER_ATTRIBUTE_IS_MANAGED) != 0) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED, "its memory is managed");
    }
    uint64_t id = cuda_page_id(pointer);
    if (id == 0) {
        return error_set(error, WSYNC_ERR_INVALID, "no memory is mapped at %p", pointer);
    }
    uint64_t types = cuda_pointer_attribute(pointer, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES);
    if ((types & AS_DESCRIPTOR) == 0) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "its allocator did not ask cuMemCreate for memory that can be exported as "
                         "a file descriptor");
    }
    CUdeviceptr base = 0;
    size_t size = 0;
    TRY(find_bounds(device, pointer, &base, &size, error));
    *page = (device_allocation){(char *)pointer - ((uintptr_t)pointer - base), size, id, true};
    return WSYNC_OK;
}

static CUmemLocation location_of(wsync_device device) {
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = WSYNC_CUDA_ORDINAL(device)};
}

static wsync_status reserve(wsync_device device, uint64_t size, void **range, wsync_error *error) {
    RETURN_DRIVER_CALL(device, "reserve addresses",
                       driver->reserve_addresses((CUdeviceptr *)range, size, 0, 0, 0), error);
}

static wsync_status free_addresses(wsync_device device, void *range, uint64_t size) {
    RETURN_DRIVER_CALL(device, "clean up", driver->free_addresses((uintptr_t)range, size), NULL);
}

static void free_range(wsync_device device, void *range, uint64_t size) {
    (void)free_addresses(device, range, size);
}

static CUresult set_access(const cuda_driver *driver, wsync_device device, void *address,
                           uint64_t size, CUmemAccess_flags flags) {
    CUmemAccessDesc access = {.location = location_of(device), .flags = flags};
    return driver->set_access((uintptr_t)address, size, &access, 1);
}

/* From here on only the mapping keeps the memory. */
static CUresult map_and_release(const cuda_driver *driver, CUmemGenericAllocationHandle handle,
                                void *address, uint64_t size) {
    CUresult result = driver->map_page((uintptr_t)address, size, 0, handle, 0);
    driver->release_page(handle);
    return result;
}

static CUresult create_at(const cuda_driver *driver, wsync_device device, void *address,
                          uint64_t size) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = AS_DESCRIPTOR,
                                      .location = location_of(device)};
    CUmemGenericAllocationHandle handle = 0;
    CUresult result = driver->create_page(&handle, size, &properties, 0);
    result = result == CUDA_SUCCESS ? map_and_release(driver, handle, address, size) : result;
    if (result != CUDA_SUCCESS) {
        return result;
    }
    result = set_access(driver, device, address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    if (result != CUDA_SUCCESS) {
        driver->unmap_pages((uintptr_t)address, size);
    }
    return result;
}

static wsync_status create(wsync_device device, void *address, uint64_t size, wsync_error *error) {
    char action[64];
    snprintf(action, sizeof action, "allocate %" PRIu64 " bytes", size);
    RETURN_DRIVER_CALL(device, action, create_at(driver, device, address, size), error);
}

static CUresult export_at(const cuda_driver *driver, void *address, int *descriptor) {
    CUmemGenericAllocationHandle handle = 0;
    CUresult result = driver->retain_page(&handle, address);
    if (result == CUDA_SUCCESS) {
        result = driver->export_page(descriptor, handle, AS_DESCRIPTOR, 0);
        driver->release_page(handle);
    }
    return result;
}

static wsync_status export_page(wsync_device device, void *address, int *descriptor,
                                wsync_error *error) {
    RETURN_DRIVER_CALL(device, "make a descriptor for a page",
                       export_at(driver, address, descriptor), error);
}

static CUresult import_at(const cuda_driver *driver, int descriptor, void *address, uint64_t size) {
    CUmemGenericAllocationHandle handle = 0;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the number as a pointer */
    CUresult result = driver->import_page(&handle, (void *)(intptr_t)descriptor, AS_DESCRIPTOR);
    return result == CUDA_SUCCESS ? map_and_release(driver, handle, address, size) : result;
}

static wsync_status import_page(wsync_device device, int descriptor, void *address, uint64_t size,
                                wsync_error *error) {
    RETURN_DRIVER_CALL(device, "map another process's page",
                       import_at(driver, descriptor, address, size), error);
}

static wsync_status allow_reads(wsync_device device, void *address, uint64_t size,
                                wsync_error *error) {
    RETURN_DRIVER_CALL(device, "get access to another process's pages",
                       set_access(driver, device, address, size, CU_MEM_ACCESS_FLAGS_PROT_READ),
                       error);
}

/* cuMemUnmap need not wait for kernels that still read the pages. cudaFree waits for all kernels,
 * and unlike cudaDeviceSynchronize it does not spoil a graph that another thread is capturing. */
static CUresult unmap_when_idle(const cuda_driver *driver, void *address, uint64_t size) {
    void *byte = NULL;
    if (cudaMalloc(&byte, 1) != cudaSuccess || cudaFree(byte) != cudaSuccess) {
        cudaDeviceSynchronize();
        cudaGetLastError();
    }
    return driver->unmap_pages((uintptr_t)address, size);
}

static wsync_status unmap_pages(wsync_device device, void *address, uint64_t size) {
    RETURN_DRIVER_CALL(device, "clean up", unmap_when_idle(driver, address, size), NULL);
}

static void unmap(wsync_device device, void *address, uint64_t size) {
    (void)unmap_pages(device, address, size);
}

const page_ops cuda_page_ops = {.unit = UINT64_C(2) << 20,
                                .reserve = reserve,
                                .free_range = free_range,
                                .create = create,
                                .export_page = export_page,
                                .import_page = import_page,
                                .allow_reads = allow_reads,
                                .unmap = unmap};
