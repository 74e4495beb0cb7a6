#include "producer/snapshot/delivery.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/base/memory.h"

struct wsync_delivery {
    uint64_t process;
    int64_t version;
    atomic_uint holders;
    atomic_bool is_done; /* after which the outcome and the report never change */
    wsync_error outcome;
    wsync_report *report;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_bool *cancelled;
    unsigned waiters;
    bool is_inviting;
    uint64_t listing;
    wsync_delivery *next;
};

void condition_init(pthread_cond_t *self) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(self, &attributes);
    pthread_condattr_destroy(&attributes);
}

void condition_wait(pthread_cond_t *self, pthread_mutex_t *lock, int64_t longest) {
    struct timespec deadline = clock_timespec(clock_now() + longest);
    (void)pthread_cond_timedwait(self, lock, &deadline);
}

wsync_status delivery_create(int64_t version, atomic_bool *cancelled, wsync_delivery **made,
                             wsync_error *error) {
    wsync_delivery *self = *made = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->process = identity_of_process();
    self->version = version;
    self->cancelled = cancelled;
    atomic_init(&self->holders, 1);
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->changed);
    return WSYNC_OK;
}

wsync_delivery *delivery_share(wsync_delivery *self) {
    atomic_fetch_add(&self->holders, 1);
    return self;
}

void wsync_delivery_destroy(wsync_delivery *delivery) {
    if (delivery != NULL && delivery->process == identity_of_process() &&
        atomic_fetch_sub(&delivery->holders, 1) == 1) {
        wsync_report_destroy(delivery->report);
        pthread_cond_destroy(&delivery->changed);
        pthread_mutex_destroy(&delivery->lock);
        free(delivery);
    }
}

void delivery_settle(wsync_delivery *self, const wsync_error *outcome, wsync_report *report,
                     bool is_told) {
    pthread_mutex_lock(&self->lock);
    if (outcome->status == WSYNC_ERR_SUPERSEDED) {
        log_write(WSYNC_LOG_DEBUG, "%s", outcome->message);
    } else if (outcome->status != WSYNC_OK && !is_told && self->waiters == 0) {
        log_write(WSYNC_LOG_WARNING, "version %" PRId64 " was not delivered: %s", self->version,
                  outcome->message);
    }
    self->outcome = *outcome;
    self->report = report;
    atomic_store(&self->is_done, true);
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    wsync_delivery_destroy(self);
}

bool wsync_delivery_is_done(wsync_delivery *delivery) {
    return atomic_load(&delivery->is_done) || delivery->process != identity_of_process();
}

/* With the lock held. */
static wsync_status await_end(wsync_delivery *self, int64_t deadline, wsync_error *error) {
    while (!atomic_load(&self->is_done)) {
        int64_t left = deadline - clock_now();
        if (atomic_exchange(self->cancelled, false)) {
            return error_set(error, WSYNC_ERR_CANCELLED, "cancelled");
        }
        if (left <= 0) {
            return error_set(error, WSYNC_ERR_PENDING,
                             "version %" PRId64 " is still being published", self->version);
        }
        condition_wait(&self->changed, &self->lock, SMALLER(left, WAITER_INTERVAL));
    }
    return WSYNC_OK;
}

wsync_status wsync_delivery_wait(wsync_delivery *delivery, double seconds,
                                 const wsync_report **report, wsync_error *error) {
    if (report != NULL) {
        *report = NULL;
    }
    if (delivery->process != identity_of_process()) {
        return error_set(error, WSYNC_ERR_INVALID, "a delivery cannot be used after a fork");
    }
    if (isnan(seconds) || seconds < 0) {
        return error_set(error, WSYNC_ERR_INVALID, "cannot wait for %g seconds", seconds);
    }
    int64_t wait_limit = (int64_t)(fmin(seconds, clock_seconds(LONGEST_DURATION)) * SECOND);
    pthread_mutex_lock(&delivery->lock);
    delivery->waiters++;
    wsync_status status = await_end(delivery, clock_now() + wait_limit, error);
    delivery->waiters--;
    pthread_mutex_unlock(&delivery->lock);
    TRY(status);
    if (report != NULL) {
        *report = delivery->report;
    }
    return delivery->outcome.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &delivery->outcome);
}

/* ---- By invitation ---- */

wsync_status delivery_await_invitations(wsync_delivery *self, uint64_t listing,
                                        const atomic_bool *ends, wsync_error *error) {
    pthread_mutex_lock(&self->lock);
    self->is_inviting = true;
    self->listing = listing;
    pthread_cond_broadcast(&self->changed);
    while (self->is_inviting && atomic_load(&self->holders) > 1 && !atomic_load(ends)) {
        condition_wait(&self->changed, &self->lock, WAITER_INTERVAL);
    }
    self->is_inviting = false;
    pthread_mutex_unlock(&self->lock);
    return atomic_load(ends) ? error_set(error, WSYNC_ERR_CANCELLED, "cancelled") : WSYNC_OK;
}

wsync_delivery *delivery_take_next(wsync_delivery *self) {
    pthread_mutex_lock(&self->lock);
    wsync_delivery *next = self->next;
    self->next = NULL;
    pthread_mutex_unlock(&self->lock);
    return next;
}

bool delivery_await_offer(wsync_delivery *self, uint64_t *listing) {
    pthread_mutex_lock(&self->lock);
    while (!self->is_inviting && !atomic_load(&self->is_done)) {
        pthread_cond_wait(&self->changed, &self->lock);
    }
    bool is_inviting = self->is_inviting;
    *listing = self->listing;
    pthread_mutex_unlock(&self->lock);
    return is_inviting;
}

wsync_status delivery_end_inviting(wsync_delivery *self, wsync_delivery **next,
                                   wsync_error *error) {
    pthread_mutex_lock(&self->lock);
    wsync_status status =
        self->is_inviting ? WSYNC_OK : error_set(error, WSYNC_ERR_ABORTED, "the offer has ended");
    if (status == WSYNC_OK && next != NULL) {
        status = delivery_create(self->version, self->cancelled, &self->next, error);
        *next = status == WSYNC_OK ? delivery_share(self->next) : NULL;
    }
    self->is_inviting = false;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    return status;
}
