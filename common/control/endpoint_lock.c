#include "common/control/endpoint_lock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/log.h"

enum {
    LOCK_ATTEMPTS = 100
};

/* Guards the list of held locks. It is locked from before a lock's descriptors exist until the lock
 * is listed, so that a forked child never has descriptors that are not listed. */
static pthread_mutex_t held_mutex = PTHREAD_MUTEX_INITIALIZER;
static endpoint_lock *held_locks;

/* An accepted connection has the same local address as its listener, or one that it covers. */
static bool covers(const socket_address *bound, const socket_address *own) {
    if (bound->any.sa_family != own->any.sa_family) {
        return false;
    }
    if (bound->any.sa_family == AF_INET) {
        return bound->ipv4.sin_port == own->ipv4.sin_port &&
               (bound->ipv4.sin_addr.s_addr == INADDR_ANY ||
                bound->ipv4.sin_addr.s_addr == own->ipv4.sin_addr.s_addr);
    }
    if (bound->any.sa_family == AF_INET6) {
        return bound->ipv6.sin6_port == own->ipv6.sin6_port &&
               (IN6_IS_ADDR_UNSPECIFIED(&bound->ipv6.sin6_addr) ||
                IN6_ARE_ADDR_EQUAL(&bound->ipv6.sin6_addr, &own->ipv6.sin6_addr));
    }
    return strncmp(bound->local.sun_path, own->local.sun_path, sizeof own->local.sun_path) == 0;
}

static bool read_own_address(int descriptor, socket_address *own) {
    memset(own, 0, sizeof *own);
    own->size = sizeof own->local;
    return getsockname(descriptor, &own->any, &own->size) == 0;
}

static void close_if_ours(int descriptor) {
    socket_address own;
    int type = 0;
    socklen_t size = sizeof type;
    if (!read_own_address(descriptor, &own) ||
        getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &size) != 0 || type != SOCK_STREAM) {
        return;
    }
    for (const endpoint_lock *held = held_locks; held; held = held->next) {
        if (covers(&held->bound, &own)) {
            close(descriptor);
            return;
        }
    }
}

/* ZeroMQ does not say which connections it has, so they are found by their address. This runs in a
 * forked child, where readdir's malloc is not safe. */
static void close_our_sockets(void) {
    int folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) {
        return;
    }
    _Alignas(struct dirent64) char entries[4096];
    for (long size = 0; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
        for (long at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)(entries + at);
            if (entry->d_name[0] != '.') {
                close_if_ours((int)strtol(entry->d_name, NULL, 10));
            }
            at += entry->d_reclen;
        }
    }
    close(folder);
}

static void lock_list(void) {
    pthread_mutex_lock(&held_mutex);
}

static void unlock_list(void) {
    pthread_mutex_unlock(&held_mutex);
}

static void drop_all_in_child(void) {
    if (held_locks) {
        close_our_sockets();
    }
    for (; held_locks; held_locks = held_locks->next) {
        held_locks->held = false;
        if (held_locks->lock >= 0) {
            close(held_locks->lock);
        }
    }
    unlock_list();
}

static void install_fork_handlers(void) {
    pthread_atfork(lock_list, unlock_list, drop_all_in_child);
}

static wsync_status in_use(wsync_error *error) {
    return error_set(error, WSYNC_ERR_IN_USE,
                     "it is already in use; stop what listens there, or choose another endpoint");
}

static wsync_status try_lock(int file, const char *path, bool *current, wsync_error *error) {
    struct stat opened;
    struct stat named;
    if (fstat(file, &opened) != 0 || !S_ISREG(opened.st_mode) || opened.st_uid != geteuid()) {
        return error_set(error, WSYNC_ERR_RESOURCE, "%s is not a lock file of this user", path);
    }
    if (flock(file, LOCK_EX | LOCK_NB) != 0) {
        return errno == EWOULDBLOCK ? in_use(error)
                                    : error_from_errno(error, "cannot lock %s", path);
    }
    /* An owner unlinks the file before it unlocks, so a lock on an unlinked file means nothing. */
    *current =
        lstat(path, &named) == 0 && named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
    return WSYNC_OK;
}

static wsync_status take_lock(endpoint_lock *self, const char *path, wsync_error *error) {
    snprintf(self->lock_path, sizeof self->lock_path, "%s" ENDPOINT_LOCK_SUFFIX, path);
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        int file = open(self->lock_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (file < 0) {
            return error_from_errno(error, "cannot create %s", self->lock_path);
        }
        bool current = false;
        wsync_status status = try_lock(file, self->lock_path, &current, error);
        if (current) {
            self->lock = file;
            return WSYNC_OK;
        }
        close(file);
        TRY(status);
    }
    return in_use(error);
}

static void drop_lock(endpoint_lock *self) {
    if (self->lock >= 0) {
        unlink(self->lock_path);
        close(self->lock);
    }
}

static int new_socket(int family) {
    return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

/* The lock says that no weightsync listens here, but the path may be something else's. */
static wsync_status remove_stale_socket(const socket_address *address, wsync_error *error) {
    const char *path = address->local.sun_path;
    struct stat about;
    if (lstat(path, &about) != 0) {
        return WSYNC_OK;
    }
    if (!S_ISSOCK(about.st_mode) || about.st_uid != geteuid()) {
        return error_set(error, WSYNC_ERR_RESOURCE, "%s exists and is not a socket of this user",
                         path);
    }
    int probe = new_socket(AF_UNIX);
    if (probe < 0) {
        return error_from_errno(error, "cannot make a socket");
    }
    bool dead = connect(probe, &address->any, address->size) != 0 && errno == ECONNREFUSED;
    close(probe);
    if (!dead) {
        return in_use(error);
    }
    return unlink(path) == 0 ? WSYNC_OK : error_from_errno(error, "cannot remove %s", path);
}

/* "*" is both families, on a host that has both. */
static int new_socket_for_all(socket_address *address) {
    int made = new_socket(AF_INET6);
    if (made < 0) {
        return new_socket(AF_INET);
    }
    int off = 0;
    setsockopt(made, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    address->ipv6 =
        (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = address->ipv4.sin_port};
    address->size = sizeof address->ipv6;
    return made;
}

static wsync_status listen_at(endpoint_lock *self, const channel_address *address, int *listening,
                              wsync_error *error) {
    socket_address *bound = &self->bound;
    int made = strcmp(address->host, "*") == 0 ? new_socket_for_all(bound)
                                               : new_socket(bound->any.sa_family);
    if (made < 0) {
        return error_from_errno(error, "cannot make a socket");
    }
    int on = 1;
    setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    bool named = bind(made, &bound->any, bound->size) == 0;
    /* Nobody can connect before the listen, so the mode is set in time. */
    if (named && (address->is_tcp || chmod(address->path, 0600) == 0) &&
        listen(made, SOMAXCONN) == 0 && read_own_address(made, bound)) {
        *listening = made;
        return WSYNC_OK;
    }
    wsync_status status =
        errno == EADDRINUSE ? in_use(error)
        : errno == EADDRNOTAVAIL
            ? error_set(error, WSYNC_ERR_RESOURCE,
                        "%s is not an address of this host; give one that is, or 0.0.0.0 for all",
                        address->host)
            : error_from_errno(error, "the system refuses the address");
    if (named && !address->is_tcp) {
        unlink(address->path);
    }
    close(made);
    return status;
}

static wsync_status take(endpoint_lock *self, const channel_address *address, int *listening,
                         wsync_error *error) {
    if (!address->is_tcp) {
        TRY(take_lock(self, address->path, error));
        TRY(remove_stale_socket(&self->bound, error));
    }
    return listen_at(self, address, listening, error);
}

wsync_status endpoint_lock_take(endpoint_lock *self, const channel_address *address, int *listening,
                                wsync_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handlers);
    *self = (endpoint_lock){.lock = -1};
    TRY(channel_address_resolve(address, &self->bound, error));
    lock_list();
    wsync_status status = take(self, address, listening, error);
    if (status == WSYNC_OK) {
        self->held = true;
        self->next = held_locks;
        held_locks = self;
    } else {
        drop_lock(self);
    }
    unlock_list();
    return status;
}

uint16_t endpoint_lock_port(const endpoint_lock *self) {
    const socket_address *bound = &self->bound;
    return ntohs(bound->any.sa_family == AF_INET ? bound->ipv4.sin_port : bound->ipv6.sin6_port);
}

void endpoint_lock_release(endpoint_lock *self) {
    if (!self->held) {
        return;
    }
    lock_list();
    endpoint_lock **link = &held_locks;
    while (*link != self) {
        link = &(*link)->next;
    }
    *link = self->next;
    self->held = false;
    if (self->lock >= 0) {
        unlink(self->bound.local.sun_path);
    }
    drop_lock(self);
    unlock_list();
}

void endpoint_warn_of_accept(const char *endpoint, int cause) {
    char reason[128];
    log_write(WSYNC_LOG_WARNING, "endpoint %s cannot accept a connection, which must wait: %s%s",
              endpoint, strerror_r(cause, reason, sizeof reason), error_remedy(cause));
}
