/* Whether a consumer may ask for a delta, and if not, why. */
#include "common/tensor/dtype.h"
#include "consumer/output/apply.h"

/* A region that such a rank has a part in goes unchecked, and so would the others' patches to
 * it. */
static bool lacks_digests(const connection_set *all) {
    bool lacks = false;
    for (size_t i = 0; i < all->count; i++) {
        const connection *from = all->connections[i];
        /* Nothing changes these between `done` and the next offer taken. */
        lacks |= from->at.route->mapping == NULL && from->at.stream->count > 0 &&
                 from->machine.digests.size == 0;
    }
    return lacks;
}

static const char *find_obstacle(const wsync_update *update) {
    const binding *bound = &update->consumer->binding;
    if (lacks_digests(&update->consumer->connections)) {
        return "a rank of the producer sends no digests, so a delta could not be checked";
    }
    /* Memory that two destinations share would get each difference twice. */
    if (bound->writes_shared) {
        return "some of its destinations overlap";
    }
    if (bound->casts) {
        return "it converts dtypes, so it does not hold the bytes that are sent";
    }
    for (uint32_t i = 0; i < bound->list.described.count; i++) {
        const manifest_entry *entry = &bound->list.described.entries[i];
        uint32_t tensor = bound->assignments[i].tensor;
        if (tensor == NO_TENSOR) {
            continue;
        }
        /* Its memory is reread for this name, and must by then have been patched for the other. */
        if (!bound->assignments[i].stores && (update->consumer->connections.count > 1 ||
                                              update->tensors->entries[tensor].holder != tensor)) {
            return "it ties tensors that are sent separately, and may arrive in either order";
        }
        if (!update->is_assembled && (entry->is_shard || entry->next_part != NO_TENSOR)) {
            return "it holds shards of tensors that are sent whole, so it cannot check their "
                   "digests";
        }
        if ((uintptr_t)bound->list.views[i].data % dtype_word_bytes(entry->dtype) != 0) {
            return "the address of a destination is not a multiple of its element's size";
        }
    }
    return NULL;
}

/* Destinations that take the same pieces were patched one by one, and must have come out alike. */
static wsync_status compare_uses(const wsync_update *update, wsync_error *error) {
    const wsync_consumer *consumer = update->consumer;
    const assembly *wanted = &consumer->assembly;
    const uint64_t *sums = consumer->plan_runner.digests.sums;
    name_sample damaged = {0};
    for (const use *next = wanted->uses; next < wanted->uses + wanted->use_count; next++) {
        const use *first = &wanted->uses[wanted->first_uses[next->want]];
        if (sums[digest_as_held(next->destination)] != sums[digest_as_held(first->destination)]) {
            name_sample_add(&damaged, manifest_name(update->tensors, next->tensor));
        }
    }
    return reading_blame(update, &damaged, error);
}

wsync_status patching_record(wsync_update *update, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    patching *self = &consumer->patching;
    if (!update->offer.delta) {
        return WSYNC_OK;
    }
    /* Only a rank that has just restarted with other settings was not known in time. */
    if (update->is_reread && self->changed.status == WSYNC_OK &&
        lacks_digests(&consumer->connections)) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "the producer sent no digests, so its delta cannot be checked");
    }
    TRY(update->is_assembled && update->is_reread ? compare_uses(update, error) : WSYNC_OK);
    self->obstacle = find_obstacle(update);
    self->epoch = update->offer.epoch;
    self->update = update->offer.update;
    self->binding_generation = consumer->binding_generation;
    for (size_t i = 0; i < consumer->connections.count; i++) {
        connection *from = consumer->connections.connections[i];
        /* Nothing changes what was taken. */
        const offer *taken = &from->machine.taken;
        from->applied =
            (connection_history){taken->epoch, taken->update, from->at.route->generation};
    }
    return WSYNC_OK;
}

/* With the lock held. */
static const char *check_version(const wsync_update *update) {
    const consumer_machine *lead = update->consumer->machine;
    const patching *self = &update->consumer->patching;
    wsync_state state = lead->state == WSYNC_UPDATING ? lead->state_before : lead->state;
    if (state != WSYNC_READY) {
        return state == WSYNC_EMPTY ? "it holds no version yet" : "it is dirty";
    }
    if (lead->held_epoch != update->offer.epoch) {
        return "it holds another producer's version";
    }
    if (lead->held_epoch != self->epoch || lead->held_update != self->update) {
        return "the version that it holds was not applied to its destinations";
    }
    return NULL;
}

static const char *check_history(const wsync_update *update, const connection *from) {
    wsync_consumer *consumer = update->consumer;
    if (!update->applies) {
        return "it loads tensors or writes a file, and so keeps no copy to patch";
    }
    event_loop_lock(&consumer->resources.event_loop);
    const char *problem = check_version(update);
    event_loop_unlock(&consumer->resources.event_loop);
    if (problem != NULL) {
        return problem;
    }
    if (consumer->patching.binding_generation != consumer->binding_generation) {
        return "its destinations or its selection have changed";
    }
    if (consumer->patching.obstacle == NULL &&
        (from->applied.epoch != from->machine.taken.epoch ||
         from->applied.generation != from->at.route->generation)) {
        return "its last update came by another route";
    }
    return consumer->patching.obstacle;
}

static wsync_status reread(wsync_update *update, wsync_stream stream, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    wsync_error *changed = &consumer->patching.changed;
    *changed = (wsync_error)WSYNC_ERROR_INIT;
    connection_set_note_busy(&consumer->connections, true);
    wsync_status status = consumer_reread(consumer, stream, NULL, NULL, changed);
    connection_set_note_busy(&consumer->connections, false);
    digests_reset(&consumer->plan_runner.digests);
    update->is_reread = true;
    return status == WSYNC_OK || status == WSYNC_ERR_CORRUPT ? WSYNC_OK
                                                             : error_copy(error, changed);
}

wsync_status patching_claim(wsync_update *update, connection *from, wsync_stream stream,
                            wsync_error *error) {
    const wsync_error *changed = &update->consumer->patching.changed;
    from->claim = (connection_claim){0};
    if (!update->offer.delta || from->routes.chosen != TRANSPORT_TCP) {
        return WSYNC_OK;
    }
    from->claim.why_full = check_history(update, from);
    if (from->claim.why_full == NULL) {
        TRY(update->is_reread ? WSYNC_OK : reread(update, stream, error));
        from->claim = changed->status == WSYNC_OK ? (connection_claim){from->applied.update, NULL}
                                                  : (connection_claim){0, changed->message};
    }
    return WSYNC_OK;
}
