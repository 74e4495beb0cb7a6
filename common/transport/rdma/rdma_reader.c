#include "common/transport/rdma/rdma_reader.h"

#include <stdlib.h>

#include "common/base/log.h"

/* A connection also breaks when the producer dies. The pauses give the state machine time to see
 * that, and so to name the true cause. */
#define RETRY_PAUSE (500 * MILLISECOND)
#define LONGEST_DISCONNECT (10 * SECOND)

/* What the consumer has asked for. */
typedef struct orders {
    uint64_t resets;
    int retries;
    uint64_t count;
    uint64_t sizes[SETTINGS_MAX_SLOTS];
} orders;

struct rdma_reader {
    rdma_task task; /* first, so that a task is its reader */
    event_loop *loop;
    const chunk_ring *ring;
    rdma_ring registered;
    blob address;
    blob key;
    uint64_t source; /* the producer's first slot */

    pthread_mutex_t lock; /* for the next three, and never held during a call into UCX */
    orders asked;
    uint64_t arrived;
    wsync_error failure;

    /* Under the worker's lock. */
    ucx_connection connection;
    bool is_disconnecting;
    uint64_t resets; /* of the orders that the rest are about */
    uint64_t posted;
    uint64_t finished;
    int failures; /* in a row */
    int64_t retry_at;
};

static void report(rdma_reader *self, const wsync_error *failure) {
    pthread_mutex_lock(&self->lock);
    if (self->asked.resets == self->resets) {
        self->arrived = self->finished;
        self->failure = failure != NULL ? *failure : self->failure;
    }
    pthread_mutex_unlock(&self->lock);
    event_loop_wake_from_any_thread(self->loop);
}

static wsync_status post_reads(rdma_reader *self, ucx_worker *locked, const orders *asked,
                               wsync_error *error) {
    if (self->posted < asked->count && self->connection.endpoint == NULL) {
        TRY(ucx_connect(&self->connection, locked, blob_span(&self->address), blob_span(&self->key),
                        error));
    }
    for (; self->posted < asked->count; self->posted++) {
        char *slot = ring_slot(self->ring, self->posted);
        uint64_t source = self->source + (uint64_t)(slot - ring_slot(self->ring, 0));
        TRY(ucx_read(&self->connection, self->registered.memory, slot, source,
                     asked->sizes[self->posted % SETTINGS_MAX_SLOTS], error));
    }
    return WSYNC_OK;
}

static wsync_status count_finished(rdma_reader *self, wsync_error *error) {
    uint64_t before = self->connection.finished;
    wsync_status status = ucx_poll(&self->connection, error);
    if (self->connection.finished > before) {
        self->finished += self->connection.finished - before;
        self->failures = 0;
        report(self, NULL);
    }
    return status;
}

/* A chunk stays in the producer's slot until it is acked, so it can be read again. */
static void note_failure(rdma_reader *self, const orders *asked, const wsync_error *cause) {
    log_write(WSYNC_LOG_DEBUG, "%s", cause->message);
    self->is_disconnecting = true;
    self->posted = self->finished;
    if (self->finished == asked->count) {
        return;
    }
    self->retry_at = clock_now() + (self->failures > 0 ? RETRY_PAUSE : 0);
    if (self->failures++ == asked->retries) {
        self->retry_at = INT64_MAX;
        report(self, cause);
    }
}

static bool step(rdma_task *task, ucx_worker *locked) {
    rdma_reader *self = (rdma_reader *)task;
    pthread_mutex_lock(&self->lock);
    orders asked = self->asked;
    pthread_mutex_unlock(&self->lock);
    if (asked.resets != self->resets) {
        self->is_disconnecting |= self->posted > self->finished;
        self->resets = asked.resets;
        self->posted = self->finished = 0;
        self->failures = 0;
        self->retry_at = 0;
    }
    /* Until then an earlier read might still land on a later one. */
    self->is_disconnecting = self->is_disconnecting && !ucx_disconnect(&self->connection);
    if (self->is_disconnecting || (self->failures > 0 && clock_now() < self->retry_at)) {
        return false;
    }
    uint64_t before = self->posted + self->finished;
    wsync_error cause = WSYNC_ERROR_INIT;
    if (post_reads(self, locked, &asked, &cause) != WSYNC_OK ||
        count_finished(self, &cause) != WSYNC_OK) {
        note_failure(self, &asked, &cause);
    }
    return self->posted + self->finished != before;
}

void rdma_reader_reset(rdma_reader *self, int retries) {
    pthread_mutex_lock(&self->lock);
    bool is_reading = self->arrived < self->asked.count;
    self->asked = (orders){.resets = self->asked.resets + 1, .retries = retries};
    self->arrived = 0;
    self->failure.status = WSYNC_OK;
    pthread_mutex_unlock(&self->lock);
    if (is_reading) {
        rdma_worker_wake(self->registered.worker);
    }
}

void rdma_reader_add(rdma_reader *self, uint64_t size) {
    pthread_mutex_lock(&self->lock);
    self->asked.sizes[self->asked.count++ % SETTINGS_MAX_SLOTS] = size;
    pthread_mutex_unlock(&self->lock);
    rdma_worker_wake(self->registered.worker);
}

wsync_status rdma_reader_arrived(rdma_reader *self, uint64_t *count, wsync_error *error) {
    pthread_mutex_lock(&self->lock);
    *count = self->arrived;
    wsync_status status =
        self->failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &self->failure);
    pthread_mutex_unlock(&self->lock);
    return status;
}

static void free_reader(rdma_reader *self) {
    rdma_ring_close(&self->registered);
    blob_destroy(&self->address);
    blob_destroy(&self->key);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

/* It makes progress itself, since the thread has ended if the process is exiting. */
static bool disconnect(rdma_reader *self) {
    rdma_worker *worker = self->registered.worker;
    for (int64_t start = clock_now();; clock_sleep(100 * MICROSECOND)) {
        bool is_last_try = clock_now() - start > LONGEST_DISCONNECT;
        (void)ucx_progress(rdma_worker_lock(worker));
        bool is_over = ucx_disconnect(&self->connection);
        rdma_worker_unlock(worker);
        if (is_over || is_last_try) {
            return is_over;
        }
    }
}

void rdma_reader_destroy(rdma_reader *self) {
    rdma_worker *worker = self->registered.worker;
    (void)rdma_worker_lock(worker);
    rdma_worker_remove_task(worker, &self->task);
    rdma_worker_unlock(worker);
    if (disconnect(self)) {
        free_reader(self);
        return;
    }
    log_write(WSYNC_LOG_WARNING, "UCX does not end its reads, so their ring is never freed");
    rdma_worker_abandon(worker);
}

static wsync_status open_ring(rdma_reader *self, resources *owner, chunk_ring *ring,
                              wsync_error *error) {
    rdma_worker *worker = NULL;
    TRY(rdma_worker_acquire(owner, &worker, error));
    wsync_status status = rdma_ring_open(&self->registered, worker, ring, owner, NULL, error);
    rdma_worker_release(worker);
    return status;
}

wsync_status rdma_reader_create(rdma_reader **made, resources *owner, chunk_ring *ring,
                                const rdma_ticket *ticket, wsync_error *error) {
    rdma_reader *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    *self = (rdma_reader){.task = {.step = step},
                          .loop = &owner->event_loop,
                          .ring = ring,
                          .source = ticket->address,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .failure = WSYNC_ERROR_INIT};
    bool is_copied =
        blob_assign(&self->address, ticket->worker) && blob_assign(&self->key, ticket->key);
    wsync_status status = is_copied ? open_ring(self, owner, ring, error) : error_no_memory(error);
    if (status != WSYNC_OK) {
        free_reader(self);
        return status;
    }
    (void)rdma_worker_lock(self->registered.worker);
    rdma_worker_add_task(self->registered.worker, &self->task);
    rdma_worker_unlock(self->registered.worker);
    *made = self;
    return WSYNC_OK;
}
