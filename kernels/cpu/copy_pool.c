/* Shares a batch's tiles between the caller and helper threads.
 *
 * The caller starts at once and waits only for helpers that have joined the batch, so one that is
 * slow to wake costs nothing. */
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels/copy.h"
#include "kernels/cpu/copy_loops.h"
#include "kernels/fp8_records.h"

enum {
    MOST_AUTOMATIC_THREADS = 6,
    SMALLEST_SHARED_BATCH = (512 << 10) / COPY_TILE_BYTES,
    SMALLEST_CLAIM = (64 << 10) / COPY_TILE_BYTES,
    LARGEST_CLAIM = (2 << 20) / COPY_TILE_BYTES,
    /* Long enough to bridge the gap between the chunks of one update. */
    SPIN_NANOSECONDS = 100000
};

/* In `members`, beside the number of helpers in the batch. */
#define BATCH_OPEN 0x80000000U

/* A word that threads wait on. Changing it needs a system call only if one has gone to sleep. */
typedef struct futex_word {
    _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} futex_word;

struct copy_pool {
    unsigned threads_beside_peer;
    unsigned threads_alone;
    _Atomic unsigned threads; /* one of those two */
    unsigned helper_count;
    unsigned started_for;  /* the most threads that helpers were started for */
    pid_t helpers_process; /* 0 until they start; a forked child has none of them */
    pthread_t helpers[COPY_MOST_THREADS];
    void (*work)(void *context, unsigned worker);
    void *context;
    _Atomic unsigned next_worker;
    const copy_launch *launch;
    _Atomic uint64_t next_tile;
    _Atomic bool stopping;
    futex_word generation;
    futex_word members;
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* Gives the new value. */
static uint32_t await_change(futex_word *word, uint32_t old) {
    int64_t spin_end = nanoseconds() + SPIN_NANOSECONDS;
    for (;;) {
        uint32_t value = atomic_load(&word->value);
        if (value != old) {
            return value;
        }
        if (nanoseconds() < spin_end) {
            relax();
        } else {
            atomic_fetch_add(&word->sleepers, 1);
            syscall(SYS_futex, &word->value, FUTEX_WAIT_PRIVATE, old, NULL, NULL, 0);
            atomic_fetch_sub(&word->sleepers, 1);
        }
    }
}

static void wake(futex_word *word, int threads) {
    if (atomic_load(&word->sleepers) > 0) {
        syscall(SYS_futex, &word->value, FUTEX_WAKE_PRIVATE, threads, NULL, NULL, 0);
    }
}

static void run_tiles(const copy_launch *launch, uint64_t first, uint64_t end) {
    const copy_loops *loops = copy_avx2_loops();
    loops = loops ? loops : &copy_portable_loops;
    (launch->batch.fp8_tiles > 0 ? fp8_run_tiles : copy_run_tiles)(launch, loops, first, end);
}

/* Each thread takes a range of tiles at a time. The ranges shrink as the batch runs out, so that
 * all threads finish together. */
static void run_claims(void *context, unsigned worker) {
    (void)worker;
    copy_pool *pool = context;
    const copy_launch *launch = pool->launch;
    uint64_t tiles = launch->batch.tiles;
    uint64_t first = atomic_load(&pool->next_tile);
    while (first < tiles) {
        uint64_t share = SMALLEST_CLAIM + (tiles - first) / (UINT64_C(4) * pool->threads);
        uint64_t end = copy_min(first + copy_min(share, LARGEST_CLAIM), tiles);
        if (atomic_compare_exchange_weak(&pool->next_tile, &first, end)) {
            run_tiles(launch, first, end);
            first = atomic_load(&pool->next_tile);
        }
    }
}

static bool join_batch(copy_pool *pool) {
    uint32_t members = atomic_load(&pool->members.value);
    while ((members & BATCH_OPEN) && (members & ~BATCH_OPEN) + 1 < pool->threads) {
        if (atomic_compare_exchange_weak(&pool->members.value, &members, members + 1)) {
            return true;
        }
    }
    return false;
}

static void *help(void *argument) {
    copy_pool *pool = argument;
    pthread_setname_np(pthread_self(), "wsync-copy");
    for (uint32_t seen = 0;;) {
        seen = await_change(&pool->generation, seen);
        if (atomic_load(&pool->stopping)) {
            return NULL;
        }
        if (join_batch(pool)) {
            /* The caller wakes one helper, and each helper that wakes up wakes two more. */
            wake(&pool->generation, 2);
            /* A helper that has finished may join the same batch again, and then gets a new
             * number. */
            unsigned worker = atomic_fetch_add(&pool->next_worker, 1);
            if (worker < pool->threads) {
                pool->work(pool->context, worker);
            }
            if (atomic_fetch_sub(&pool->members.value, 1) == 1) {
                wake(&pool->members, 1);
            }
        }
    }
}

/* If a thread cannot be started, the others do its share. */
static void start_helpers(copy_pool *pool) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->helper_count + 1 < pool->threads &&
           pthread_create(&pool->helpers[pool->helper_count], NULL, help, pool) == 0) {
        pool->helper_count++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pool->started_for = pool->threads;
    pool->helpers_process = getpid();
}

/* Half of the cores if `shares` is 1, for when the other end copies on this host's cores too. Three
 * quarters, rounded to the nearest, if it is 2. */
static unsigned automatic_threads(unsigned shares) {
    cpu_set_t set;
    /* This fails if there are more cores than the set can hold. */
    unsigned cores =
        sched_getaffinity(0, sizeof set, &set) == 0 ? (unsigned)CPU_COUNT(&set) : CPU_SETSIZE;
    unsigned threads = (unsigned)copy_min((cores * (shares + 1) + 2 * (shares - 1)) / 4,
                                          (uint64_t)shares * MOST_AUTOMATIC_THREADS);
    return threads ? threads : 1;
}

copy_pool *copy_pool_create(unsigned threads) {
    copy_pool *pool = calloc(1, sizeof *pool);
    if (pool) {
        threads = (unsigned)copy_min(threads, COPY_MOST_THREADS);
        pool->threads = pool->threads_beside_peer = threads ? threads : automatic_threads(1);
        pool->threads_alone = threads ? threads : automatic_threads(2);
    }
    return pool;
}

void copy_pool_set_alone(copy_pool *pool, bool alone) {
    pool->threads = alone ? pool->threads_alone : pool->threads_beside_peer;
}

void copy_pool_destroy(copy_pool *pool) {
    if (pool && pool->helpers_process == getpid()) {
        atomic_store(&pool->stopping, true);
        atomic_fetch_add(&pool->generation.value, 1);
        wake(&pool->generation, INT_MAX);
        for (unsigned i = 0; i < pool->helper_count; i++) {
            pthread_join(pool->helpers[i], NULL);
        }
    }
    free(pool);
}

void copy_pool_share(copy_pool *pool, void (*work)(void *context, unsigned worker), void *context) {
    if (!pool || pool->threads == 1) {
        work(context, 0);
        return;
    }
    if (pool->started_for < pool->threads) {
        start_helpers(pool);
    }
    pool->work = work;
    pool->context = context;
    atomic_store(&pool->next_worker, 1);
    atomic_store(&pool->members.value, BATCH_OPEN);
    atomic_fetch_add(&pool->generation.value, 1);
    wake(&pool->generation, 1);
    work(context, 0);
    uint32_t members = atomic_fetch_and(&pool->members.value, ~BATCH_OPEN) & ~BATCH_OPEN;
    while (members > 0) {
        members = await_change(&pool->members, members);
    }
}

/* The batch has boxes of one kind. */
static void run_part(const copy_launch *launch, copy_pool *pool) {
    if (!pool || pool->threads == 1 || launch->batch.tiles < SMALLEST_SHARED_BATCH) {
        run_tiles(launch, 0, launch->batch.tiles);
        return;
    }
    pool->launch = launch;
    atomic_store(&pool->next_tile, 0);
    copy_pool_share(pool, run_claims, pool);
}

void copy_on_cpu(const copy_launch *launch, copy_pool *pool) {
    copy_launch part = *launch;
    if (launch->batch.fp8_tiles > 0) {
        part.batch = fp8_part_of(launch->batch);
        run_part(&part, pool);
    }
    part.batch = fp8_rest_of(launch->batch);
    run_part(&part, pool);
}
