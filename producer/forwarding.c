#include "producer/forwarding.h"

#include "common/tensor/name_sample.h"
#include "producer/producer.h"

typedef struct checking {
    wsync_producer *producer;
    const forwarded *update;
    uint64_t checked[PRODUCER_MOST_PACKERS]; /* the last update for which each packer has passed */
} checking;

/* Consumers have compared what they received with the packer's digests. */
static wsync_status compare_digests(const forwarded *update, packer *used, wsync_error *error) {
    const manifest *tensors = &update->tensors->described;
    const uint64_t *packed = (const void *)packer_digests(used).data;
    name_sample damaged = {0};
    for (uint32_t i = 0; i < tensors->count; i++) {
        if (packed[tensors->entries[i].original] != update->digests[i]) {
            name_sample_add(&damaged, manifest_name(tensors, i));
        }
    }
    return damaged.count == 0 ? WSYNC_OK
                              : error_set(error, WSYNC_ERR_CORRUPT,
                                          "the relay did not send the trainer's bytes of %s",
                                          name_sample_text(&damaged).text);
}

/* The trainer has no digest of a piece, so pieces count if their tensors are right after they have
 * been packed. One reread serves every packer that has finished. */
static wsync_status check_packers(void *context, wsync_error *error) {
    checking *self = context;
    const route_table *routes = send_routes(self->producer->send);
    /* Only this thread changes it, so the lock is not needed. */
    uint64_t update = send_machine(self->producer->send)->offer.update;
    bool has_pieces = false;
    for (size_t i = 0; i < routes->count; i++) {
        packer *used = routes->packers[i];
        if (used->has_readers && used->is_finished && self->checked[i] != update) {
            self->checked[i] = update;
            has_pieces |= used->wants.size > 0;
            TRY(used->wants.size == 0 ? compare_digests(self->update, used, error) : WSYNC_OK);
        }
    }
    const read_check *reread = &self->update->reread;
    return has_pieces ? reread->run(reread->context, error) : WSYNC_OK;
}

wsync_status producer_forward(wsync_producer *producer, const forwarded *update,
                              const wsync_publish_options *options, wsync_report **report,
                              wsync_error *error) {
    checking check = {.producer = producer, .update = update};
    producer->read_check = (read_check){check_packers, &check};
    wsync_status status = producer_begin_send(
        producer, options, &(send_terms){.policy = update->policy}, report, error);
    producer->read_check = (read_check){0};
    TRY(status);
    event_loop_lock(&producer->resources.event_loop);
    producer->resources.values.accept_timeout = update->accept_timeout;
    event_loop_unlock(&producer->resources.event_loop);
    /* With a list for each kind, a partial update between two full ones costs them no plan. */
    tensor_list *list = options->partial ? &producer->passed : &producer->registered;
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = producer_set_list(producer, list, update->tensors->views,
                                       update->tensors->described.count, true, &failure);
    list->is_disjoint = update->is_disjoint;
    return send_whole_list(producer->send, list, &failure, report, error);
}

static bool is_replica_up_to_date(const producer_machine *machine, const peer *known) {
    uint64_t holders = 0;
    FOR_PEERS(sibling, machine) {
        holders += peer_is_sibling(known, sibling) && !sibling->gone && !sibling->silent &&
                   sibling->lag.holds >= machine->latest;
    }
    return holders >= LARGER(known->ranks, 1);
}

wsync_status producer_list_up_to_date(wsync_producer *producer, blob *ids, wsync_error *error) {
    bool is_listed = true;
    event_loop_lock(&producer->resources.event_loop);
    const producer_machine *machine = send_machine(producer->send);
    FOR_PEERS(known, machine) {
        if (!known->gone && is_replica_up_to_date(machine, known)) {
            is_listed &= blob_append(ids, &known->id, sizeof(known->id));
        }
    }
    event_loop_unlock(&producer->resources.event_loop);
    return is_listed ? WSYNC_OK : error_no_memory(error);
}

void producer_wake(wsync_producer *producer) {
    event_loop_wake_from_any_thread(&producer->resources.event_loop);
}
