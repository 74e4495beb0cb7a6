/* Starting CUDA, entering a GPU's context and reporting errors. Only CUDA builds have this. */
#ifndef COMMON_DEVICE_CUDA_CONTEXT_H
#define COMMON_DEVICE_CUDA_CONTEXT_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "common/base/error.h"

/* The driver's functions that the runtime has no equivalent of. They are found at run time, so that
 * the library loads where there is no driver. */
typedef struct cuda_driver {
    CUresult (*error_text)(CUresult result, const char **text);
    CUresult (*device_at)(CUdevice *device, int ordinal);
    CUresult (*device_uuid)(CUuuid *uuid, CUdevice device);
    CUresult (*device_name)(char *name, int size, CUdevice device);
    CUresult (*retain_primary)(CUcontext *context, CUdevice device);
    CUresult (*current_context)(CUcontext *context);
    CUresult (*push_context)(CUcontext context);
    CUresult (*pop_context)(CUcontext *context);
    CUresult (*pointer_attributes)(unsigned count, CUpointer_attribute *attributes, void **values,
                                   CUdeviceptr pointer);
    CUresult (*address_range)(CUdeviceptr *base, size_t *size, CUdeviceptr pointer);
    __typeof__(cuMemAddressReserve) *reserve_addresses;
    __typeof__(cuMemAddressFree) *free_addresses;
    __typeof__(cuMemCreate) *create_page;
    __typeof__(cuMemRetainAllocationHandle) *retain_page;
    __typeof__(cuMemRelease) *release_page;
    __typeof__(cuMemExportToShareableHandle) *export_page;
    __typeof__(cuMemImportFromShareableHandle) *import_page;
    __typeof__(cuMemMap) *map_page;
    __typeof__(cuMemSetAccess) *set_access;
    __typeof__(cuMemUnmap) *unmap_pages;
} cuda_driver;

/* Makes no context. Fails, with the reason, unless this process can use a GPU. `count` is
 * optional. */
WSYNC_MUST_USE wsync_status cuda_start(const cuda_driver **driver, int *count, wsync_error *error);

/* One of the driver's functions, with the signature that it had in CUDA 12.0; NULL if absent. */
void *cuda_driver_symbol(const char *name);

/* 0 for an address that CUDA does not know. It needs no context. */
uint64_t cuda_pointer_attribute(const void *pointer, CUpointer_attribute attribute);

typedef struct cuda_scope {
    bool pushed;
    enum cudaStreamCaptureMode capture_mode;
} cuda_scope;

/* Between these two, the thread's runtime calls go to the device's primary context, and do not
 * disturb a graph that another thread is capturing. Leave only after entering has succeeded. */
WSYNC_MUST_USE wsync_status cuda_enter(wsync_device device, cuda_scope *scope, wsync_error *error);
void cuda_leave(cuda_scope *scope);

/* A failure reads "cannot <action> on cuda:0: <reason>", and is cleared from the runtime. */
wsync_status cuda_status(cudaError_t result, wsync_device device, const char *action,
                         wsync_error *error);
wsync_status cuda_driver_status(CUresult result, wsync_device device, const char *action,
                                wsync_error *error);

/* Leaves the scope, and gives cuda_status of the call that was made in it. */
wsync_status cuda_finish(cuda_scope *scope, cudaError_t result, wsync_device device,
                         const char *action, wsync_error *error);

#endif
