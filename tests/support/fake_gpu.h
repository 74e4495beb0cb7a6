/* GPUs for tests, as late and as strict as CUDA is allowed to be.
 *
 * - Queued work runs only when something depends on it: a fence behind it that has been queried a
 *   few times, a copy into unpinned host memory, or a release. So a missing fence or stream_wait
 *   gives wrong bytes every time.
 * - The host crashes if it touches device memory, and a launch if it touches host memory other than
 *   through the address that `pin` gave.
 * - Fresh memory is poisoned. Handles open in other processes, and not in their own.
 *
 * Each allocation is a System V segment, of which a host has some thousands: cut many tensors from
 * one. As with CUDA, a forked child cannot use its parent's memory. */
#ifndef TESTS_SUPPORT_FAKE_GPU_H
#define TESTS_SUPPORT_FAKE_GPU_H

#include "common/device/device.h"

enum {
    FAKE_GPU_POISON = 0xa5
};

/* Installs the backend. `cards` is like CUDA_VISIBLE_DEVICES, with a digit for each visible card:
 * "0", or "10" for two in reverse, or "" for none. A card has the same UUID in every process.
 * There is no NCCL until fake_nccl_install. */
void fake_gpu_install(const char *cards);
bool fake_gpu_is_installed(void);

/* Ways to go wrong, from now on. */
typedef struct fake_gpu_faults {
    bool unexportable;       /* new allocations are like those of cudaMallocAsync */
    bool refuse_imports;     /* as in a container without the host's IPC */
    bool refuse_peers;       /* no card reaches another's memory */
    bool reach_hidden_cards; /* no fault: otherwise only visible cards are linked */
    bool no_pages;
    bool no_read_only_pins;
    bool out_of_memory;
    bool broken; /* launches and fence queries fail, as after a kernel's fault */
} fake_gpu_faults;
void fake_gpu_set_faults(fake_gpu_faults faults);

/* Later work on the stream cannot run until `duration` from now. */
void fake_gpu_queue_delay(wsync_device device, wsync_stream stream, int64_t duration);

/* For the fake NCCL, whose kernels wait for other processes. `advance` is called with `owned`, one
 * call at a time, until it gives true; then that is freed. Such kernels run in the order in
 * which they were queued, whatever their streams, as on a GPU with one hardware queue. */
void fake_gpu_queue_kernel(wsync_device device, wsync_stream stream, bool (*advance)(void *owned),
                           void *owned);
/* Where such a kernel finds device memory. */
void *fake_gpu_host_address(const void *memory);
/* Waits for all of the device's streams, as cudaDeviceSynchronize does. */
void fake_gpu_synchronize(wsync_device device);

/* For the fake pages. */
void *fake_gpu_device_address(const void *host);
char fake_gpu_card(wsync_device device);
fake_gpu_faults fake_gpu_current_faults(void);
wsync_status fake_gpu_check_import(wsync_device device, char card, wsync_error *error);

/* Of this process. */
typedef struct fake_gpu_counts {
    uint64_t allocations; /* ever made, like the next three */
    uint64_t imports;
    uint64_t launches;
    uint64_t copies;
    uint64_t live_allocations;
    uint64_t live_bytes;
    uint64_t live_imports;
    uint64_t live_pins;
    uint64_t live_fences;
    uint64_t live_streams;
} fake_gpu_counts;
fake_gpu_counts fake_gpu_count(void);

#endif
