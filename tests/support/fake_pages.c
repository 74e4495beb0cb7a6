#include "tests/support/fake_pages.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "common/base/memory.h"

enum {
    UNIT = 4096,
    MOST_PAGES = 4096
};

/* What a descriptor's file holds. */
typedef struct page_label {
    int64_t segment;
    uint64_t size;
    int64_t card;
} page_label;

typedef struct mapped_page {
    char *base;
    wsync_device device;
    uint64_t id; /* 0 if it is imported */
    page_label label;
} mapped_page;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static mapped_page pages[MOST_PAGES];
static size_t page_count;
static uint64_t created;
static uint64_t imported;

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

static mapped_page *find(const void *pointer) {
    for (size_t i = 0; i < page_count; i++) {
        if ((uintptr_t)pointer - (uintptr_t)pages[i].base < pages[i].label.size) {
            return &pages[i];
        }
    }
    return NULL;
}

static mapped_page copy_of(const void *pointer) {
    lock();
    const mapped_page *found = find(pointer);
    mapped_page copy = found != NULL ? *found : (mapped_page){0};
    unlock();
    return copy;
}

wsync_device fake_pages_find(const void *pointer, device_allocation *page) {
    mapped_page found = copy_of(pointer);
    *page = (device_allocation){found.base, found.label.size, found.id, true};
    return found.id != 0 ? found.device : WSYNC_CPU;
}

void fake_pages_add_counts(fake_gpu_counts *counts) {
    lock();
    counts->allocations += created;
    counts->imports += imported;
    for (size_t i = 0; i < page_count; i++) {
        counts->live_allocations += pages[i].id != 0;
        counts->live_bytes += pages[i].id != 0 ? pages[i].label.size : 0;
        counts->live_imports += pages[i].id == 0;
    }
    unlock();
}

static void *map_nothing(void *host, uint64_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (host != NULL ? MAP_FIXED : 0);
    return mmap(host, size, PROT_NONE, flags, -1, 0);
}

static void forget_pages(void) {
    page_count = 0;
    unlock();
}

void fake_pages_guard_forks(void) {
    pthread_atfork(lock, unlock, forget_pages);
}

static wsync_status reserve(wsync_device device, uint64_t size, void **range, wsync_error *error) {
    (void)device;
    if (fake_gpu_current_faults().no_pages) {
        return error_set(error, WSYNC_ERR_DEVICE, "the fake GPU has no pages");
    }
    void *host = size % UNIT == 0 ? map_nothing(NULL, size) : MAP_FAILED;
    if (host == MAP_FAILED) {
        return error_set(error, WSYNC_ERR_OUT_OF_MEMORY, "the fake GPU has no such range");
    }
    *range = fake_gpu_device_address(host);
    return WSYNC_OK;
}

static void free_range(wsync_device device, void *range, uint64_t size) {
    (void)device;
    lock();
    for (size_t i = 0; i < page_count; i++) {
        require((uintptr_t)pages[i].base - (uintptr_t)range >= size, "freed a range with a page");
    }
    unlock();
    munmap(fake_gpu_host_address(range), size);
}

static bool attach(mapped_page added, bool is_own) {
    void *host = fake_gpu_host_address(added.base);
    lock();
    require(find(added.base) == NULL && page_count < MOST_PAGES, "there is no room for a page");
    bool is_attached = shmat((int)added.label.segment, host, SHM_REMAP) == host;
    if (is_attached) {
        madvise(host, added.label.size, MADV_DONTFORK);
        added.id = is_own ? ++created : 0;
        imported += !is_own;
        pages[page_count++] = added;
    }
    unlock();
    return is_attached;
}

static wsync_status create(wsync_device device, void *address, uint64_t size, wsync_error *error) {
    int segment =
        fake_gpu_current_faults().out_of_memory ? -1 : shmget(IPC_PRIVATE, size, IPC_CREAT | 0600);
    page_label label = {segment, size, fake_gpu_card(device)};
    bool is_made = segment >= 0 && attach((mapped_page){address, device, 0, label}, true);
    if (segment >= 0) {
        shmctl(segment, IPC_RMID, NULL);
    }
    if (!is_made) {
        return error_set(error, WSYNC_ERR_OUT_OF_MEMORY, "the fake GPU is out of memory");
    }
    memset(fake_gpu_host_address(address), FAKE_GPU_POISON, size);
    return WSYNC_OK;
}

static wsync_status export_page(wsync_device device, void *address, int *descriptor,
                                wsync_error *error) {
    mapped_page found = copy_of(address);
    if (found.device != device) {
        return error_set(error, WSYNC_ERR_DEVICE, "the fake GPU has no page there");
    }
    *descriptor = memfd_create("fake-page", MFD_CLOEXEC);
    if (*descriptor < 0) {
        return error_from_errno(error, "the fake GPU cannot make a descriptor");
    }
    require(write(*descriptor, &found.label, sizeof found.label) > 0, "cannot write a label");
    return WSYNC_OK;
}

static wsync_status import_page(wsync_device device, int descriptor, void *address, uint64_t size,
                                wsync_error *error) {
    mapped_page added = {.base = address, .device = device};
    require(pread(descriptor, &added.label, sizeof added.label, 0) == sizeof added.label,
            "imported what is not a page's descriptor");
    TRY(fake_gpu_check_import(device, (char)added.label.card, error));
    if (added.label.size != size || !attach(added, false)) {
        return error_set(error, WSYNC_ERR_DEVICE, "the fake GPU cannot map the page");
    }
    mprotect(fake_gpu_host_address(address), size, PROT_NONE);
    return WSYNC_OK;
}

static wsync_status allow_reads(wsync_device device, void *address, uint64_t size,
                                wsync_error *error) {
    (void)device, (void)error;
    mprotect(fake_gpu_host_address(address), size, PROT_READ);
    return WSYNC_OK;
}

static void unmap(wsync_device device, void *address, uint64_t size) {
    fake_gpu_synchronize(device);
    lock();
    char *next = address;
    while (next < (char *)address + size) {
        mapped_page *found = find(next);
        require(found != NULL && found->base == next, "unmapped what is not a page");
        next += found->label.size;
        *found = pages[--page_count];
    }
    require(next == (char *)address + size, "unmapped a part of a page");
    map_nothing(fake_gpu_host_address(address), size);
    unlock();
}

const page_ops fake_page_ops = {UNIT,        reserve,     free_range,  create,
                                export_page, import_page, allow_reads, unmap};
