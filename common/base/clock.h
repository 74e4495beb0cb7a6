/* Times and durations are int64_t nanoseconds on the monotonic clock. */
#ifndef COMMON_BASE_CLOCK_H
#define COMMON_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
/* No duration is longer, so adding one to the time cannot overflow. */
#define LONGEST_DURATION (INT64_C(365) * 24 * 3600 * SECOND)

static inline int64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline double clock_seconds(int64_t duration) {
    return (double)duration / (double)SECOND;
}

static inline struct timespec clock_timespec(int64_t duration) {
    struct timespec split = {duration / SECOND, duration % SECOND};
    return split;
}

/* A signal may cut it short. */
static inline void clock_sleep(int64_t duration) {
    struct timespec split = clock_timespec(duration);
    nanosleep(&split, NULL);
}

#endif
