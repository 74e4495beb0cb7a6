#include "common/memory/page_range.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define RETRY_DELAY MILLISECOND

static wsync_status reserve(page_range *self, wsync_device device, uint64_t size,
                            wsync_error *error) {
    void *data = NULL;
    TRY(device_gpus()->pages->reserve(device, size, &data, error));
    *self = (page_range){.device = device, .data = data, .size = size};
    return WSYNC_OK;
}

static wsync_status close_on_failure(page_range *self, wsync_status status) {
    if (status != WSYNC_OK) {
        page_range_close(self);
    }
    return status;
}

wsync_status page_range_allocate(page_range *self, wsync_device device, uint64_t size,
                                 wsync_error *error) {
    const page_ops *ops = device_gpus()->pages;
    size = round_up(LARGER(SMALLER(size, (uint64_t)INT64_MAX), 1), ops->unit);
    TRY(reserve(self, device, size, error));
    TRY(close_on_failure(self, ops->create(device, self->data, size, error)));
    self->mapped = size;
    return WSYNC_OK;
}

void page_range_close(page_range *self) {
    if (self->mapped > 0) {
        device_gpus()->pages->unmap(self->device, self->data, self->mapped);
    }
    if (self->data != NULL) {
        device_gpus()->pages->free_range(self->device, self->data, self->size);
    }
    *self = (page_range){0};
}

/* ---- Mapping a server's pages ---- */

typedef struct page_client {
    page_range *range;
    const page_key *key;
    span sizes;
    mapper user;
    int socket;
    size_t count;
    size_t received;
    int64_t deadline;
} page_client;

static uint64_t page_size(span sizes, size_t index) {
    uint64_t size = 0;
    memcpy(&size, sizes.data + index * sizeof size, sizeof size);
    return size;
}

static wsync_status ask_for_the_rest(const page_client *self, wsync_error *error) {
    page_request request = {.secret = {self->key->secret[0], self->key->secret[1]},
                            .first = self->received,
                            .count = self->count - self->received};
    return request.count == 0 || send(self->socket, &request, sizeof request, MSG_NOSIGNAL) >= 0
               ? WSYNC_OK
               : error_from_errno(error, "cannot ask the producer for its pages");
}

static wsync_status await_answer(const page_client *self, wsync_error *error) {
    struct pollfd watched = {self->socket, POLLIN, 0};
    do {
        int64_t now = clock_now();
        TRY(self->user.cancel != NULL ? waiter_check(self->user.cancel, now, error) : WSYNC_OK);
        if (now >= self->deadline) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "the producer sent no page for %g s",
                             clock_seconds(self->user.timeout));
        }
    } while (poll(&watched, 1, (int)(WAITER_INTERVAL / MILLISECOND)) <= 0);
    return WSYNC_OK;
}

/* It asks for the next pages before it maps these, so that both processes work at once. */
static wsync_status map_answer(page_client *self, page_descriptors *pages, wsync_error *error) {
    page_answer answer;
    if (!page_socket_receive_answer(self->socket, &answer, pages)) {
        return error_from_errno(error, "cannot receive the producer's pages");
    }
    if (answer.has_failed) {
        return error_set(error, WSYNC_ERR_PEER, "the producer cannot share a page: %.*s",
                         (int)sizeof answer.reason, answer.reason);
    }
    size_t first = self->received;
    if (pages->count > self->count - first) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer sent too many pages");
    }
    self->received += pages->count;
    TRY(ask_for_the_rest(self, error));
    page_range *range = self->range;
    for (size_t i = 0; i < pages->count; i++) {
        uint64_t size = page_size(self->sizes, first + i);
        TRY(device_gpus()->pages->import_page(range->device, pages->all[i],
                                              range->data + range->mapped, size, error));
        range->mapped += size;
    }
    return WSYNC_OK;
}

static wsync_status map_all(page_client *self, wsync_error *error) {
    TRY(ask_for_the_rest(self, error));
    self->deadline = clock_now() + self->user.timeout;
    while (self->received < self->count) {
        TRY(await_answer(self, error));
        page_descriptors pages;
        page_descriptors_begin(&pages);
        wsync_status status = map_answer(self, &pages, error);
        page_descriptors_end(&pages);
        TRY(status);
        if (pages.count > 0) {
            self->deadline = clock_now() + self->user.timeout;
        } else {
            clock_sleep(RETRY_DELAY);
        }
    }
    const page_range *range = self->range;
    return device_gpus()->pages->allow_reads(range->device, range->data, range->size, error);
}

static wsync_status add_up(span sizes, uint64_t *total, wsync_error *error) {
    bool is_valid = sizes.size > 0 && sizes.size % sizeof(uint64_t) == 0;
    for (size_t i = 0; is_valid && i < sizes.size / sizeof(uint64_t); i++) {
        uint64_t size = page_size(sizes, i);
        is_valid = size > 0 && !__builtin_add_overflow(*total, size, total);
    }
    return is_valid ? WSYNC_OK : error_set(error, WSYNC_ERR_PROTOCOL, "no pages have such sizes");
}

static wsync_status cannot_connect(wsync_error *error) {
    if (errno == ECONNREFUSED || errno == ENOENT) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "the producer's pages are not on offer here (containers must share "
                         "/dev/shm or a network namespace)");
    }
    return errno == EACCES
               ? error_set(error, WSYNC_ERR_RESOURCE, "the producer's pages are another user's")
               : error_from_errno(error, "cannot ask the producer for its pages");
}

wsync_status page_range_map(page_range *self, const page_key *key, span sizes, mapper user,
                            wsync_error *error) {
    uint64_t total = 0;
    TRY(add_up(sizes, &total, error));
    TRY(reserve(self, user.device, total, error));
    page_client client = {.range = self,
                          .key = key,
                          .sizes = sizes,
                          .user = user,
                          .socket = page_socket_connect(key->name),
                          .count = sizes.size / sizeof(uint64_t)};
    if (client.socket < 0) {
        return close_on_failure(self, cannot_connect(error));
    }
    wsync_status status = map_all(&client, error);
    close(client.socket);
    return close_on_failure(self, status);
}
