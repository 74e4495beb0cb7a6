#include "common/memory/page_server.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/base/memory.h"
#include "common/base/thread.h"
#include "common/memory/page_socket_file.h"

#define ACCEPT_RETRY_DELAY (10 * MILLISECOND)

enum {
    LISTENERS = 2,
    MOST_CLIENTS = 16 /* at once; others wait in the listener's queue */
};

typedef struct client {
    int socket;
    int64_t deadline;
} client;

struct page_server {
    wsync_device device;
    int64_t timeout;
    page_key key;
    int listeners[LISTENERS]; /* at the abstract address, and at the file unless that is -1 */
    int stop_fd;              /* an eventfd */
    pthread_t thread;
    client clients[MOST_CLIENTS];
    size_t client_count;
    size_t page_count;
    device_allocation pages[];
};

/* The check comes last, since a page is exported by its address, which another may take at any
 * time. */
static wsync_status export_page(const page_server *self, size_t index, int *descriptor,
                                wsync_error *error) {
    const device_allocation *page = &self->pages[index];
    wsync_status status =
        device_gpus()->pages->export_page(self->device, page->base, descriptor, error);
    if (device_gpus()->is_live(page)) {
        return status;
    }
    if (status == WSYNC_OK) {
        close(*descriptor);
    }
    return error_set(error, WSYNC_ERR_INVALID, "the page at %p has been given back", page->base);
}

static wsync_status export_pages(const page_server *self, const page_request *asked,
                                 page_descriptors *made, wsync_error *error) {
    if (asked->first >= self->page_count || asked->count > self->page_count - asked->first) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "there are no such pages");
    }
    for (; made->count < SMALLER(asked->count, PAGES_PER_ANSWER); made->count++) {
        TRY(export_page(self, asked->first + made->count, &made->all[made->count], error));
    }
    return WSYNC_OK;
}

/* False if the connection must end. */
static bool answer_request(const page_server *self, int socket) {
    page_request asked;
    const uint64_t *secret = self->key.secret;
    if (recv(socket, &asked, sizeof asked, 0) != sizeof asked ||
        ((asked.secret[0] ^ secret[0]) | (asked.secret[1] ^ secret[1])) != 0) {
        return false;
    }
    page_answer answer = {0};
    page_descriptors pages;
    wsync_error error = WSYNC_ERROR_INIT;
    page_descriptors_begin(&pages);
    /* A process that is short of descriptors still gets through, a few pages at a time. */
    if (export_pages(self, &asked, &pages, &error) != WSYNC_OK && pages.count == 0) {
        answer.has_failed = true;
        (void)snprintf(answer.reason, sizeof answer.reason, "%.*s", (int)sizeof answer.reason - 1,
                       error.message);
    }
    /* The descriptors that all of a user's processes have in flight count against one limit. */
    bool is_sent =
        page_socket_send_answer(socket, &answer, &pages) ||
        (errno == ETOOMANYREFS && page_socket_send_answer(socket, &answer, &(page_descriptors){0}));
    page_descriptors_end(&pages);
    return is_sent;
}

static void admit(page_server *self, int listener) {
    int socket = page_socket_accept(listener);
    if (socket >= 0) {
        self->clients[self->client_count++] = (client){socket, clock_now() + self->timeout};
    } else if (errno != EACCES) {
        /* With no descriptor to spare, the listener stays readable. */
        clock_sleep(ACCEPT_RETRY_DELAY);
    }
}

static void serve_clients(page_server *self, const struct pollfd *watched) {
    size_t kept = 0;
    for (size_t i = 0; i < self->client_count; i++) {
        client next = self->clients[i];
        bool has_asked = watched[i].revents != 0;
        if (has_asked ? answer_request(self, next.socket) : clock_now() < next.deadline) {
            next.deadline = has_asked ? clock_now() + self->timeout : next.deadline;
            self->clients[kept++] = next;
        } else {
            close(next.socket);
        }
    }
    self->client_count = kept;
}

static void *run(void *context) {
    page_server *self = context;
    for (;;) {
        struct pollfd watched[1 + LISTENERS + MOST_CLIENTS] = {{self->stop_fd, POLLIN, 0}};
        struct pollfd *listeners = watched + 1;
        struct pollfd *clients = listeners + LISTENERS;
        for (size_t i = 0; i < LISTENERS; i++) {
            listeners[i] = (struct pollfd){
                self->client_count < MOST_CLIENTS ? self->listeners[i] : -1, POLLIN, 0};
        }
        int64_t longest = LONGEST_DURATION;
        int64_t now = clock_now();
        for (size_t i = 0; i < self->client_count; i++) {
            clients[i] = (struct pollfd){self->clients[i].socket, POLLIN, 0};
            longest = SMALLER(longest, self->clients[i].deadline - now);
        }
        struct timespec limit = clock_timespec(LARGER(longest, 0));
        (void)ppoll(watched, 1 + LISTENERS + self->client_count, &limit, NULL);
        if (watched[0].revents != 0) {
            return NULL;
        }
        serve_clients(self, clients);
        for (size_t i = 0; i < LISTENERS && self->client_count < MOST_CLIENTS; i++) {
            if (listeners[i].revents != 0) {
                admit(self, self->listeners[i]);
            }
        }
    }
}

static void destroy(page_server *self) {
    for (size_t i = 0; i < self->client_count; i++) {
        close(self->clients[i].socket);
    }
    page_socket_file_remove(self->key.name);
    for (size_t i = 0; i < LISTENERS; i++) {
        if (self->listeners[i] >= 0) {
            /* A forked child may have it open too, and clients must be refused all the same. */
            shutdown(self->listeners[i], SHUT_RDWR);
            close(self->listeners[i]);
        }
    }
    if (self->stop_fd >= 0) {
        close(self->stop_fd);
    }
    free(self);
}

wsync_status page_server_start(page_server **made, wsync_device device,
                               const device_allocation *pages, size_t count, int64_t timeout,
                               wsync_error *error) {
    page_server *self = malloc(sizeof *self + count * sizeof *pages);
    if (self == NULL) {
        return error_no_memory(error);
    }
    *self = (page_server){.device = device,
                          .timeout = timeout,
                          .key = {identity_random(), {identity_random(), identity_random()}},
                          .stop_fd = -1,
                          .page_count = count};
    memcpy(self->pages, pages, count * sizeof *pages);
    self->listeners[1] = page_socket_file_listen(self->key.name);
    if ((self->listeners[0] = page_socket_listen(self->key.name)) < 0 ||
        (self->stop_fd = eventfd(0, EFD_CLOEXEC)) < 0 || !thread_start(&self->thread, run, self)) {
        wsync_status status = error_from_errno(error, "cannot offer the pages on a socket");
        destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

const page_key *page_server_key(const page_server *self) {
    return &self->key;
}

void page_server_stop(page_server *self) {
    if (self != NULL) {
        (void)eventfd_write(self->stop_fd, 1);
        pthread_join(self->thread, NULL);
        destroy(self);
    }
}
