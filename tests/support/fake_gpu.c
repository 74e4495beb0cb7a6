#include "tests/support/fake_gpu.h"

#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/identity.h"
#include "common/base/memory.h"
#include "common/device/backends.h"
#include "tests/support/fake_delta.h"
#include "tests/support/fake_nccl.h"
#include "tests/support/fake_pages.h"
#include "tests/support/fake_stream.h"

/* A device address is the host's plus this, where no process has memory. */
#define DEVICE_BIAS (UINT64_C(1) << 54)

enum {
    QUERIES_BEFORE_RUNNING = 2
};

/* An allocation or a pinned range, by its host address. */
typedef struct range {
    uintptr_t start;
    uint64_t size;
    wsync_device device;
    bool exportable;
    uint64_t id;
    unsigned pins;
} range;

/* Follows the host's handle in a device_handle. */
typedef struct handle_tail {
    uint64_t process;
    char card;
} handle_tail;
#define TAIL_OFFSET (sizeof(device_handle) - sizeof(handle_tail))

struct device_fence {
    wsync_device device;
    fake_point point;
    unsigned queries;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char visible_cards[16];
static fake_gpu_faults faults;
static fake_gpu_counts counts;
static void *allocations;
static void *pinned;

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

static void require(bool condition, const char *rule) {
    if (!condition) {
        fprintf(stderr, "fake GPU: %s\n", rule);
        abort();
    }
}

char fake_gpu_card(wsync_device device) {
    require(device > WSYNC_CPU && (size_t)device <= strlen(visible_cards), "no such device");
    return visible_cards[WSYNC_CUDA_ORDINAL(device)];
}

fake_gpu_faults fake_gpu_current_faults(void) {
    lock();
    fake_gpu_faults now = faults;
    unlock();
    return now;
}

static void *device_address(const void *host) {
    return (void *)((uintptr_t)host + DEVICE_BIAS);
}

static bool is_device_address(const void *address) {
    return (uintptr_t)address >= DEVICE_BIAS;
}

static void *host_address(const void *device) {
    require(is_device_address(device), "a host address was given for device memory");
    return (void *)((uintptr_t)device - DEVICE_BIAS);
}

static void *either_address(const void *address) {
    return is_device_address(address) ? host_address(address) : (void *)address;
}

/* Ranges that overlap are equal. */
static int compare_ranges(const void *left, const void *right) {
    const range *a = left;
    const range *b = right;
    return (a->start >= b->start + b->size) - (b->start >= a->start + a->size);
}

static range *find_range(void *const *tree, const void *host) {
    range wanted = {.start = (uintptr_t)host, .size = 1};
    range *const *found = (range *const *)tfind(&wanted, tree, compare_ranges);
    return found ? *found : NULL;
}

static range *add_range(void **tree, range added) {
    range *kept = fake_allocate_zeroed(sizeof *kept);
    *kept = added;
    range *const *found = (range *const *)tsearch(kept, tree, compare_ranges);
    require(found && *found == kept, "two ranges overlap");
    return kept;
}

static void remove_range(void **tree, range *removed) {
    tdelete(removed, tree, compare_ranges);
    free(removed);
}

static void pause_unlocked(void) {
    unlock();
    clock_sleep(MILLISECOND);
    lock();
}

/* Giving memory back synchronises the device, as cudaFree does. */
static void finish_all(wsync_device device) {
    while (!fake_stream_finish_all(device)) {
        pause_unlocked();
    }
}

static wsync_status fake_allocate(wsync_device device, uint64_t size, void **memory,
                                  wsync_error *error) {
    (void)fake_gpu_card(device);
    if (fake_gpu_current_faults().out_of_memory) {
        return error_set(error, WSYNC_ERR_OUT_OF_MEMORY, "the fake GPU is out of memory");
    }
    void *host = NULL;
    size = LARGER(size, 1);
    TRY(host_ops.allocate(WSYNC_CPU, size, &host, error));
    memset(host, FAKE_GPU_POISON, size);
    lock();
    add_range(&allocations, (range){(uintptr_t)host, size, device, !faults.unexportable,
                                    ++counts.allocations, 0});
    counts.live_allocations++;
    counts.live_bytes += size;
    unlock();
    *memory = device_address(host);
    return WSYNC_OK;
}

static void fake_release(wsync_device device, void *memory) {
    if (!memory) {
        return;
    }
    void *host = host_address(memory);
    lock();
    finish_all(device);
    range *found = find_range(&allocations, host);
    require(found && found->start == (uintptr_t)host, "released what is not an allocation");
    counts.live_allocations--;
    counts.live_bytes -= found->size;
    remove_range(&allocations, found);
    unlock();
    host_ops.release(WSYNC_CPU, host);
}

static wsync_status fake_find_allocation(wsync_device device, const void *pointer,
                                         device_allocation *allocation, wsync_error *error) {
    if (fake_pages_find(pointer, allocation) == device) {
        return WSYNC_OK;
    }
    lock();
    range *found =
        is_device_address(pointer) ? find_range(&allocations, host_address(pointer)) : NULL;
    range facts = found ? *found : (range){0};
    unlock();
    if (facts.device != device) {
        return error_set(error, WSYNC_ERR_INVALID, "%p is not in the memory of %s", pointer,
                         device_name(device).text);
    }
    if (!facts.exportable) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "cudaIpc cannot share the memory: it is as if from cudaMallocAsync");
    }
    *allocation =
        (device_allocation){device_address((void *)facts.start), facts.size, facts.id, false};
    return WSYNC_OK;
}

static bool fake_is_live(const device_allocation *allocation) {
    if (allocation->is_page) {
        device_allocation page;
        return fake_pages_find(allocation->base, &page) != WSYNC_CPU && page.id == allocation->id;
    }
    lock();
    range *found = find_range(&allocations, host_address(allocation->base));
    bool is_live = found && found->id == allocation->id;
    unlock();
    return is_live;
}

static wsync_status fake_export(wsync_device device, void *base, device_handle *handle,
                                wsync_error *error) {
    device_allocation allocation;
    TRY(fake_find_allocation(device, base, &allocation, error));
    require(allocation.base == base, "exported the middle of an allocation");
    TRY(host_ops.export_memory(WSYNC_CPU, host_address(base), handle, error));
    handle_tail tail;
    memset(&tail, 0, sizeof tail);
    tail.process = identity_of_process();
    tail.card = fake_gpu_card(device);
    memcpy(handle->bytes + TAIL_OFFSET, &tail, sizeof tail);
    return WSYNC_OK;
}

static wsync_status check_reach(wsync_device device, char card, wsync_error *error) {
    fake_gpu_faults now = fake_gpu_current_faults();
    bool is_linked = now.reach_hidden_cards || strchr(visible_cards, card) != NULL;
    return card == fake_gpu_card(device) || (is_linked && !now.refuse_peers)
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_DEVICE, "the fake GPU refuses peer access");
}

wsync_status fake_gpu_check_import(wsync_device device, char card, wsync_error *error) {
    return fake_gpu_current_faults().refuse_imports
               ? error_set(error, WSYNC_ERR_DEVICE, "the fake GPU cannot open another's memory")
               : check_reach(device, card, error);
}

static wsync_status fake_enable_peer(wsync_device device, wsync_device owner, wsync_error *error) {
    return check_reach(device, fake_gpu_card(owner), error);
}

static wsync_status fake_import(wsync_device device, const device_handle *handle, uint64_t size,
                                void **base, wsync_error *error) {
    handle_tail tail;
    memcpy(&tail, handle->bytes + TAIL_OFFSET, sizeof tail);
    if (tail.process == identity_of_process()) {
        return error_set(error, WSYNC_ERR_DEVICE, "the fake GPU cannot open a cudaIpc handle");
    }
    TRY(fake_gpu_check_import(device, tail.card, error));
    void *host = NULL;
    TRY(host_ops.import_memory(WSYNC_CPU, handle, size, &host, error));
    lock();
    counts.imports++;
    counts.live_imports++;
    unlock();
    *base = device_address(host);
    return WSYNC_OK;
}

static void fake_close_import(wsync_device device, void *base) {
    if (base) {
        lock();
        finish_all(device);
        counts.live_imports--;
        unlock();
        host_ops.close_import(WSYNC_CPU, host_address(base));
    }
}

static wsync_status fake_pin(wsync_device device, void *memory, uint64_t size, void **mapped,
                             wsync_error *error) {
    (void)error;
    lock();
    range *found = find_range(&pinned, memory);
    if (!found) {
        found = add_range(&pinned, (range){(uintptr_t)memory, size, device, false, 0, 0});
    }
    require(found->start == (uintptr_t)memory && size <= found->size, "pinned ranges overlap");
    found->pins++;
    counts.live_pins++;
    unlock();
    *mapped = device_address(memory);
    return WSYNC_OK;
}

static wsync_status fake_pin_read_only(wsync_device device, void *memory, uint64_t size,
                                       void **mapped, wsync_error *error) {
    return fake_gpu_current_faults().no_read_only_pins
               ? error_set(error, WSYNC_ERR_DEVICE, "the fake GPU cannot pin read-only memory")
               : fake_pin(device, memory, size, mapped, error);
}

static void fake_unpin(wsync_device device, void *memory) {
    lock();
    finish_all(device);
    range *found = find_range(&pinned, memory);
    require(found != NULL, "unpinned what is not pinned");
    counts.live_pins--;
    if (--found->pins == 0) {
        remove_range(&pinned, found);
    }
    unlock();
}

static void queue(wsync_device device, wsync_stream stream, fake_work work) {
    (void)fake_gpu_card(device);
    lock();
    fake_stream_add(fake_stream_find(device, stream), work);
    unlock();
}

static bool is_pageable(const void *address) {
    return !is_device_address(address) && !find_range(&pinned, address);
}

static void *duplicate(const void *bytes, size_t size) {
    return memcpy(fake_allocate_zeroed(size), bytes, size);
}

/* Like CUDA, this has read unpinned memory, or written it, by the time it returns. */
static wsync_status fake_copy(wsync_device device, void *target, const void *source, uint64_t size,
                              wsync_stream stream, wsync_error *error) {
    (void)error;
    if (size == 0) {
        return WSYNC_OK;
    }
    fake_work work = {
        .target = either_address(target), .source = either_address(source), .size = size};
    lock();
    counts.copies++;
    if (is_pageable(source)) {
        work.source = work.owned = duplicate(source, size);
    }
    fake_stream *found = fake_stream_find(device, stream);
    fake_stream_add(found, work);
    fake_point end = fake_stream_end(found);
    while (is_pageable(target) && !fake_stream_reach(end)) {
        pause_unlocked();
    }
    unlock();
    return WSYNC_OK;
}

static wsync_status fake_zero(wsync_device device, void *target, uint64_t size, wsync_stream stream,
                              wsync_error *error) {
    (void)error;
    if (size > 0) {
        queue(device, stream, (fake_work){.target = host_address(target), .size = size});
    }
    return WSYNC_OK;
}

static wsync_status check_health(wsync_error *error) {
    return fake_gpu_current_faults().broken
               ? error_set(error, WSYNC_ERR_DEVICE, "the fake GPU has faulted")
               : WSYNC_OK;
}

static wsync_status fake_launch(wsync_device device, const copy_launch *launch, copy_pool *pool,
                                wsync_stream stream, wsync_error *error) {
    (void)pool;
    TRY(check_health(error));
    if (launch->batch.tiles == 0) {
        return WSYNC_OK;
    }
    fake_work work = {.launch = *launch};
    work.launch.source_base -= DEVICE_BIAS;
    work.launch.target_base -= DEVICE_BIAS;
    work.launch.digests = launch->digests ? host_address(launch->digests) : NULL;
    if (launch->uploaded) {
        work.launch.uploaded = host_address(launch->uploaded);
    } else {
        const char *batch = (const char *)launch->table->bytes + launch->batch.start;
        work.launch.uploaded = work.owned = duplicate(batch, launch->batch.size);
        work.launch.batch.start = 0;
    }
    lock();
    counts.launches++;
    fake_stream_add(fake_stream_find(device, stream), work);
    unlock();
    return WSYNC_OK;
}

static wsync_status fake_fence_create(wsync_device device, device_fence **fence,
                                      wsync_error *error) {
    (void)error, (void)fake_gpu_card(device);
    *fence = fake_allocate_zeroed(sizeof **fence);
    (*fence)->device = device;
    lock();
    counts.live_fences++;
    unlock();
    return WSYNC_OK;
}

static void fake_fence_destroy(wsync_device device, device_fence *fence) {
    (void)device;
    lock();
    counts.live_fences -= fence != NULL;
    unlock();
    free(fence);
}

static wsync_status fake_fence_record(wsync_device device, device_fence *fence, wsync_stream stream,
                                      wsync_error *error) {
    (void)error;
    require(fence->device == device, "a fence was recorded on another device");
    lock();
    fence->point = fake_stream_end(fake_stream_find(device, stream));
    fence->queries = 0;
    unlock();
    return WSYNC_OK;
}

static wsync_status fake_fence_query(wsync_device device, device_fence *fence, bool *passed,
                                     wsync_error *error) {
    (void)device;
    TRY(check_health(error));
    lock();
    *passed = !fence->point.stream ||
              (++fence->queries > QUERIES_BEFORE_RUNNING && fake_stream_reach(fence->point));
    unlock();
    return WSYNC_OK;
}

static wsync_status fake_count(int *count, wsync_error *error) {
    *count = (int)strlen(visible_cards);
    return *count > 0 ? WSYNC_OK : error_set(error, WSYNC_ERR_DEVICE, "no GPU is visible");
}

static wsync_status fake_current(wsync_device *device, wsync_error *error) {
    int count = 0;
    *device = WSYNC_CUDA(0);
    return fake_count(&count, error);
}

static wsync_status fake_describe(wsync_device device, gpu_uuid *uuid, char *name, size_t name_size,
                                  wsync_error *error) {
    TRY(device_check(device, error));
    memset(uuid->bytes, 0xf0 + fake_gpu_card(device) - '0', sizeof uuid->bytes);
    if (name) {
        snprintf(name, name_size, "Fake GPU %c", fake_gpu_card(device));
    }
    return WSYNC_OK;
}

static wsync_status fake_create_stream(wsync_device device, wsync_stream *stream,
                                       wsync_error *error) {
    (void)error, (void)fake_gpu_card(device);
    lock();
    *stream = fake_stream_create(device);
    counts.live_streams++;
    unlock();
    return WSYNC_OK;
}

static void fake_destroy_stream(wsync_device device, wsync_stream stream) {
    if (stream) {
        lock();
        fake_stream_destroy(fake_stream_find(device, stream));
        counts.live_streams--;
        unlock();
    }
}

static wsync_status fake_wait(wsync_device device, wsync_stream stream, device_fence *fence,
                              wsync_error *error) {
    (void)error;
    lock();
    fake_stream_add(fake_stream_find(device, stream), (fake_work){.after = fence->point});
    unlock();
    return WSYNC_OK;
}

static const gpu_backend fake_gpus = {
    .ops = {fake_allocate, fake_release, fake_export, fake_import, fake_close_import, fake_pin,
            fake_unpin, fake_copy, fake_zero, fake_launch, fake_fence_create, fake_fence_destroy,
            fake_fence_record, fake_fence_query},
    .pages = &fake_page_ops,
    .count = fake_count,
    .current = fake_current,
    .describe = fake_describe,
    .find_allocation = fake_find_allocation,
    .is_live = fake_is_live,
    .pin_read_only = fake_pin_read_only,
    .enable_peer = fake_enable_peer,
    .stream_create = fake_create_stream,
    .stream_destroy = fake_destroy_stream,
    .stream_wait = fake_wait,
    .find_changes = fake_find_changes,
    .apply_changes = fake_apply_changes,
};

static void guard_forks(void) {
    pthread_atfork(lock, unlock, unlock);
    fake_pages_guard_forks();
}

static bool is_installed;

bool fake_gpu_is_installed(void) {
    return is_installed;
}

void fake_gpu_install(const char *cards) {
    is_installed = true;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    snprintf(visible_cards, sizeof visible_cards, "%s", cards);
    device_install_gpus(&fake_gpus);
    fake_nccl_install(0);
}

void fake_gpu_set_faults(fake_gpu_faults wanted) {
    lock();
    faults = wanted;
    unlock();
}

void fake_gpu_queue_delay(wsync_device device, wsync_stream stream, int64_t duration) {
    queue(device, stream, (fake_work){.not_before = clock_now() + duration});
}

void fake_gpu_queue_kernel(wsync_device device, wsync_stream stream, bool (*advance)(void *owned),
                           void *owned) {
    static fake_point last_kernel;
    lock();
    fake_stream *found = fake_stream_find(device, stream);
    fake_stream_add(found, (fake_work){.after = last_kernel, .advance = advance, .owned = owned});
    last_kernel = fake_stream_end(found);
    unlock();
}

void *fake_gpu_host_address(const void *memory) {
    return host_address(memory);
}

void *fake_gpu_device_address(const void *host) {
    return device_address(host);
}

void fake_gpu_synchronize(wsync_device device) {
    lock();
    finish_all(device);
    unlock();
}

fake_gpu_counts fake_gpu_count(void) {
    lock();
    fake_gpu_counts now = counts;
    unlock();
    fake_pages_add_counts(&now);
    return now;
}
