#include "common/base/identity.h"

#include <pthread.h>
#include <sys/random.h>

static uint64_t process_identity;

uint64_t identity_random(void) {
    uint64_t value = 0;
    /* Reads this short fail only when a signal arrives before the kernel's pool is ready. */
    while (getrandom(&value, sizeof value, 0) != sizeof value || value == 0) {
    }
    return value;
}

static void renew(void) {
    process_identity = identity_random();
}

static void initialise(void) {
    renew();
    pthread_atfork(NULL, NULL, renew);
}

uint64_t identity_of_process(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialise);
    return process_identity;
}
