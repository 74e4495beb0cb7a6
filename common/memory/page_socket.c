#include "common/memory/page_socket.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/memory/page_socket_file.h"

#define SOCKET_FLAGS (SOCK_CLOEXEC | SOCK_NONBLOCK)

static socklen_t write_address(uint64_t name, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                          "weightsync-pages-%016" PRIx64, name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static int give_up(int socket, int cause) {
    if (socket >= 0) {
        close(socket);
    }
    errno = cause;
    return -1;
}

static int keep_if_own_user(int socket) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid()
               ? socket
               : give_up(socket, EACCES);
}

int page_socket_listen(uint64_t name) {
    struct sockaddr_un address;
    socklen_t size = write_address(name, &address);
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0);
    return made >= 0 && bind(made, (struct sockaddr *)&address, size) == 0 &&
                   listen(made, SOMAXCONN) == 0
               ? made
               : give_up(made, errno);
}

int page_socket_accept(int listener) {
    int accepted = accept4(listener, NULL, NULL, SOCKET_FLAGS);
    return accepted >= 0 ? keep_if_own_user(accepted) : -1;
}

static int connect_to(const struct sockaddr_un *address, socklen_t size) {
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0);
    return made >= 0 && connect(made, (const struct sockaddr *)address, size) == 0
               ? keep_if_own_user(made)
               : give_up(made, errno);
}

int page_socket_connect(uint64_t name) {
    struct sockaddr_un address;
    socklen_t size = write_address(name, &address);
    int made = connect_to(&address, size);
    if (made >= 0 || errno != ECONNREFUSED) {
        return made;
    }
    address = page_socket_file_address(name);
    return connect_to(&address, sizeof address);
}

typedef union control_message {
    struct cmsghdr header;
    char room[CMSG_SPACE(PAGES_PER_ANSWER * sizeof(int))];
} control_message;

bool page_socket_send_answer(int socket, const page_answer *answer, const page_descriptors *pages) {
    size_t bytes = pages->count * sizeof(int);
    control_message control;
    memset(&control, 0, sizeof control);
    control.header.cmsg_len = CMSG_LEN(bytes);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(control.room + CMSG_LEN(0), pages->all, bytes);
    struct iovec body = {(void *)answer, sizeof *answer};
    struct msghdr sent = {.msg_iov = &body,
                          .msg_iovlen = 1,
                          .msg_control = bytes > 0 ? &control : NULL,
                          .msg_controllen = bytes > 0 ? CMSG_SPACE(bytes) : 0};
    return sendmsg(socket, &sent, MSG_NOSIGNAL) >= 0;
}

bool page_socket_receive_answer(int socket, page_answer *answer, page_descriptors *pages) {
    control_message control;
    struct iovec body = {answer, sizeof *answer};
    struct msghdr received = {.msg_iov = &body,
                              .msg_iovlen = 1,
                              .msg_control = &control,
                              .msg_controllen = sizeof control};
    ssize_t size = recvmsg(socket, &received, MSG_CMSG_CLOEXEC);
    if (size < 0) {
        return false;
    }
    const struct cmsghdr *header = CMSG_FIRSTHDR(&received);
    if (header != NULL && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        pages->count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(pages->all, control.room + CMSG_LEN(0), pages->count * sizeof(int));
    }
    /* The kernel delivers as many descriptors as there is room for, and the rest can be asked for
     * again. */
    bool has_no_room = (received.msg_flags & MSG_CTRUNC) != 0 && pages->count == 0;
    errno = has_no_room ? EMFILE : ECONNRESET;
    return size == sizeof *answer && !has_no_room;
}

static pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static void before_fork(void) {
    pthread_rwlock_wrlock(&fork_lock);
}

static void after_fork_in_parent(void) {
    pthread_rwlock_unlock(&fork_lock);
}

/* The lock knows its writer by a thread id, which the child does not have. */
static void after_fork_in_child(void) {
    fork_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static void guard_forks(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void page_descriptors_begin(page_descriptors *self) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    pthread_rwlock_rdlock(&fork_lock);
    self->count = 0;
}

void page_descriptors_end(page_descriptors *self) {
    for (size_t i = 0; i < self->count; i++) {
        close(self->all[i]);
    }
    pthread_rwlock_unlock(&fork_lock);
}
