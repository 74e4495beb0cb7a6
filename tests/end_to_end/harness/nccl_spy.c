#include "tests/end_to_end/harness/nccl_spy.h"

#include <arpa/inet.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/collective/gpu/nccl_backend.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/fake_nccl.h"
#include "tests/support/testbed.h"

enum {
    MOST_SPIES = 4096,
    DATAGRAM_BYTES = 1024
};

static struct post {
    const child_process *watched;
    nccl_spy spy;
} * posts;
static nccl_spy *own;
static const nccl_backend *inner;

void nccl_spies_reset(void) {
    posts = mmap(NULL, MOST_SPIES * sizeof *posts, PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(posts != MAP_FAILED);
}

nccl_spy *nccl_spy_of(const child_process *watched) {
    struct post *found = posts;
    while (found->watched && found->watched != watched) {
        found++;
    }
    found->watched = watched;
    return &found->spy;
}

void nccl_spy_await_hold(const child_process *watched) {
    for (int64_t start = clock_now(); !nccl_spy_of(watched)->is_holding; clock_sleep(MILLISECOND)) {
        if (clock_now() - start > 60 * SECOND) {
            ck_abort_msg("%s never came to the call that was to be held", watched->name);
        }
    }
}

static void hold(const _Atomic int *held, int number) {
    while (*held == number) {
        own->is_holding = true;
        clock_sleep(MILLISECOND);
    }
    own->is_holding = false;
}

static wsync_status load(int *version, wsync_error *error) {
    TRY(inner->load(version, error));
    *version += own->version_offset;
    return WSYNC_OK;
}

static wsync_status identify_card(wsync_device device, uint64_t *card, wsync_error *error) {
    TRY(inner->identify_card(device, card, error));
    *card = own->is_mig_slice ? 0 : *card;
    return WSYNC_OK;
}

static wsync_status begin(wsync_device device, const nccl_membership *rank_slot, void **handle,
                          wsync_error *error) {
    own->stays_on_host = rank_slot->stays_on_host;
    hold(&own->held_open, ++own->opens);
    return inner->open(device, rank_slot, handle, error);
}

static void put_on_wire(const nccl_call *call) {
    const char *bytes = fake_gpu_host_address(call->input ? call->input : call->output);
    struct sockaddr_in to = {AF_INET, htons(9), {inet_addr(own->wire_address)}, {0}};
    int wire = socket(AF_INET, SOCK_DGRAM, 0);
    for (uint64_t at = 0; at < call->size; at += DATAGRAM_BYTES) {
        sendto(wire, bytes + at, SMALLER(call->size - at, DATAGRAM_BYTES), 0,
               (struct sockaddr *)&to, sizeof to);
    }
    close(wire);
}

static wsync_status queue(wsync_device device, void *handle, const nccl_call *calls, size_t count,
                          wsync_stream stream, bool *is_busy, wsync_error *error) {
    int number = ++own->calls;
    hold(&own->held_call, number);
    if (number >= own->failing_call && number < own->failing_call + own->failures) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the cable is loose");
    }
    for (size_t i = 0; i < count; i++) {
        own->broadcasts += calls[i].verb == NCCL_CALL_BROADCAST;
        own->sends += calls[i].verb == NCCL_CALL_SEND;
        if (own->wire_address[0] != '\0') {
            put_on_wire(&calls[i]);
        }
    }
    return inner->queue(device, handle, calls, count, stream, is_busy, error);
}

static void end(wsync_device device, void *handle) {
    own->aborts++;
    inner->abort(device, handle);
}

wsync_status nccl_spy_plant(child_process *self, wsync_error *error) {
    (void)error;
    own = nccl_spy_of(self);
    if (own->host[0] == '\0') {
        int cards = fake_gpu_is_installed() ? 1 : suite_count_gpus();
        snprintf(own->host, sizeof own->host, "host-%d", self->number / cards);
    }
    setenv("NCCL_HOSTID", own->host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    if (fake_gpu_is_installed()) {
        fake_nccl_install(FAKE_NCCL_VERSION);
        fake_nccl_report_deaths(own->reports_deaths);
    } else {
        /* Otherwise the heap of each of NCCL's threads keeps up to 64 MiB that it has freed, which
         * malloc_trim does not return, and which would pass for a leak. */
        mallopt(M_TRIM_THRESHOLD, 1 << 20);
    }
    static nccl_backend spying;
    inner = nccl_installed();
    spying = *inner;
    spying.load = load;
    spying.identify_card = identify_card;
    spying.abort = end;
    spying.open = begin;
    spying.queue = queue;
    nccl_install(&spying);
    return WSYNC_OK;
}

wsync_status nccl_spy_measure(child_process *self, wsync_error *error) {
    own->card_bytes = fake_gpu_is_installed() ? fake_gpu_count().live_bytes
                                              : testbed_real_gpu_bytes(self->script.device);
    return child_process_measure(self, error);
}
