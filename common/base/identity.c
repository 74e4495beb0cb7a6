#include "common/base/identity.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"

static uint64_t process_identity;
static uint64_t host_identity;

uint64_t identity_random(void) {
    uint64_t value = 0;
    /* Reads this short fail only when a signal arrives before the kernel's pool is ready. */
    while (getrandom(&value, sizeof value, 0) != sizeof value || value == 0) {
    }
    return value;
}

static void renew_process_identity(void) {
    process_identity = identity_random();
}

static void initialise(void) {
    renew_process_identity();
    pthread_atfork(NULL, NULL, renew_process_identity);
}

uint64_t identity_of_process(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialise);
    return process_identity;
}

static void find_host(void) {
    char text[256] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file == NULL || fgets(text, sizeof text, file) == NULL) {
        /* A sandbox may hide /proc. */
        (void)gethostname(text, sizeof text - 1);
    }
    if (file != NULL) {
        (void)fclose(file);
    }
    host_identity = span_hash(span_of_text(text)) | 1;
}

uint64_t identity_of_host(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_host);
    return host_identity;
}

/* The host's name tells apart virtual machines that were restored from one running image. */
uint64_t identity_of_network(void) {
    struct stat namespace;
    char name[256] = "";
    if (stat("/proc/self/ns/net", &namespace) != 0 || gethostname(name, sizeof name - 1) != 0) {
        return identity_of_process();
    }
    return hash_mix(hash_mix(identity_of_host() ^ namespace.st_ino) ^
                    span_hash(span_of_text(name))) |
           1;
}
