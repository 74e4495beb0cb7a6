/* Writing the bound destinations from pieces, whichever rank's chunk is ready first. */
#include "consumer/output/apply.h"
#include "consumer/transfer/assembly.h"

typedef struct planning {
    const wsync_update *update;
    connection *from;
} planning;

/* Whether one pass gives the digest both of what was received and of what the destination holds. */
static bool holds_as_received(const wsync_update *update, uint32_t index) {
    const assembly *wanted = &update->consumer->assembly;
    const use *taker = &wanted->uses[index];
    return wanted->first_uses[taker->want] == index && !apply_casts(update, taker->destination);
}

static wsync_status plan_piece(void *context, uint32_t piece, byte_range range,
                               wsync_error *error) {
    const planning *job = context;
    const wsync_consumer *self = job->update->consumer;
    uint32_t first = self->assembly.first_uses[job->from->pieces->wants[piece]];
    for (uint32_t i = first; i != NO_TENSOR; i = self->assembly.uses[i].next) {
        uint32_t destination = self->assembly.uses[i].destination;
        const wsync_view *view = &self->binding.list.views[destination];
        plan_copy copy = assembly_copy_of(job->update, job->from, piece, view->device);
        copy.target = plan_side_of_view(view);
        copy.store = self->binding.assignments[destination].stores;
        if (job->update->has_digests &&
            (!holds_as_received(job->update, i) || copy.target_digest == COPY_NO_DIGEST)) {
            copy.source_digest = i == first ? copy.target_digest : COPY_NO_DIGEST;
            copy.target_digest = digest_as_held(destination);
        }
        TRY(plan_add(&job->from->plan.plan, &copy, range, error));
    }
    return WSYNC_OK;
}

static wsync_status plan_connections(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    for (size_t i = 0; i < self->connections.count; i++) {
        connection *from = self->connections.connections[i];
        if (!from->plan.is_built || from->planned_route != from->routes.changes ||
            from->planned_digests != update->has_digests) {
            from->planned_digests = update->has_digests;
            from->planned_route = from->routes.changes;
            connection_set_note_busy(&self->connections, true);
            wsync_status status = plan_runner_keep(&self->plan_runner, &from->plan,
                                                   from->at.route->ring, &from->pieces->pieces,
                                                   plan_piece, &(planning){update, from}, error);
            connection_set_note_busy(&self->connections, false);
            TRY(status);
        }
    }
    return WSYNC_OK;
}

static wsync_status unpack_all(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    for (size_t ended = 0; ended < self->connections.count;) {
        connection *from = NULL;
        byte_range range;
        TRY(reading_next(update, &from, &range, error));
        if (range.begin == range.end) {
            ended++;
            continue;
        }
        if (from->pieces->pieces.count > 0) {
            device_trace_begin("weightsync unpack");
            wsync_status status =
                connection_patch_bytes(from) > 0
                    ? patching_apply(update, from, range, error)
                    : plan_runner_replay(&self->plan_runner, &from->plan, from->at.route->ring,
                                         from->at.started - 1, error);
            device_trace_end();
            TRY(status);
        }
        TRY(reading_mark(update, from, error));
    }
    return reading_drain(update, error);
}

wsync_status apply_pieces(wsync_update *update, route_needs needs, wsync_stream stream,
                          wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(assembly_plan(update, true, error));
    TRY(assembly_accept(update, needs, stream, error));
    TRY(plan_connections(update, error));
    TRY(apply_await_caller(update, stream, error));
    TRY(unpack_all(update, error));
    TRY(assembly_check_digests(update, error));
    uint64_t *sums = self->plan_runner.digests.sums;
    for (uint32_t i = 0; update->has_digests && i < self->assembly.use_count; i++) {
        const use *taker = &self->assembly.uses[i];
        sums[digest_as_held(taker->destination)] +=
            holds_as_received(update, i) ? sums[digest_as_received(update, taker->want)] : 0;
    }
    return WSYNC_OK;
}
