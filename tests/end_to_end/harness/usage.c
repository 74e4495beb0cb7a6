#include "tests/end_to_end/harness/usage.h"

#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/device/device.h"
#include "tests/end_to_end/harness/place.h"

static const gpu_backend *inner;
static gpu_backend counting;
static page_ops counting_pages;
static _Atomic int64_t allocations, imports, launches, objects, mappings;
static void *_Atomic last_exported;

static wsync_status count_object(wsync_status status) {
    objects += status == WSYNC_OK;
    return status;
}

static wsync_status allocate(wsync_device device, uint64_t size, void **memory,
                             wsync_error *error) {
    allocations++;
    return count_object(inner->ops.allocate(device, size, memory, error));
}

static void release(wsync_device device, void *memory) {
    objects -= memory != NULL;
    inner->ops.release(device, memory);
}

static wsync_status export_memory(wsync_device device, void *base, device_handle *handle,
                                  wsync_error *error) {
    last_exported = base;
    return inner->ops.export_memory(device, base, handle, error);
}

static wsync_status import_memory(wsync_device device, const device_handle *handle, uint64_t size,
                                  void **base, wsync_error *error) {
    TRY(inner->ops.import_memory(device, handle, size, base, error));
    imports++;
    mappings++;
    return WSYNC_OK;
}

static void close_import(wsync_device device, void *base) {
    inner->ops.close_import(device, base);
    mappings -= base != NULL;
}

static wsync_status pin(wsync_device device, void *memory, uint64_t size, void **mapped,
                        wsync_error *error) {
    return count_object(inner->ops.pin(device, memory, size, mapped, error));
}

static wsync_status pin_read_only(wsync_device device, void *memory, uint64_t size, void **mapped,
                                  wsync_error *error) {
    return count_object(inner->pin_read_only(device, memory, size, mapped, error));
}

static void unpin(wsync_device device, void *memory) {
    objects--;
    inner->ops.unpin(device, memory);
}

static wsync_status launch(wsync_device device, const copy_launch *work, copy_pool *pool,
                           wsync_stream stream, wsync_error *error) {
    launches++;
    return inner->ops.launch(device, work, pool, stream, error);
}

static wsync_status fence_create(wsync_device device, device_fence **fence, wsync_error *error) {
    return count_object(inner->ops.fence_create(device, fence, error));
}

static void fence_destroy(wsync_device device, device_fence *fence) {
    objects -= fence != NULL;
    inner->ops.fence_destroy(device, fence);
}

static wsync_status stream_create(wsync_device device, wsync_stream *stream, wsync_error *error) {
    return count_object(inner->stream_create(device, stream, error));
}

static void stream_destroy(wsync_device device, wsync_stream stream) {
    objects -= stream != NULL;
    inner->stream_destroy(device, stream);
}

/* The ranges of another process's pages, each of which counts as one mapping. */
static void *_Atomic readable_ranges[64];

static bool replace_readable_range(void *old, void *new) {
    for (size_t i = 0; i < COUNT_OF(readable_ranges); i++) {
        void *expected = old;
        if (atomic_compare_exchange_strong(&readable_ranges[i], &expected, new)) {
            return true;
        }
    }
    return false;
}

static wsync_status reserve(wsync_device device, uint64_t size, void **range, wsync_error *error) {
    return count_object(inner->pages->reserve(device, size, range, error));
}

static void free_range(wsync_device device, void *range, uint64_t size) {
    objects--;
    mappings -= replace_readable_range(range, NULL);
    inner->pages->free_range(device, range, size);
}

static wsync_status create_page(wsync_device device, void *address, uint64_t size,
                                wsync_error *error) {
    allocations++;
    return inner->pages->create(device, address, size, error);
}

static wsync_status export_page(wsync_device device, void *address, int *descriptor,
                                wsync_error *error) {
    last_exported = address;
    return inner->pages->export_page(device, address, descriptor, error);
}

static wsync_status allow_reads(wsync_device device, void *address, uint64_t size,
                                wsync_error *error) {
    imports++;
    mappings += replace_readable_range(NULL, address);
    return inner->pages->allow_reads(device, address, size, error);
}

static void count_page_calls(void) {
    counting_pages = *inner->pages;
    counting_pages.reserve = reserve;
    counting_pages.free_range = free_range;
    counting_pages.create = create_page;
    counting_pages.export_page = export_page;
    counting_pages.allow_reads = allow_reads;
    counting.pages = &counting_pages;
}

void usage_count_gpu_calls(void) {
    if (device_gpus() == &counting) {
        return;
    }
    inner = device_gpus();
    counting = *inner;
    counting.ops.allocate = allocate;
    counting.ops.release = release;
    counting.ops.export_memory = export_memory;
    counting.ops.import_memory = import_memory;
    counting.ops.close_import = close_import;
    counting.ops.pin = pin;
    counting.ops.unpin = unpin;
    counting.ops.launch = launch;
    counting.ops.fence_create = fence_create;
    counting.ops.fence_destroy = fence_destroy;
    counting.pin_read_only = pin_read_only;
    counting.stream_create = stream_create;
    counting.stream_destroy = stream_destroy;
    if (inner->pages != NULL) {
        count_page_calls();
    }
    device_install_gpus(&counting);
}

static int64_t count_entries(const char *path) {
    int64_t count = 0;
    DIR *folder = opendir(path);
    while (folder && readdir(folder)) {
        count++;
    }
    if (folder) {
        closedir(folder);
    }
    return count;
}

static int64_t resident_bytes(void) {
    char line[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    if (file) {
        if (!fgets(line, sizeof line, file)) {
            line[0] = '\0';
        }
        fclose(file);
    }
    const char *second = strchr(line, ' ');
    return second ? strtoll(second, NULL, 10) * sysconf(_SC_PAGESIZE) : 0;
}

typedef struct segments {
    int64_t count;
    int64_t id_sum;
    char *largest;
    uint64_t largest_size;
} segments;

static segments find_segments(void) {
    segments found = {0};
    char line[1024];
    FILE *file = fopen("/proc/self/maps", "r");
    while (file && fgets(line, sizeof line, file)) {
        if (!strstr(line, "/SYSV")) {
            continue;
        }
        char *rest = NULL;
        uint64_t start = strtoull(line, &rest, 16);
        uint64_t size = strtoull(rest + 1, NULL, 16) - start;
        found.count++;
        found.id_sum += strtoll(strchr(strchr(line, ':'), ' '), NULL, 10);
        if (size > found.largest_size) {
            found.largest = (char *)(uintptr_t)start;
            found.largest_size = size;
        }
    }
    if (file) {
        fclose(file);
    }
    return found;
}

usage usage_now(void) {
    segments shared = find_segments();
    /* NCCL's short-lived threads leave freed pages in many of glibc's heaps, which is no leak. */
    (void)malloc_trim(0);
    struct mallinfo2 heap = mallinfo2();
    return (usage){
        .resident_bytes = resident_bytes(),
        .heap_bytes = (int64_t)(heap.uordblks + heap.hblkhd),
        .descriptors = count_entries("/proc/self/fd"),
        .threads = count_entries("/proc/self/task"),
        .host_segments = shared.count,
        .host_segment_ids = shared.id_sum,
        .gpu_allocations = allocations,
        .gpu_imports = imports,
        .gpu_launches = launches,
        .gpu_objects = objects,
        .gpu_mappings = mappings,
    };
}

wsync_status usage_damage_ring(wsync_device device, wsync_error *error) {
    segments shared = find_segments();
    device_allocation ring = {.base = shared.largest, .size = shared.largest_size};
    if (device != WSYNC_CPU) {
        TRY(inner->find_allocation(device, last_exported, &ring, error));
    }
    if (!ring.base) {
        return error_set(error, WSYNC_ERR_INVALID, "the test found no ring");
    }
    char *bytes = NULL;
    TRY(place_allocate(WSYNC_CPU, ring.size, &bytes, error));
    wsync_status status = place_copy_now(device, bytes, ring.base, ring.size, error);
    for (uint64_t i = 0; i < ring.size; i += 64) {
        bytes[i] ^= 1;
    }
    if (status == WSYNC_OK) {
        status = place_copy_now(device, ring.base, bytes, ring.size, error);
    }
    place_release(WSYNC_CPU, bytes);
    return status;
}
