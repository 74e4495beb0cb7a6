#include "common/device/cuda_context.h"

#include <pthread.h>
#include <stdatomic.h>

#include "common/base/identity.h"
#include "common/base/memory.h"
#include "common/device/device_name.h"
#include "kernels/delta.h"

enum {
    MAX_GPUS = 128,
    SIGNATURES_VERSION = 12000
};

static cuda_driver functions;
static int gpu_count;
static uint64_t starting_process;
static wsync_error start_failure = WSYNC_ERROR_INIT;
/* Retained on first use and never released: the application shares them. */
static _Atomic(CUcontext) primary_contexts[MAX_GPUS];
static atomic_bool kernel_loaded[MAX_GPUS];
static atomic_int kernel_refusal[MAX_GPUS]; /* a cudaError_t that every launch would give too */

void *cuda_driver_symbol(const char *name) {
    void *symbol = NULL;
#if CUDART_VERSION >= 12050
    cudaError_t result = cudaGetDriverEntryPointByVersion(name, &symbol, SIGNATURES_VERSION,
                                                          cudaEnableDefault, NULL);
#else
    cudaError_t result = cudaGetDriverEntryPoint(name, &symbol, cudaEnableDefault, NULL);
#endif
    return result == cudaSuccess ? symbol : NULL;
}

static void find_functions(void) {
    const struct {
        const char *name;
        void *member;
    } wanted[] = {
        {"cuGetErrorString", &functions.error_text},
        {"cuDeviceGet", &functions.device_at},
        {"cuDeviceGetUuid", &functions.device_uuid},
        {"cuDeviceGetName", &functions.device_name},
        {"cuDevicePrimaryCtxRetain", &functions.retain_primary},
        {"cuCtxGetCurrent", &functions.current_context},
        {"cuCtxPushCurrent", &functions.push_context},
        {"cuCtxPopCurrent", &functions.pop_context},
        {"cuPointerGetAttributes", &functions.pointer_attributes},
        {"cuMemGetAddressRange", &functions.address_range},
        {"cuMemAddressReserve", &functions.reserve_addresses},
        {"cuMemAddressFree", &functions.free_addresses},
        {"cuMemCreate", &functions.create_page},
        {"cuMemRetainAllocationHandle", &functions.retain_page},
        {"cuMemRelease", &functions.release_page},
        {"cuMemExportToShareableHandle", &functions.export_page},
        {"cuMemImportFromShareableHandle", &functions.import_page},
        {"cuMemMap", &functions.map_page},
        {"cuMemSetAccess", &functions.set_access},
        {"cuMemUnmap", &functions.unmap_pages},
    };
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        void *symbol = cuda_driver_symbol(wanted[i].name);
        if (!symbol) {
            error_write(&start_failure, WSYNC_ERR_DEVICE, "the NVIDIA driver lacks %s",
                        wanted[i].name);
            return;
        }
        memcpy(wanted[i].member, (const void *)&symbol, sizeof symbol);
    }
}

static void start_once(void) {
    starting_process = identity_of_process();
    cudaError_t result = cudaGetDeviceCount(&gpu_count);
    int driver_version = 0;
    cudaDriverGetVersion(&driver_version);
    if (result == cudaSuccess && gpu_count > 0) {
        gpu_count = SMALLER(gpu_count, MAX_GPUS);
        find_functions();
    } else if (driver_version == 0) {
        error_write(&start_failure, WSYNC_ERR_DEVICE, "no NVIDIA driver is installed");
    } else if (result == cudaErrorInsufficientDriver) {
        error_write(&start_failure, WSYNC_ERR_DEVICE,
                    "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d; update "
                    "the driver, or build with an older toolkit",
                    driver_version / 1000, driver_version % 1000 / 10, CUDART_VERSION / 1000);
    } else if (result == cudaSuccess || result == cudaErrorNoDevice) {
        error_write(&start_failure, WSYNC_ERR_DEVICE,
                    "no GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)");
    } else {
        error_write(&start_failure, WSYNC_ERR_DEVICE, "CUDA does not start: %s%s",
                    cudaGetErrorString(result),
                    result == cudaErrorInitializationError
                        ? " (was this process forked from one that used CUDA?)"
                        : "");
    }
    cudaGetLastError();
}

wsync_status cuda_start(const cuda_driver **driver, int *count, wsync_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    *driver = &functions;
    if (start_failure.status != WSYNC_OK) {
        return error_copy(error, &start_failure);
    }
    if (starting_process != identity_of_process()) {
        return error_set(error, WSYNC_ERR_DEVICE,
                         "this process was forked from one that used CUDA; spawn it instead");
    }
    if (count) {
        *count = gpu_count;
    }
    return WSYNC_OK;
}

uint64_t cuda_pointer_attribute(const void *pointer, CUpointer_attribute attribute) {
    const cuda_driver *driver = NULL;
    uint64_t value = 0; /* no attribute that is a number is wider */
    void *place = &value;
    return cuda_start(&driver, NULL, NULL) == WSYNC_OK &&
                   driver->pointer_attributes(1, &attribute, &place, (uintptr_t)pointer) ==
                       CUDA_SUCCESS
               ? value
               : 0;
}

static wsync_status refused(bool out_of_memory, const char *reason, wsync_device device,
                            const char *action, wsync_error *error) {
    wsync_status status = out_of_memory ? WSYNC_ERR_OUT_OF_MEMORY : WSYNC_ERR_DEVICE;
    return error_set(error, status, "cannot %s on %s: %s", action, device_name(device).text,
                     reason);
}

wsync_status cuda_status(cudaError_t result, wsync_device device, const char *action,
                         wsync_error *error) {
    if (result == cudaSuccess) {
        return WSYNC_OK;
    }
    cudaGetLastError();
    return refused(result == cudaErrorMemoryAllocation, cudaGetErrorString(result), device, action,
                   error);
}

wsync_status cuda_driver_status(CUresult result, wsync_device device, const char *action,
                                wsync_error *error) {
    if (result == CUDA_SUCCESS) {
        return WSYNC_OK;
    }
    const char *reason = NULL;
    functions.error_text(result, &reason);
    return refused(result == CUDA_ERROR_OUT_OF_MEMORY, reason ? reason : "unknown error", device,
                   action, error);
}

static CUresult primary_context(int ordinal, CUcontext *context) {
    *context = atomic_load(&primary_contexts[ordinal]);
    if (*context) {
        return CUDA_SUCCESS;
    }
    CUdevice gpu = 0;
    CUresult result = functions.device_at(&gpu, ordinal);
    if (result == CUDA_SUCCESS) {
        result = functions.retain_primary(context, gpu);
    }
    if (result == CUDA_SUCCESS) {
        atomic_store(&primary_contexts[ordinal], *context);
    }
    return result;
}

static bool lacks_code(int result) {
    return result == cudaErrorNoKernelImageForDevice || result == cudaErrorUnsupportedPtxVersion ||
           result == cudaErrorJitCompilerNotFound || result == cudaErrorJitCompilationDisabled;
}

/* Any other failure may pass, and is left for the first launch to report. */
static wsync_status load_kernels(wsync_device device, wsync_error *error) {
    int ordinal = WSYNC_CUDA_ORDINAL(device);
    if (!atomic_exchange(&kernel_loaded[ordinal], true)) {
        int result = copy_load_on_cuda();
        result = result == cudaSuccess ? delta_load_on_cuda() : result;
        if (result != cudaSuccess) {
            cudaGetLastError();
        }
        kernel_refusal[ordinal] = lacks_code(result) ? result : cudaSuccess;
    }
    int refusal = kernel_refusal[ordinal];
    return refusal == cudaSuccess
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_DEVICE,
                           "cannot load the kernels on %s: %s; update the NVIDIA driver, or build "
                           "weightsync for this GPU (CMAKE_CUDA_ARCHITECTURES)",
                           device_name(device).text, cudaGetErrorString((cudaError_t)refusal));
}

/* This pushes a context instead of calling cudaSetDevice, since restoring a thread's default,
 * device 0, that way would create a context there. Popping can restore having no context. */
wsync_status cuda_enter(wsync_device device, cuda_scope *scope, wsync_error *error) {
    const cuda_driver *driver = NULL;
    int count = 0;
    TRY(cuda_start(&driver, &count, error));
    if (device <= WSYNC_CPU || WSYNC_CUDA_ORDINAL(device) >= count) {
        return error_set(error, WSYNC_ERR_DEVICE, "%s is not a visible GPU",
                         device_name(device).text);
    }
    CUcontext wanted = NULL;
    CUcontext current = NULL;
    TRY(cuda_driver_status(primary_context(WSYNC_CUDA_ORDINAL(device), &wanted), device,
                           "make a context", error));
    TRY(cuda_driver_status(driver->current_context(&current), device, "find the context", error));
    scope->pushed = current != wanted;
    if (scope->pushed) {
        TRY(cuda_driver_status(driver->push_context(wanted), device, "enter the context", error));
    }
    scope->capture_mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&scope->capture_mode);
    wsync_status status = load_kernels(device, error);
    if (status != WSYNC_OK) {
        cuda_leave(scope);
    }
    return status;
}

void cuda_leave(cuda_scope *scope) {
    cudaThreadExchangeStreamCaptureMode(&scope->capture_mode);
    if (scope->pushed) {
        CUcontext popped = NULL;
        functions.pop_context(&popped);
    }
}

wsync_status cuda_finish(cuda_scope *scope, cudaError_t result, wsync_device device,
                         const char *action, wsync_error *error) {
    wsync_status status = cuda_status(result, device, action, error);
    cuda_leave(scope);
    return status;
}
