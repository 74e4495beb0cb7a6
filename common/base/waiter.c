#include "common/base/waiter.h"

void waiter_init(waiter *self, wsync_observer observer, void *context) {
    atomic_init(&self->cancelled, false);
    self->cancel_flag = NULL;
    self->observer = observer;
    self->context = context;
    self->observed_at = clock_now();
    self->progress = (wsync_progress){.struct_size = sizeof self->progress};
}

wsync_status waiter_check(waiter *self, int64_t now, wsync_error *error) {
    atomic_bool *flag = self->cancel_flag != NULL ? self->cancel_flag : &self->cancelled;
    bool stop = atomic_load(flag) && atomic_exchange(flag, false);
    if (!stop && self->observer && now - self->observed_at >= WAITER_INTERVAL) {
        self->observed_at = now;
        stop = !self->observer(self->context, &self->progress);
    }
    return stop ? error_set(error, WSYNC_ERR_CANCELLED, "cancelled") : WSYNC_OK;
}
