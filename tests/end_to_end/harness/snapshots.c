#include "tests/end_to_end/harness/snapshots.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/memory.h"

/* The latest, by version. */
static wsync_delivery *deliveries[8];

static wsync_delivery **delivery_of(const child_process *self) {
    return &deliveries[(uint64_t)self->script.version % COUNT_OF(deliveries)];
}

static wsync_status add_all(child_process *self, const wsync_publish_options *options,
                            wsync_delivery **delivery, wsync_error *error) {
    child_process_own *own = &self->own;
    TRY(wsync_producer_begin_snapshot(own->producer, options, error));
    wsync_status status = WSYNC_OK;
    for (size_t i = 0; status == WSYNC_OK && i < own->tensors.count; i++) {
        status = wsync_producer_add(own->producer, &own->tensors.views[i], own->stream, error);
    }
    return wsync_producer_finish_snapshot(own->producer, delivery, error);
}

wsync_status trainer_snapshot(child_process *self, wsync_error *error) {
    child_process_own *own = &self->own;
    TRY(self->script.in == IN_REGISTER ? trainer_register(self, error) : WSYNC_OK);
    TRY(oracle_stage(&own->tensors, self->script.version, error));
    TRY(child_process_delay(self, error));
    TRY(oracle_queue_write(&own->tensors, own->stream, error));
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = self->script.version;
    options.stream = own->stream;
    options.partial = self->script.partial;
    wsync_delivery **delivery = delivery_of(self);
    wsync_delivery_destroy(*delivery);
    *delivery = NULL;
    TRY(self->script.in == IN_ADD ? add_all(self, &options, delivery, error)
        : self->script.in == IN_REGISTER
            ? wsync_producer_snapshot(own->producer, &options, delivery, error)
            : wsync_producer_snapshot_views(own->producer, own->tensors.views, own->tensors.count,
                                            &options, delivery, error));
    /* On another stream, so that a read still queued shows. */
    return oracle_write(&own->tensors, POISON, error);
}

static wsync_status await_delivery(child_process *self, double seconds, wsync_error *error) {
    const wsync_report *report = NULL;
    wsync_status status = wsync_delivery_wait(*delivery_of(self), seconds, &report, error);
    trainer_note_report(self, report);
    return status;
}

wsync_status trainer_await_delivery(child_process *self, wsync_error *error) {
    return await_delivery(self, INFINITY, error);
}

wsync_status trainer_glance_at_delivery(child_process *self, wsync_error *error) {
    return await_delivery(self, 0, error);
}

wsync_status engine_expect_no_offer(child_process *self, wsync_error *error) {
    wsync_update *update = NULL;
    TRY(wsync_consumer_poll(self->own.consumer, 0.4, &update, error));
    return update == NULL ? WSYNC_OK
                          : error_set(error, WSYNC_ERR_INVALID, "was offered version %" PRId64,
                                      wsync_update_version(update));
}

void snapshots_take(child_process *trainer, int64_t version) {
    trainer->script.version = version;
    fixture_do(trainer, trainer_snapshot);
}

void snapshots_expect(child_process *trainer, int64_t version, wsync_status status,
                      const char *text) {
    trainer->script.version = version;
    fixture_post(trainer, trainer_await_delivery);
    fixture_expect(trainer, status, text);
}

void snapshots_receive(child_process *engine, int64_t version) {
    engine->script.version = version;
    fixture_post(engine, engine_receive);
    fixture_expect_ready(engine, version);
}

void snapshots_sync(int64_t version) {
    fixture_set_version(version);
    snapshots_take(fixture.trainer, version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_post(fixture.engines[i], engine_receive);
    }
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_expect_ready(fixture.engines[i], version);
    }
    snapshots_expect(fixture.trainer, version, WSYNC_OK, "");
    ck_assert_int_eq(fixture.trainer->seen.report.version, version);
}
