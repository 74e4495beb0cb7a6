#include "common/memory/page_socket_file.h"

#include <errno.h>
#include <glob.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define PATH_START "/dev/shm/weightsync-pages-"

enum {
    /* A younger file may be one whose owner is about to listen. */
    LEAST_ABANDONED_SECONDS = 10
};

static int open_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

static bool is_abandoned(const char *path) {
    struct stat file;
    if (lstat(path, &file) != 0 || !S_ISSOCK(file.st_mode) || file.st_uid != geteuid() ||
        time(NULL) - file.st_mtime < LEAST_ABANDONED_SECONDS) {
        return false;
    }
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int probe = open_socket();
    if (probe < 0) {
        return false;
    }
    bool is_refused =
        connect(probe, (struct sockaddr *)&address, sizeof address) != 0 && errno == ECONNREFUSED;
    close(probe);
    return is_refused;
}

static void remove_abandoned(void) {
    glob_t found = {0};
    bool has_any = glob(PATH_START "*", GLOB_NOSORT, NULL, &found) == 0;
    for (size_t i = 0; has_any && i < found.gl_pathc; i++) {
        if (is_abandoned(found.gl_pathv[i])) {
            unlink(found.gl_pathv[i]);
        }
    }
    globfree(&found);
}

struct sockaddr_un page_socket_file_address(uint64_t name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, PATH_START "%016" PRIx64, name);
    return address;
}

int page_socket_file_listen(uint64_t name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, remove_abandoned);
    struct sockaddr_un address = page_socket_file_address(name);
    int made = open_socket();
    if (made >= 0 && (bind(made, (struct sockaddr *)&address, sizeof address) != 0 ||
                      listen(made, SOMAXCONN) != 0)) {
        close(made);
        return -1;
    }
    return made;
}

void page_socket_file_remove(uint64_t name) {
    struct sockaddr_un address = page_socket_file_address(name);
    unlink(address.sun_path);
}
