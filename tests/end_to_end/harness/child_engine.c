#include <inttypes.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/child_process.h"
#include "tests/end_to_end/harness/place.h"

wsync_status engine_open_handle(child_process *self, wsync_error *error) {
    wsync_settings *configured = NULL;
    wsync_status status = child_process_settings(self, WSYNC_ROLE_CONSUMER, &configured, error);
    if (status == WSYNC_OK) {
        status = wsync_consumer_open(configured, &self->own.consumer, error);
    }
    wsync_settings_destroy(configured);
    return status;
}

wsync_status engine_remake_tensors(child_process *self, wsync_error *error) {
    return child_process_make_tensors(self, false, error);
}

wsync_status engine_open(child_process *self, wsync_error *error) {
    TRY(engine_remake_tensors(self, error));
    return engine_open_handle(self, error);
}

wsync_status engine_connect(child_process *self, wsync_error *error) {
    return wsync_consumer_poll(self->own.consumer, 0.3, &self->own.update, error);
}

wsync_status engine_await_withdrawal(child_process *self, wsync_error *error) {
    for (int64_t end = clock_now() + 10 * SECOND; clock_now() < end; clock_sleep(MILLISECOND)) {
        TRY(engine_connect(self, error));
        if (self->own.update == NULL) {
            return WSYNC_OK;
        }
    }
    return error_set(error, WSYNC_ERR_INVALID, "version %" PRId64 " is still on offer",
                     wsync_update_version(self->own.update));
}

wsync_status engine_poll(child_process *self, wsync_error *error) {
    size_t patterns = 0;
    while (patterns < COUNT_OF(self->script.patterns) && self->script.patterns[patterns]) {
        patterns++;
    }
    TRY(wsync_consumer_select(self->own.consumer, self->script.patterns, patterns, error));
    self->seen.batches = 0;
    TRY(wsync_consumer_poll(self->own.consumer, WSYNC_ACCEPT_TIMEOUT, &self->own.update, error));
    int64_t offered = wsync_update_version(self->own.update);
    if (offered != self->script.version) {
        return error_set(error, WSYNC_ERR_INVALID, "was offered version %" PRId64 ", not %" PRId64,
                         offered, self->script.version);
    }
    return WSYNC_OK;
}

wsync_status engine_bind(child_process *self, wsync_error *error) {
    const oracle *tensors = &self->own.tensors;
    return wsync_consumer_bind(self->own.consumer, tensors->views, tensors->count,
                               self->script.bind_flags, error);
}

wsync_status engine_check(child_process *self, wsync_error *error) {
    return oracle_check(&self->own.tensors, self->script.version, error);
}

static wsync_status apply(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    bool in_steps = self->script.out == OUT_BEGIN_APPLY_COMMIT;
    TRY(engine_bind(self, error));
    if (self->script.poisons_first) {
        TRY(oracle_stage(&own->tensors, POISON, error));
    }
    if (in_steps) {
        TRY(wsync_update_begin(own->update, error));
    }
    TRY(child_process_delay(self, error));
    if (self->script.poisons_first) {
        TRY(oracle_queue_write(&own->tensors, own->stream, error));
    }
    TRY(wsync_update_apply(own->update, own->stream, error));
    if (in_steps) {
        if (wsync_consumer_state(own->consumer, NULL) != WSYNC_UPDATING) {
            return error_set(error, WSYNC_ERR_INVALID, "apply ended an update that was begun");
        }
        TRY(wsync_update_commit(own->update, error));
    }
    TRY(engine_check(self, error));
    if (!self->script.poisons_first) {
        return WSYNC_OK;
    }
    TRY(place_finish(self->script.device, own->stream, error));
    return engine_check(self, error);
}

static wsync_status start_loader(child_process *self, wsync_error *error) {
    return loader_start(&self->own.loaded, self->script.items, self->script.version,
                        self->script.device, self->own.stream, self->script.out == OUT_LOAD_OWNED,
                        error);
}

static wsync_status take_batch(void *context, const wsync_batch *batch, wsync_error *error) {
    child_process *self = context;
    if (++self->seen.batches == self->script.failing_batch) {
        return error_set(error, WSYNC_ERR_MISMATCH, "the engine refused batch %zu",
                         self->seen.batches);
    }
    TRY(child_process_delay(self, error));
    return loader_take(&self->own.loaded, batch, error);
}

static wsync_status check_loaded(child_process *self, wsync_error *error) {
    /* Copies out of borrowed tensors are the engine's own work, so it waits for them itself. */
    if (!self->own.loaded.options.allocate) {
        TRY(place_finish(self->script.device, self->own.stream, error));
    }
    return loader_check(&self->own.loaded, error);
}

static wsync_status read_batch(child_process *self, bool *ended, wsync_error *error) {
    const wsync_batch *batch = NULL;
    TRY(wsync_update_next_batch(self->own.update, &self->own.loaded.options, &batch, error));
    *ended = batch == NULL;
    return *ended ? WSYNC_OK : take_batch(self, batch, error);
}

wsync_status engine_read_first_batch(child_process *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    TRY(start_loader(self, error));
    bool ended = false;
    return read_batch(self, &ended, error);
}

wsync_status engine_read_rest(child_process *self, wsync_error *error) {
    for (bool ended = false; !ended;) {
        TRY(read_batch(self, &ended, error));
    }
    return check_loaded(self, error);
}

wsync_status engine_read(child_process *self, wsync_error *error) {
    if (self->script.out == OUT_APPLY || self->script.out == OUT_BEGIN_APPLY_COMMIT) {
        return apply(self, error);
    }
    TRY(start_loader(self, error));
    if (self->script.out == OUT_NEXT_BATCH) {
        return engine_read_rest(self, error);
    }
    TRY(wsync_update_load(self->own.update, &self->own.loaded.options, take_batch, self, error));
    return check_loaded(self, error);
}

wsync_status engine_receive(child_process *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    return engine_read(self, error);
}

static void note_difference(void *context, const char *name) {
    child_process_seen *seen = context;
    size_t used = strlen(seen->differing);
    snprintf(seen->differing + used, sizeof seen->differing - used, "%s ", name);
}

wsync_status engine_verify(child_process *self, wsync_error *error) {
    self->seen.differing[0] = '\0';
    return wsync_consumer_verify(self->own.consumer, self->own.stream, note_difference, &self->seen,
                                 error);
}
