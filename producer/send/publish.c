/* Publishing a list of tensors, by plans that are kept from one update to the next. */
#include "producer/contents.h"
#include "producer/ranks/rank_update.h"
#include "producer/send/lanes.h"
#include "producer/send/sending.h"
#include "producer/snapshot/background.h"

/* A consumer's mapping of memory that was freed would go on showing the old values. */
static wsync_status check_mappings(wsync_producer *self, wsync_error *error) {
    if (self->registered.id == 0) {
        return error_set(error, WSYNC_ERR_INVALID, "no tensors are registered");
    }
    TRY(producer_make_mappable(self, &self->registered, error));
    bool moved = false;
    const route *served = &self->lanes[TRANSPORT_CUDA_DIRECT]->route;
    TRY(served->mapping == NULL ? WSYNC_OK
                                : served->transport->mapping->check(
                                      served->mapping, &self->registered.list, &moved, error));
    return moved ? producer_detach(self, 1U << TRANSPORT_CUDA_DIRECT,
                                   self->resources.values.timeout, error)
                 : WSYNC_OK;
}

/* Packing on the GPU is ordered by the stream itself. The host's reads, and those of cuda-direct's
 * consumers, must wait for it; the mark for those is set early, to pass while consumers accept. */
static wsync_status follow_stream(wsync_producer *self, const source *listed, wsync_error *error) {
    wsync_stream stream = self->update.options.stream;
    if (listed->list.gpu == WSYNC_CPU && stream == NULL) {
        return WSYNC_OK;
    }
    TRY(resources_claim_gpu(&self->resources, listed->list.gpu, stream, error));
    lane *direct = self->lanes[TRANSPORT_CUDA_DIRECT];
    plan_runner *watcher = &direct->plan_runner;
    if (listed->has_host_tensors) {
        return plan_runner_await_caller(watcher, self->resources.gpu, stream, error);
    }
    if (listed != &self->registered) {
        return WSYNC_OK;
    }
    TRY(plan_runner_use(watcher, self->resources.gpu, stream, error));
    plan_runner_follow_caller(watcher);
    return plan_runner_record_fence(watcher, &direct->marks, 0, error);
}

static wsync_status prepare_lane(wsync_producer *self, lane *used, wsync_error *error) {
    const source *listed = self->update.listed;
    const manifest *stream = lanes_stream(self, used);
    uint64_t chunks = ring_chunk_count(used->route.ring, stream->payload_bytes);
    if (used->kind == TRANSPORT_CUDA_DIRECT) {
        used->sealed = chunks;
        used->is_closed = true;
        return WSYNC_OK;
    }
    TRY(plan_runner_use(&used->plan_runner, self->resources.gpu, self->update.options.stream,
                        error));
    return chunks > 0 ? lane_plan(used, listed, error) : lane_close(used, stream, error);
}

static wsync_status send_listed(wsync_producer *self, const source *listed, wsync_error *error) {
    sending *update = &self->update;
    update->listed = listed;
    update->tensors = &listed->sent;
    update->replays = true;
    /* A snapshot's own memory says nothing of the caller's. */
    update->is_disjoint = listed != &self->snapshot ? listed->is_disjoint : update->is_disjoint;
    TRY(contents_check(self, error));
    TRY(copies_compare(self, error));
    TRY(quantizer_prepare(self, error));
    update->planning = clock_now() - update->started_at - update->waiting;
    TRY(sending_offer(self, error));
    for (size_t i = 0; i < self->lane_count; i++) {
        if (self->lanes[i]->has_readers && self->lanes[i]->kind != TRANSPORT_CUDA_DIRECT) {
            TRY(quantizer_measure_listed(self, error));
        }
    }
    int64_t gathered_at = clock_now();
    for (size_t i = 0; i < self->lane_count; i++) {
        if (self->lanes[i]->has_readers) {
            TRY(prepare_lane(self, self->lanes[i], error));
        }
    }
    update->planning += clock_now() - gathered_at;
    return sending_await_outcomes(self, error);
}

static void send_round(wsync_producer *self, const source *listed, wsync_status status) {
    if (status == WSYNC_OK) {
        status = follow_stream(self, listed, &self->update.failure);
    }
    status = rank_update_exchange(self, listed, status);
    if (status == WSYNC_OK) {
        status = send_listed(self, listed, &self->update.failure);
    }
    (void)sending_end(self, status);
}

wsync_status producer_publish_source(wsync_producer *self, const source *listed,
                                     wsync_status status, wsync_report **report,
                                     wsync_error *error) {
    device_trace_begin("weightsync publish");
    send_round(self, listed, status);
    while (sending_resume(self)) {
        send_round(self, listed, WSYNC_OK);
    }
    device_trace_end();
    return sending_close(self, report, error);
}

void wsync_producer_alert(wsync_producer *producer) {
    /* A copy on the host is too slow for a wake-up to matter. */
    if (!background_is_active(producer) && producer->resources.gpu != WSYNC_CPU &&
        !resources_is_inherited(&producer->resources)) {
        event_loop_offer_soon(&producer->resources.event_loop);
    }
}

wsync_status wsync_producer_publish(wsync_producer *producer, const wsync_publish_options *options,
                                    wsync_report **report, wsync_error *error) {
    TRY(sending_open(producer, options, report, error));
    wsync_producer_alert(producer);
    wsync_status status = check_mappings(producer, &producer->update.failure);
    return producer_publish_source(producer, &producer->registered, status, report, error);
}

wsync_status wsync_producer_publish_views(wsync_producer *producer, const wsync_view *views,
                                          size_t count, const wsync_publish_options *options,
                                          wsync_report **report, wsync_error *error) {
    TRY(sending_open(producer, options, report, error));
    wsync_status status =
        producer_list_transient(producer, views, count, true, &producer->update.failure);
    return producer_publish_source(producer, &producer->transient, status, report, error);
}

void wsync_producer_decline(wsync_producer *producer, const char *reason) {
    if (sending_open(producer, NULL, NULL, NULL) == WSYNC_OK) {
        wsync_status status = error_set(&producer->update.failure, WSYNC_ERR_ABORTED, "%s",
                                        reason != NULL ? reason : "no reason given");
        (void)producer_publish_source(producer, &producer->transient, status, NULL, NULL);
    }
}
