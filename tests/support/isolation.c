#include "tests/support/isolation.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

#include "tests/support/suite.h"

static bool write_text(const char *path, const char *text) {
    FILE *file = fopen(path, "we");
    if (file == NULL) {
        return false;
    }
    bool written = fputs(text, file) >= 0;
    return fclose(file) == 0 && written;
}

static bool keep_id(const char *path, unsigned id) {
    char map[32];
    snprintf(map, sizeof(map), "%u %u 1", id, id);
    return write_text(path, map);
}

bool isolation_allow(void) {
    unsigned user = geteuid();
    unsigned group = getegid();
    return unshare(CLONE_NEWIPC) == 0 ||
           (unshare(CLONE_NEWUSER) == 0 && write_text("/proc/self/setgroups", "deny") &&
            keep_id("/proc/self/uid_map", user) && keep_id("/proc/self/gid_map", group) &&
            unshare(CLONE_NEWIPC) == 0);
}

bool isolation_enter_network(const char *address) {
    return isolation_allow() && unshare(CLONE_NEWNET) == 0 && isolation_set_address(address);
}

bool isolation_set_address(const char *address) {
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct ifreq alias = {.ifr_name = "lo:1"};
    struct sockaddr_in second = {.sin_family = AF_INET, .sin_addr = {inet_addr(address)}};
    memcpy(&alias.ifr_addr, &second, sizeof(second));
    int control = socket(AF_INET, SOCK_DGRAM, 0);
    bool done = ioctl(control, SIOCSIFFLAGS, &up) == 0 && ioctl(control, SIOCSIFADDR, &alias) == 0;
    close(control);
    return done;
}

bool isolation_name_hosts(const char *text) {
    char path[] = "/tmp/weightsync-test-XXXXXX";
    close(mkstemp(path));
    bool done = write_text(path, text) && unshare(CLONE_NEWNS) == 0 &&
                mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                mount(path, "/etc/hosts", NULL, MS_BIND, NULL) == 0;
    unlink(path);
    return done;
}
