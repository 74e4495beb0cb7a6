#include "producer/forwarding.h"

#include "common/tensor/name_sample.h"
#include "producer/producer.h"

/* A large model takes longer to reread than a consumer waits with no sign of work. */
#define REREAD_STEP_BYTES (UINT64_C(32) << 20)

typedef struct checking {
    wsync_producer *producer;
    const forwarded *update;
    uint64_t checked[PRODUCER_MOST_PACKERS]; /* the last update for which each packer has passed */
} checking;

/* `what` begins the failure's text. */
static wsync_status compare_digests(const forwarded *update, const uint64_t *found,
                                    const char *what, wsync_error *error) {
    const manifest *tensors = &update->tensors->described;
    name_sample damaged = {0};
    for (uint32_t i = 0; i < tensors->count; i++) {
        if (found[tensors->entries[i].original] != update->digests[i]) {
            name_sample_add(&damaged, manifest_name(tensors, i));
        }
    }
    return damaged.count == 0 ? WSYNC_OK
                              : error_set(error, WSYNC_ERR_CORRUPT, "%s the trainer's bytes of %s",
                                          what, name_sample_text(&damaged).text);
}

typedef struct rereading {
    const view_list *list;
    plan_runner runner;
} rereading;

/* Digest number i is that of tensor i. */
static wsync_status plan_tensor(void *context, uint32_t tensor, byte_range range,
                                wsync_error *error) {
    rereading *self = context;
    plan_copy copy = {.tensors = &self->list->described,
                      .tensor = tensor,
                      .device = WSYNC_CPU,
                      .source = plan_side_of_view(&self->list->views[tensor]),
                      .target = plan_side_of_view(&self->list->views[tensor]),
                      .source_digest = tensor,
                      .target_digest = COPY_NO_DIGEST};
    return self->list->described.entries[tensor].original == tensor
               ? plan_add(&self->runner.once, &copy, range, error)
               : WSYNC_OK;
}

static wsync_status take_digests(wsync_producer *producer, rereading *self, wsync_error *error) {
    const manifest *tensors = &self->list->described;
    event_loop *loop = &producer->resources.event_loop;
    TRY(digests_extend(&self->runner.digests, tensors->count, error));
    size_t cursor = 0;
    for (uint64_t begin = 0; begin < tensors->payload_bytes; begin += REREAD_STEP_BYTES) {
        byte_range range = {begin, SMALLER(begin + REREAD_STEP_BYTES, tensors->payload_bytes)};
        (void)plan_runner_start_once(&self->runner, NULL);
        TRY(plan_visit(tensors, &cursor, range, plan_tensor, self, error));
        TRY(plan_runner_run_once(&self->runner, NULL, 0, error));
        event_loop_lock(loop);
        producer_machine_note_work(send_machine(producer->send), clock_now());
        event_loop_unlock(loop);
        TRY(waiter_check(&loop->waiter, clock_now(), error));
    }
    return WSYNC_OK;
}

wsync_status producer_reread(wsync_producer *producer, const forwarded *update,
                             wsync_error *error) {
    resources *own = &producer->resources;
    rereading job = {.list = update->tensors};
    plan_runner_init(&job.runner, false, &own->values, &own->event_loop.waiter, own->pool);
    wsync_status status = take_digests(producer, &job, error);
    if (status == WSYNC_OK) {
        status = compare_digests(update, job.runner.digests.sums,
                                 "the relay's memory no longer has", error);
    }
    plan_runner_release(&job.runner);
    return status;
}

/* Consumers have compared what they received with the packer's digests. */
static wsync_status check_packed(const forwarded *update, packer *used, wsync_error *error) {
    return compare_digests(update, (const void *)packer_digests(used).data,
                           "the relay did not send", error);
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
            TRY(used->wants.size == 0 ? check_packed(self->update, used, error) : WSYNC_OK);
        }
    }
    return has_pieces ? producer_reread(self->producer, self->update, error) : WSYNC_OK;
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
