#include "tests/atomic/steps.h"

#include <inttypes.h>
#include <stdio.h>

actor *atomic_engine(const char *more) {
    char settings[256];
    snprintf(settings, sizeof settings, "apply=atomic %s", more);
    actor *engine = stage_engine(settings);
    stage_do(engine, engine_bind);
    return engine;
}

void atomic_publish(int64_t version) {
    stage_set_version(version);
    stage_do(scene.trainer, trainer_publish);
    ck_assert_uint_eq(scene.trainer->seen.report.committed, 0);
    ck_assert_uint_eq(scene.trainer->seen.report.staged, scene.engine_count);
    for (size_t i = 0; i < scene.engine_count; i++) {
        ck_assert_int_eq(stage_entry(scene.engines[i])->outcome, WSYNC_STAGED);
    }
}

void atomic_receive(void) {
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_post(scene.engines[i], engine_receive);
    }
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_expect_ready(scene.engines[i], scene.engines[i]->script.version);
    }
}

void atomic_expect_holding(actor *engine, int64_t version) {
    int64_t next = engine->script.version;
    engine->script.version = version;
    stage_post(engine, engine_check);
    stage_expect_ready(engine, version);
    engine->script.version = next;
}

wsync_status engine_find_nothing(actor *self, wsync_error *error) {
    TRY(wsync_consumer_poll(self->own.consumer, 0, &self->own.update, error));
    return self->own.update == NULL ? WSYNC_OK
                                    : error_set(error, WSYNC_ERR_INVALID, "was offered %" PRId64,
                                                wsync_update_version(self->own.update));
}

wsync_status engine_take_any(actor *self, wsync_error *error) {
    actor_own *own = &self->own;
    TRY(wsync_consumer_poll(own->consumer, 0, &own->update, error));
    TRY(own->update ? wsync_update_apply(own->update, own->stream, error) : WSYNC_OK);
    int64_t version = POISON;
    wsync_state state = wsync_consumer_state(own->consumer, &version);
    if (state != WSYNC_READY && state != WSYNC_EMPTY) {
        return error_set(error, WSYNC_ERR_INVALID, "is in state %d", state);
    }
    return oracle_check(&own->tensors, version, error);
}

wsync_status engine_decline(actor *self, wsync_error *error) {
    (void)error;
    wsync_update_abort(self->own.update, "the engine is draining");
    return WSYNC_OK;
}
