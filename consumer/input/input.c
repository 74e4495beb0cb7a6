#include "consumer/input/input.h"

bool input_has_joined(input *self) {
    bool has_joined = false;
    INPUT_LOCKED(self, has_joined = self->machine->epoch != 0);
    return has_joined;
}

void input_set_busy(input *self, bool is_busy) {
    INPUT_LOCKED(self, consumer_machine_set_busy(self->machine, is_busy));
}

void input_show_state(input *self) {
    if (self->ops->show_state != NULL) {
        self->ops->show_state(self);
    }
}

void input_touch(input *self) {
    INPUT_LOCKED(self, consumer_machine_touch(self->machine, clock_now()));
    if (!self->is_touched) {
        self->is_touched = true;
        input_show_state(self);
    }
}

void input_mark_dirty(input *self) {
    INPUT_LOCKED(self, consumer_machine_mark_dirty(self->machine));
    input_show_state(self);
}

wsync_status input_report_damage(const input *self, const name_sample *damaged,
                                 wsync_error *error) {
    if (damaged->count > 0) {
        return error_set(error, WSYNC_ERR_CORRUPT,
                         "the bytes received over %s differ from those sent for %s",
                         self->transport, name_sample_text(damaged).text);
    }
    return WSYNC_OK;
}

wsync_status input_confirm_verdict(input *self, wsync_status verdict, wsync_error *error) {
    bool blames_bytes = verdict == WSYNC_ERR_CORRUPT || verdict == WSYNC_ERR_MISMATCH;
    if (blames_bytes && self->ops->check_not_dropped != NULL) {
        TRY(self->ops->check_not_dropped(self, error));
    }
    return verdict;
}

wsync_status input_keep_up(input *self, wsync_error *error) {
    TRY(self->ops->ack != NULL ? self->ops->ack(self, false, error) : WSYNC_OK);
    return waiter_check(&self->resources->event_loop.waiter, clock_now(), error);
}
