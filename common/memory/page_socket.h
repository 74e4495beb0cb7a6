/* The socket over which a process hands out the descriptors of its GPU pages, and the messages on
 * it. It is in the abstract namespace, so it needs no privilege and leaves no file. Nothing here
 * blocks. */
#ifndef COMMON_MEMORY_PAGE_SOCKET_H
#define COMMON_MEMORY_PAGE_SOCKET_H

#include "common/base/error.h"

enum {
    /* Each is open in both processes for a moment, and a process may have few to spare. */
    PAGES_PER_ANSWER = 16
};

/* Any process can list the sockets' names, so only the secret shows that it was given the key. */
typedef struct page_key {
    uint64_t name;
    uint64_t secret[2];
} page_key;

typedef struct page_request {
    uint64_t secret[2];
    uint64_t first;
    uint64_t count;
} page_request;

/* It carries the descriptors of the first of the pages asked for. With none and no failure, the
 * request must be made again. */
typedef struct page_answer {
    uint32_t has_failed;
    char reason[252];
} page_answer;

typedef struct page_descriptors {
    int all[PAGES_PER_ANSWER];
    size_t count;
} page_descriptors;

/* These three give -1, with errno, on failure. Another user's connection fails with EACCES. */
int page_socket_listen(uint64_t name);
int page_socket_accept(int listener);
int page_socket_connect(uint64_t name);

/* Both give false, with errno, on failure. A connection that has ended gives ECONNRESET. */
bool page_socket_send_answer(int socket, const page_answer *answer, const page_descriptors *pages);
bool page_socket_receive_answer(int socket, page_answer *answer, page_descriptors *pages);

/* A descriptor keeps its page's memory, and a forked child that inherited one would never close it.
 * So a fork waits while any thread is between these two. The second closes them all. */
void page_descriptors_begin(page_descriptors *self);
void page_descriptors_end(page_descriptors *self);

#endif
