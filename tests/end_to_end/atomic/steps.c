#include "tests/end_to_end/atomic/steps.h"

#include <inttypes.h>
#include <stdio.h>

child_process *atomic_engine(const char *more) {
    char settings[256];
    snprintf(settings, sizeof settings, "apply=atomic %s", more);
    child_process *engine = fixture_engine(settings);
    fixture_do(engine, engine_bind);
    return engine;
}

void atomic_publish(int64_t version) {
    fixture_set_version(version);
    fixture_do(fixture.trainer, trainer_publish);
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, 0);
    ck_assert_uint_eq(fixture.trainer->seen.report.staged, fixture.engine_count);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        ck_assert_int_eq(fixture_entry(fixture.engines[i])->outcome, WSYNC_STAGED);
    }
}

void atomic_receive(void) {
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_post(fixture.engines[i], engine_receive);
    }
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_expect_ready(fixture.engines[i], fixture.engines[i]->script.version);
    }
}

void atomic_expect_holding(child_process *engine, int64_t version) {
    int64_t next = engine->script.version;
    engine->script.version = version;
    fixture_post(engine, engine_check);
    fixture_expect_ready(engine, version);
    engine->script.version = next;
}

wsync_status engine_find_nothing(child_process *self, wsync_error *error) {
    TRY(wsync_consumer_poll(self->own.consumer, 0, &self->own.update, error));
    return self->own.update == NULL ? WSYNC_OK
                                    : error_set(error, WSYNC_ERR_INVALID, "was offered %" PRId64,
                                                wsync_update_version(self->own.update));
}

wsync_status engine_take_any(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    TRY(wsync_consumer_poll(own->consumer, 0, &own->update, error));
    TRY(own->update ? wsync_update_apply(own->update, own->stream, error) : WSYNC_OK);
    int64_t version = POISON;
    wsync_state state = wsync_consumer_state(own->consumer, &version);
    if (state != WSYNC_READY && state != WSYNC_EMPTY) {
        return error_set(error, WSYNC_ERR_INVALID, "is in state %d", state);
    }
    return oracle_check(&own->tensors, version, error);
}

wsync_status engine_decline(child_process *self, wsync_error *error) {
    (void)error;
    wsync_update_abort(self->own.update, "the engine is draining");
    return WSYNC_OK;
}
