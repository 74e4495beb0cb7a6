#include "tests/end_to_end/shards/halt.h"

#include <signal.h>
#include <sys/wait.h>

static wsync_status stop_and_allocate(void *context, wsync_view *views, size_t count,
                                      wsync_error *error) {
    const loader *loaded = context;
    if (loaded->used == 0) {
        raise(SIGSTOP);
    }
    return loaded->options.allocate(context, views, count, error);
}

static wsync_status take(void *context, const wsync_batch *batch, wsync_error *error) {
    return loader_take(context, batch, error);
}

wsync_status engine_load_after_stopping(child_process *self, wsync_error *error) {
    loader *loaded = &self->own.loaded;
    TRY(engine_poll(self, error));
    TRY(loader_start(loaded, fixture.items, self->script.version, self->script.device,
                     self->own.stream, true, error));
    wsync_load_options options = loaded->options;
    options.allocate = stop_and_allocate;
    TRY(wsync_update_load(self->own.update, &options, take, loaded, error));
    return loader_check(loaded, error);
}

void halt_await(child_process *engine) {
    int status = 0;
    ck_assert_int_eq(waitpid(engine->process, &status, WUNTRACED), engine->process);
    ck_assert(WIFSTOPPED(status));
}

wsync_status engine_apply_uncommitted(child_process *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    TRY(engine_bind(self, error));
    TRY(wsync_update_begin(self->own.update, error));
    return wsync_update_apply(self->own.update, self->own.stream, error);
}

wsync_status engine_commit(child_process *self, wsync_error *error) {
    return wsync_update_commit(self->own.update, error);
}

void halt_start_update(int64_t version, child_process *halted, child_process_step *step) {
    sharded_job_set_version(version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        if (fixture.engines[i] != halted || step) {
            fixture_post(fixture.engines[i], fixture.engines[i] == halted ? step : engine_receive);
        }
    }
    sharded_job_post(trainer_publish);
}

void halt_expect_to_hold(child_process *engine, int64_t version) {
    engine->script.version = version;
    fixture_do(engine, engine_check);
    ck_assert_int_eq(engine->seen.state, WSYNC_READY);
    ck_assert_int_eq(engine->seen.held, version);
}
