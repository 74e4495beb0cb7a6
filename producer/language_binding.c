#include "producer/language_binding.h"

#include "producer/producer.h"
#include "producer/snapshot/delivery.h"

uint64_t producer_revision(wsync_producer *producer) {
    event_loop_lock(&producer->resources.event_loop);
    uint64_t revision = producer->changes.revision;
    event_loop_unlock(&producer->resources.event_loop);
    return revision;
}

void producer_note_failure(wsync_producer *producer, uint64_t revision, const char *const *names,
                           size_t count) {
    /* A rank does not know what the others would have sent. */
    bool is_known = names != NULL && producer->resources.values.world_size == 1;
    name_filter listed = {0};
    for (size_t i = 0; is_known && i < count; i++) {
        is_known = name_filter_add(&listed, span_of_text(names[i]), NULL) == WSYNC_OK;
    }
    event_loop_lock(&producer->resources.event_loop);
    if (producer->changes.revision == revision) {
        (void)changes_begin(&producer->changes, is_known);
    }
    if (is_known) {
        /* If this fails, every tensor counts as changed. */
        (void)!changes_list(&producer->changes, &listed.patterns, 0, NULL);
    }
    event_loop_unlock(&producer->resources.event_loop);
    name_filter_destroy(&listed);
}

void producer_set_read_check(wsync_producer *producer, read_check check) {
    producer->read_check = check;
}

wsync_status producer_meet_ranks(wsync_producer *producer, bool partial, wsync_error *error) {
    TRY(producer_check_process(producer, error));
    TRY(snapshots_stop(&producer->snapshots, partial ? STOP_FOR_PARTIAL : STOP_FOR_PUBLISH, error));
    return send_meet_ranks(producer->send, error);
}

void producer_allow_unused_patterns(wsync_producer *producer, bool allows) {
    producer->rules.allows_unused = allows;
}

void producer_invite_to_snapshots(wsync_producer *producer, bool invites) {
    producer->snapshots.are_by_invitation = invites;
}

wsync_status producer_offer_again(wsync_producer *producer, int64_t version,
                                  wsync_delivery **delivery, wsync_error *error) {
    if (producer->snapshots.thread == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "no snapshot has been taken");
    }
    TRY(delivery_create(version, &producer->resources.event_loop.waiter.cancelled, delivery,
                        error));
    snapshot_thread_offer_again(producer->snapshots.thread, delivery_share(*delivery));
    return WSYNC_OK;
}

const manifest *producer_offered_tensors(wsync_producer *producer) {
    event_loop_lock(&producer->resources.event_loop);
    const manifest *tensors = send_offered_tensors(producer->send);
    event_loop_unlock(&producer->resources.event_loop);
    return tensors;
}

wsync_status producer_note_pause(wsync_producer *producer, const char *engine, bool is_paused,
                                 wsync_error *error) {
    event_loop_lock(&producer->resources.event_loop);
    bool is_noted =
        producer_machine_note_pause(send_machine(producer->send), engine, is_paused, clock_now());
    event_loop_unlock(&producer->resources.event_loop);
    return is_noted ? WSYNC_OK : error_no_memory(error);
}

wsync_status producer_describe(wsync_producer *producer, blob *encoded, wsync_error *error) {
    event_loop_lock(&producer->resources.event_loop);
    wsync_status status =
        relayed_describe(send_relayed(producer->send), clock_now(), encoded, error);
    event_loop_unlock(&producer->resources.event_loop);
    return status;
}
