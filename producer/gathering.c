/* The start of an update: the offer, and the routes that consumers ask for before they accept. */
#include "producer/sending.h"

static bool publishes_registered(const wsync_producer *self) {
    return self->update.listed == &self->registered;
}

static wsync_status make_route(wsync_producer *self, lane *served, wsync_error *error) {
    const settings *values = &self->party.values;
    if (values->transport != TRANSPORT_AUTO && values->transport != served->kind) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer's transport is %s",
                         transport_name(values->transport));
    }
    if (served->kind != TRANSPORT_SHM && values->device == WSYNC_HOST) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer's device is cpu");
    }
    if (served->kind == TRANSPORT_CUDA_DIRECT && !publishes_registered(self)) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer's tensors are not registered");
    }
    if (served->route.generation != 0) {
        return WSYNC_OK;
    }
    route_supply supply = {values, self->party.gpu, &self->registered.list};
    served->ticket.size = 0;
    wsync_status status =
        transport_ops_of(served->kind)->serve(&served->route, &supply, &served->ticket, error);
    if (status != WSYNC_OK) {
        route_close(&served->route);
        /* There may be memory next time. */
        self->routes += status == WSYNC_ERR_NO_MEMORY;
        return status;
    }
    served->route.generation = ++self->last_id;
    return WSYNC_OK;
}

/* With the lock held. */
static void serve(wsync_producer *self, transport_kind kind) {
    lane *served = &self->lanes[kind];
    wsync_error refusal = WSYNC_ERROR_INIT;
    int64_t started_at = clock_now();
    pump_unlock(&self->party.pump);
    device_trace_begin("weightsync serve");
    bool made = make_route(self, served, &refusal) == WSYNC_OK;
    device_trace_end();
    pump_lock(&self->party.pump);
    self->update.planning += clock_now() - started_at;
    producer_machine_route(&self->machine, kind, served->route.generation,
                           blob_span(&served->ticket), made ? NULL : &refusal, clock_now());
}

/* With the lock held. */
static wsync_status gather(wsync_producer *self, const message *offer, wsync_error *error) {
    producer_machine *machine = &self->machine;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        bool on_offer = kind != TRANSPORT_CUDA_DIRECT || publishes_registered(self);
        machine->lanes[kind].generation = on_offer ? self->lanes[kind].route.generation : 0;
    }
    /* One that has just said goodbye is not to be reported as dead. */
    pump_deliver(&self->party.pump);
    TRY(producer_machine_offer(machine, offer, clock_now(), error));
    self->update.is_offered = true;
    while (machine->phase == PRODUCER_GATHERING) {
        machine->worked_at = clock_now();
        const peer *asker = producer_machine_asker(machine);
        if (asker != NULL) {
            serve(self, asker->wanted);
        } else {
            TRY(pump_pause(&self->party.pump, WAITER_INTERVAL, error));
        }
    }
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        lane *used = &self->lanes[kind];
        used->has_readers = producer_machine_readers(machine, kind, &used->acked);
        lane_start(used, self->party.values.digest && kind != TRANSPORT_CUDA_DIRECT);
    }
    return WSYNC_OK;
}

static wsync_status describe_offer(wsync_producer *self, message *offer, gpu_uuid *uuid,
                                   wsync_error *error) {
    party *own = &self->party;
    transport_kind forced = own->values.transport;
    if (forced == TRANSPORT_CUDA_IPC && own->values.device != WSYNC_HOST) {
        wsync_status status = party_claim_current_gpu(own, error);
        if (status != WSYNC_OK) {
            error_add_context(error, "the transport cuda-ipc needs a GPU");
            return status;
        }
    }
    if (self->offered_registered != publishes_registered(self) || self->offered_gpu != own->gpu) {
        self->offered_registered = publishes_registered(self);
        self->offered_gpu = own->gpu;
        self->routes++;
    }
    const sending *update = &self->update;
    *offer = (message){.version = update->options.version,
                       .partial = update->options.partial,
                       .routes = self->routes};
    if (update->listed != NULL) {
        offer->manifest = update->listed->manifest_id;
        offer->entries = blob_span(&update->listed->encoded);
    }
    if (forced != TRANSPORT_AUTO) {
        offer->transport = span_of_text(transport_name(forced));
    }
    if (own->gpu != WSYNC_HOST) {
        TRY(device_gpus()->describe(own->gpu, uuid, NULL, 0, error));
        offer->gpu = (span){(const char *)uuid->bytes, sizeof(uuid->bytes)};
    }
    return WSYNC_OK;
}

wsync_status sending_offer(wsync_producer *self, wsync_error *error) {
    sending *update = &self->update;
    message offer;
    TRY(describe_offer(self, &offer, &update->gpu, error));
    int64_t offered_at = clock_now();
    int64_t planned_before = update->planning;
    pump_set_eager(&self->party.pump, true, self->party.gpu != WSYNC_HOST);
    device_trace_begin("weightsync wait");
    pump_lock(&self->party.pump);
    wsync_status status = gather(self, &offer, error);
    pump_unlock(&self->party.pump);
    device_trace_end();
    update->advanced_at = clock_now();
    update->waiting = update->advanced_at - offered_at - (update->planning - planned_before);
    self->party.pump.waiter.progress.transferring = true;
    return status;
}
