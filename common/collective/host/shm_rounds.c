#include "common/collective/host/shm_rounds.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdalign.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The count starts just before it wraps round, so that every test covers the wrap. */
#define FIRST_ROUND UINT32_C(0xFFFFFFF0)

/* Waking from a sleep takes tens of microseconds, and would make the next round late in turn. */
#define SPIN_DURATION (20 * MICROSECOND)
#define YIELD_DURATION (300 * MICROSECOND)
/* Nothing wakes a sleeper when a rank goes, so it must look for itself this often. */
#define LONGEST_SLEEP (10 * MILLISECOND)

enum {
    SPINS_BETWEEN_CLOCKS = 32,
    /* Processors fetch cache lines in pairs. */
    LINE_PAIR_BYTES = 2 * SHM_ROUNDS_LINE_BYTES
};

typedef struct slot {
    alignas(LINE_PAIR_BYTES) _Atomic uint32_t round;
    group_call call;
    alignas(LINE_PAIR_BYTES) char data[SHM_ROUNDS_SLOT_BYTES];
    /* Without this, the same offset of every slot would compete for one set of the cache. */
    char stagger[3 * LINE_PAIR_BYTES];
} slot;

typedef struct layout {
    alignas(LINE_PAIR_BYTES) _Atomic uint32_t sleepers;
    _Atomic uint32_t wakeups; /* a futex */
    alignas(LINE_PAIR_BYTES) _Atomic uint64_t
        processors[CPU_SETSIZE / 64]; /* that any rank may use */
    slot slots[];
} layout;

static layout *layout_of(const shm_rounds *self) {
    return self->memory.data;
}

static slot *slot_of(const shm_rounds *self, int32_t rank, uint32_t round) {
    return &layout_of(self)->slots[2 * (uint32_t)rank + round % 2];
}

static uint64_t size_for(int32_t ranks) {
    return sizeof(layout) + 2 * (uint64_t)ranks * sizeof(slot);
}

static void enter(shm_rounds *self, group_link *link) {
    self->link = link;
    self->round = FIRST_ROUND - 1;
    cpu_set_t allowed;
    bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    for (size_t i = 0; i < CPU_SETSIZE; i++) {
        if (!known || CPU_ISSET(i, &allowed)) {
            atomic_fetch_or(&layout_of(self)->processors[i / 64], UINT64_C(1) << i % 64);
        }
    }
}

wsync_status shm_rounds_create(shm_rounds *self, group_link *link, blob *ticket,
                               wsync_error *error) {
    TRY(shared_buffer_create(&self->memory, WSYNC_CPU, size_for(link->ranks), error));
    enter(self, link);
    return shared_buffer_ticket(&self->memory, ticket, error);
}

wsync_status shm_rounds_open(shm_rounds *self, group_link *link, span ticket, wsync_error *error) {
    TRY(shared_buffer_open(&self->memory, ticket, WSYNC_CPU, error));
    if (self->memory.size != size_for(link->ranks)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "rank 0's shared memory has another layout");
    }
    enter(self, link);
    return WSYNC_OK;
}

void shm_rounds_start(shm_rounds *self) {
    int processors = 0;
    for (size_t i = 0; i < CPU_SETSIZE / 64; i++) {
        processors += __builtin_popcountll(atomic_load(&layout_of(self)->processors[i]));
    }
    self->is_oversubscribed = self->link->ranks > processors;
}

void shm_rounds_close(shm_rounds *self) {
    shared_buffer_close(&self->memory);
}

char *shm_rounds_outgoing(const shm_rounds *self) {
    return slot_of(self, self->link->rank, self->round + 1)->data;
}

static bool has_posted(const shm_rounds *self, int32_t rank) {
    return atomic_load(&slot_of(self, rank, self->round)->round) == self->round;
}

/* A rank that gives up takes its post back. Otherwise a late rank that has not yet heard of the
 * failure would find all posts, and succeed alone. The slot holds only every second round, so
 * round - 1 can mean nothing else. */
static void withdraw(const shm_rounds *self) {
    atomic_store(&slot_of(self, self->link->rank, self->round)->round, self->round - 1);
}

static bool has_withdrawn(const shm_rounds *self, int32_t rank) {
    return atomic_load(&slot_of(self, rank, self->round)->round) == self->round - 1;
}

/* Looks at every rank, with no early exit, so that the cache misses overlap. */
static bool all_have_posted(const shm_rounds *self) {
    int32_t posted = 0;
    for (int32_t rank = 0; rank < self->link->ranks; rank++) {
        posted += has_posted(self, rank);
    }
    return posted == self->link->ranks;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool spin(const shm_rounds *self) {
    for (int i = 0; i < SPINS_BETWEEN_CLOCKS; i++) {
        if (all_have_posted(self)) {
            return true;
        }
        relax();
    }
    return false;
}

/* All accesses are sequentially consistent. So either a sleeper sees the last rank's post, or that
 * rank sees the sleeper and wakes it. */
static void sleep_until_woken(const shm_rounds *self) {
    layout *shared = layout_of(self);
    struct timespec longest = clock_timespec(LONGEST_SLEEP);
    atomic_fetch_add(&shared->sleepers, 1);
    uint32_t wakeups = atomic_load(&shared->wakeups);
    if (!all_have_posted(self)) {
        syscall(SYS_futex, &shared->wakeups, FUTEX_WAIT, wakeups, &longest, NULL, 0);
    }
    atomic_fetch_sub(&shared->sleepers, 1);
}

static void wake_if_last(const shm_rounds *self) {
    layout *shared = layout_of(self);
    if (atomic_load(&shared->sleepers) != 0 && all_have_posted(self)) {
        atomic_fetch_add(&shared->wakeups, 1);
        syscall(SYS_futex, &shared->wakeups, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

/* The error names a rank that never posted, in preference to one that gave up waiting for it. */
static wsync_status check_missing_ranks(const shm_rounds *self, bool overdue, wsync_error *error) {
    int32_t missing = -1;
    for (int32_t rank = 0; rank < self->link->ranks; rank++) {
        /* In this order: a rank may post and then leave. */
        if ((overdue || link_should_give_up_on(self->link, rank)) && !has_posted(self, rank) &&
            (missing < 0 || has_withdrawn(self, missing))) {
            missing = rank;
        }
    }
    return missing < 0 ? WSYNC_OK : link_explain_wait(self->link, missing, error);
}

static wsync_status await_all(const shm_rounds *self, wsync_error *error) {
    if (self->is_oversubscribed ? all_have_posted(self) : spin(self)) {
        return WSYNC_OK;
    }
    int64_t start = clock_now();
    for (int64_t now = start; !all_have_posted(self); now = clock_now()) {
        if (now - start < SPIN_DURATION && !self->is_oversubscribed) {
            spin(self);
        } else if (now - start < YIELD_DURATION) {
            sched_yield();
        } else {
            TRY(link_check_wait(self->link, now, error));
            TRY(check_missing_ranks(self, now - start >= self->link->rendezvous.values.timeout,
                                    error));
            sleep_until_woken(self);
        }
    }
    return WSYNC_OK;
}

wsync_status shm_rounds_wait_for_all(shm_rounds *self, const group_call *call, char **slots,
                                     wsync_error *error) {
    const group_link *link = self->link;
    slot *own = slot_of(self, link->rank, ++self->round);
    own->call = *call;
    atomic_store(&own->round, self->round);
    wake_if_last(self);
    wsync_status status = await_all(self, error);
    if (status != WSYNC_OK) {
        withdraw(self);
        return status;
    }
    for (int32_t rank = 0; rank < link->ranks; rank++) {
        slot *theirs = slot_of(self, rank, self->round);
        TRY(call_compare(call, link->rank, &theirs->call, rank, error));
        slots[rank] = theirs->data;
    }
    return WSYNC_OK;
}
