#include "python/extension/tensors/torch_metadata.h"

#include <dlfcn.h>

#include "common/base/memory.h"

/* The interface takes the address of a pointer to the record. */
typedef const char *const *torch_handle;

/* Each gives 0 if it succeeds. */
static struct {
    int32_t (*address)(torch_handle, void **);
    int32_t (*dtype)(torch_handle, int32_t *);
    int32_t (*ndim)(torch_handle, int64_t *);
    int32_t (*shape)(torch_handle, int64_t **);
    int32_t (*strides)(torch_handle, int64_t **);
    int32_t (*storage_offset)(torch_handle, int64_t *);
    int32_t (*storage_size)(torch_handle, int64_t *);
} get;

/* Of that pointer in a tensor's Python object; 0 unless it and all the functions were found. */
static size_t record_offset;

static bool find_functions(void) {
    const struct {
        const char *name;
        void *member;
    } wanted[] = {
        {"aoti_torch_get_data_ptr", &get.address},
        {"aoti_torch_get_dtype", &get.dtype},
        {"aoti_torch_get_dim", &get.ndim},
        {"aoti_torch_get_sizes", &get.shape},
        {"aoti_torch_get_strides", &get.strides},
        {"aoti_torch_get_storage_offset", &get.storage_offset},
        {"aoti_torch_get_storage_size", &get.storage_size},
    };
    void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    void *symbol = library;
    for (size_t i = 0; symbol && i < COUNT_OF(wanted); i++) {
        symbol = dlsym(library, wanted[i].name);
        memcpy(wanted[i].member, (const void *)&symbol, sizeof symbol);
    }
    return symbol != NULL;
}

/* Releases of PyTorch keep the pointer in the object's first or second field. */
void torch_metadata_open(PyObject *example, const void *record) {
    const void *const *fields = (const void *const *)(example + 1);
    size_t field = fields[0] == record ? 0 : 1;
    bool is_found = fields[field] == record && find_functions();
    record_offset = is_found ? sizeof(PyObject) + field * sizeof(void *) : 0;
}

static torch_handle handle_of(PyObject *tensor) {
    return (torch_handle)((const char *)tensor + record_offset);
}

/* If PyTorch moves the two fields that are read here, only the prefetching is lost. */
torch_metadata torch_metadata_of(PyObject *tensor) {
    int32_t dtype = 0;
    if (record_offset == 0 || get.dtype(handle_of(tensor), &dtype) != 0) {
        return (torch_metadata){0};
    }
    const char *record = *handle_of(tensor);
    const char *const *fields = (const char *const *)record;
    return (torch_metadata){record, dtype, fields[2], fields[5]};
}

bool torch_metadata_matches(const torch_metadata *known, PyObject *tensor, const wsync_view *view) {
    torch_handle own = handle_of(tensor);
    void *address = NULL;
    int32_t dtype = 0;
    int64_t ndim = 0;
    int64_t *shape = NULL;
    int64_t *strides = NULL;
    /* Devices share one range of addresses, so the same address means the same device. */
    bool same = known->record && *own == known->record && view->data &&
                get.address(own, &address) == 0 && address == view->data &&
                get.dtype(own, &dtype) == 0 && dtype == known->dtype && get.ndim(own, &ndim) == 0 &&
                ndim == view->ndim && get.shape(own, &shape) == 0 &&
                get.strides(own, &strides) == 0;
    for (int64_t i = 0; same && i < ndim; i++) {
        same = shape[i] == view->shape[i] && strides[i] == view->strides[i];
    }
    return same;
}

bool torch_metadata_storage(PyObject *tensor, int64_t *start, int64_t *size) {
    return record_offset != 0 && get.storage_offset(handle_of(tensor), start) == 0 &&
           get.storage_size(handle_of(tensor), size) == 0;
}
