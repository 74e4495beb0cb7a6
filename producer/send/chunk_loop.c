#include "producer/send/chunk_loop.h"

#define POLL_INTERVAL MILLISECOND
/* Asking a GPU whether it has finished a chunk costs a third as much as adding a tensor. */
#define GPU_POLL_INTERVAL (40 * MICROSECOND)

#define FOR_READ_PACKERS(index, self)                                                              \
    for (size_t index = 0; (index) < (self)->routes->count; (index)++)                             \
        if ((self)->routes->packers[index]->has_readers)

/* ---- Starting ---- */

/* With the lock held, which it lets go of meanwhile. */
static wsync_status start_deltas(chunk_loop *self, size_t index, uint64_t first_update,
                                 wsync_error *error) {
    resources *own = self->own;
    packer *used = self->routes->packers[index];
    if (!used->route.transport->carries_deltas) {
        producer_machine_choose_deltas(self->machine, index, NULL);
        return WSYNC_OK;
    }
    if (used->delta_base == NULL) {
        /* Deltas are for consumers on other hosts, so no core need be left to them. */
        copy_pool_set_alone(own->pool, true);
        event_loop_unlock(&own->event_loop);
        wsync_status status = delta_base_create(
            &used->delta_base, used->route.ring, &used->runner,
            own->values.delta_device == PLACEMENT_CUDA ? own->gpu : WSYNC_CPU, error);
        event_loop_lock(&own->event_loop);
        TRY(status);
    }
    producer_machine_choose_deltas(self->machine, index, delta_base_updates(used->delta_base));
    delta_base_terms terms = {.updates = {first_update, self->machine->offer.update},
                              .payload = packer_payload(used, self->source->list)};
    FOR_PEERS(reader, self->machine) {
        if (reader->phase == PEER_READING && reader->packer == index) {
            terms.makes_deltas |= reader->gets_deltas;
            terms.keeps_chunks |= !reader->gets_deltas;
        }
    }
    delta_base_start(used->delta_base, terms);
    return WSYNC_OK;
}

/* With the lock held. */
static wsync_status start_packers(chunk_loop *self, uint64_t first_update, wsync_error *error) {
    const settings *values = &self->own->values;
    for (size_t i = 0; i < self->routes->count; i++) {
        packer *used = self->routes->packers[i];
        used->has_readers = producer_machine_readers(self->machine, i, &used->acked);
        if (used->has_readers) {
            packer_start(used, self->source->list, values->digest || values->delta);
            TRY(values->delta ? start_deltas(self, i, first_update, error) : WSYNC_OK);
        }
    }
    return senders_start(&self->routes->senders, error);
}

wsync_status chunk_loop_start(chunk_loop *self, read_check check, uint64_t first_update,
                              wsync_error *error) {
    self->read_check = check;
    self->own->event_loop.waiter.progress.transferring = true;
    event_loop_lock(&self->own->event_loop);
    wsync_log_level level = self->own->values.rank > 0 ? WSYNC_LOG_DEBUG : WSYNC_LOG_INFO;
    self->progress = progress_log_start("sending", self->machine->offer.version, level);
    wsync_status status = start_packers(self, first_update, error);
    event_loop_unlock(&self->own->event_loop);
    return status;
}

bool chunk_loop_has_readers(const chunk_loop *self) {
    FOR_READ_PACKERS(i, self) {
        return true;
    }
    return false;
}

bool chunk_loop_packs(const chunk_loop *self) {
    bool packs = false;
    FOR_READ_PACKERS(i, self) {
        packs |= self->routes->packers[i]->route.ring != NULL;
    }
    return packs;
}

uint32_t chunk_loop_oldest_needed(const chunk_loop *self) {
    uint32_t oldest = NO_TENSOR;
    FOR_READ_PACKERS(i, self) {
        const packer *used = self->routes->packers[i];
        oldest = used->wants.size > 0 ? SMALLER(oldest, used->oldest_needed[used->cursor]) : oldest;
    }
    return oldest;
}

/* ---- One turn over the packers, with the lock held ---- */

typedef struct turn {
    int64_t now;
    bool advanced;
    bool awaits_gpu;
} turn;

/* The entries that a list which nobody declared has gained since the packer's readers last heard.
 */
static span take_new_entries(const tensor_list *list, packer *used) {
    size_t sent = used->entries_sent;
    if (list->id != 0 || sent == list->encoded.size) {
        return (span){0};
    }
    used->entries_sent = list->encoded.size;
    return (span){list->encoded.data + sent, list->encoded.size - sent};
}

static wsync_status announce_chunk(chunk_loop *self, size_t index, int64_t now,
                                   wsync_error *error) {
    packer *used = self->routes->packers[index];
    const chunk_ring *ring = used->route.ring;
    uint64_t chunk = self->machine->packers[index].announced;
    outgoing_chunk delta = {0};
    if (used->delta_base != NULL) {
        event_loop_unlock(&self->own->event_loop);
        device_trace_begin("weightsync delta");
        wsync_status status = delta_base_encode(used->delta_base, chunk, &delta, error);
        device_trace_end();
        event_loop_lock(&self->own->event_loop);
        TRY(status);
        producer_machine_note_work(self->machine, clock_now());
    }
    byte_range range =
        ring_chunk_range(ring, chunk, packer_payload(used, self->source->list)->payload_bytes);
    producer_machine_announce(self->machine, index, range.end - range.begin, delta.size,
                              take_new_entries(self->source->list, used), now);
    used->announced_at = now;
    if (used->route.transport->sender != NULL) {
        outgoing_chunk whole = {.index = chunk,
                                .ring = &ring->buffer,
                                .data = ring_slot(ring, chunk),
                                .size = range.end - range.begin,
                                .ring_bytes = ring->chunk_bytes * ring->slots};
        senders_send(&self->routes->senders, used->kind, index, false, whole);
        if (used->delta_base != NULL) {
            senders_send(&self->routes->senders, used->kind, index, true,
                         delta.size > 0 ? delta : whole);
        }
    }
    return WSYNC_OK;
}

/* With the lock held, which it lets go of meanwhile. An offer may stand for long, and memory that
 * was replaced in that time would show its old values to consumers. They copy while this checks. */
static wsync_status check_mapped_memory(chunk_loop *self, const route *read, wsync_error *error) {
    bool moved = false;
    event_loop_unlock(&self->own->event_loop);
    wsync_status status =
        read->transport->mapping->check(read->mapping, &self->source->list->given, &moved, error);
    event_loop_lock(&self->own->event_loop);
    return moved ? error_set(error, WSYNC_ERR_INVALID,
                             "the memory of the registered tensors was given back during the "
                             "publish; offload them only after it has returned")
                 : status;
}

/* Tells the readers of each chunk, and then of the end, once the device has got that far. */
static wsync_status announce(chunk_loop *self, size_t index, turn *result, wsync_error *error) {
    packer *used = self->routes->packers[index];
    const packer_state *state = &self->machine->packers[index];
    while (state->announced < used->closed || (used->is_finished && !state->done)) {
        bool is_ready = false;
        TRY(packer_is_ready(used, self->source, state->announced, &is_ready, error));
        if (!is_ready) {
            result->awaits_gpu = true;
            break;
        }
        if (state->announced < used->closed) {
            TRY(announce_chunk(self, index, result->now, error));
        } else {
            TRY(used->route.mapping != NULL ? check_mapped_memory(self, &used->route, error)
                                            : WSYNC_OK);
            TRY(used->delta_base != NULL ? delta_base_finish(used->delta_base, error) : WSYNC_OK);
            producer_machine_done(self->machine, index, take_new_entries(self->source->list, used),
                                  packer_digests(used), result->now);
        }
        result->advanced = true;
    }
    return WSYNC_OK;
}

static wsync_status advance_packer(chunk_loop *self, size_t index, turn *result,
                                   wsync_error *error) {
    packer *used = self->routes->packers[index];
    used->has_readers = producer_machine_readers(self->machine, index, &used->acked);
    if (!used->has_readers) {
        return WSYNC_OK;
    }
    TRY(announce(self, index, result, error));
    if (!packer_can_advance(used, self->source)) {
        return WSYNC_OK;
    }
    event_loop_unlock(&self->own->event_loop);
    wsync_status status = packer_advance(used, self->source, error);
    event_loop_lock(&self->own->event_loop);
    result->advanced = true;
    return status;
}

static wsync_status check_reads(chunk_loop *self, turn *result, wsync_error *error) {
    if (self->read_check.run == NULL || !producer_machine_begin_read_check(self->machine)) {
        return WSYNC_OK;
    }
    event_loop_unlock(&self->own->event_loop);
    wsync_status status = self->read_check.run(self->read_check.context, error);
    event_loop_lock(&self->own->event_loop);
    TRY(status);
    producer_machine_pass_read_check(self->machine, clock_now());
    result->advanced = true;
    return WSYNC_OK;
}

/* The slowest reader counts. One that wants only some pieces is as far as its share of those. */
static void note_progress(chunk_loop *self, int64_t now) {
    const tensor_list *list = self->source->list;
    wsync_progress *progress = &self->own->event_loop.waiter.progress;
    progress->bytes_total = list->id != 0 ? list->sent.bytes : 0;
    progress->bytes_done = list->sent.bytes;
    FOR_READ_PACKERS(i, self) {
        const packer *used = self->routes->packers[i];
        uint64_t acked = used->acked * ring_chunk_bytes(used->route.ring);
        uint64_t wanted = packer_payload(used, list)->bytes;
        if (acked < wanted) {
            double done = (double)acked * ((double)list->sent.bytes / (double)wanted);
            progress->bytes_done = SMALLER(progress->bytes_done, (uint64_t)done);
        }
    }
    progress_log_note(&self->progress, progress, now);
}

static wsync_status take_turn(chunk_loop *self, turn *result, wsync_error *error) {
    *result = (turn){.now = clock_now()};
    self->turned_at = result->now;
    producer_machine_note_work(self->machine, result->now);
    TRY(rank_update_note_work(self->ranks, error));
    FOR_READ_PACKERS(i, self) {
        TRY(advance_packer(self, i, result, error));
    }
    TRY(check_reads(self, result, error));
    note_progress(self, result->now);
    int64_t timeout = self->own->values.timeout;
    if (result->advanced || !result->awaits_gpu) {
        self->advanced_at = clock_now();
    } else if (result->now - self->advanced_at > timeout) {
        return error_set(error, WSYNC_ERR_TIMEOUT, "%s did not finish the queued work within %g s",
                         device_name(self->own->gpu).text, clock_seconds(timeout));
    }
    return WSYNC_OK;
}

/* ---- Waiting ---- */

static bool has_unannounced(const chunk_loop *self, size_t index) {
    /* Only this thread changes `announced`, so the lock is not needed. */
    return self->machine->packers[index].announced < self->routes->packers[index]->closed;
}

static bool has_waited(const chunk_loop *self, size_t index, slot_wait limit, int64_t now) {
    bool is_stuck = false;
    FOR_PEERS(reader, self->machine) {
        is_stuck |= limit.since != 0 && reader->phase == PEER_READING && reader->packer == index &&
                    now - reader->progress_at > limit.duration / 2;
    }
    int64_t since = LARGER(self->routes->packers[index]->announced_at, limit.since);
    return now - since > limit.duration * (is_stuck ? 4 : 1);
}

static bool must_wait(const chunk_loop *self, bool flushes, slot_wait wait_limit, int64_t now) {
    if (self->source->is_complete) {
        return !producer_machine_settled(self->machine);
    }
    FOR_READ_PACKERS(i, self) {
        const packer *used = self->routes->packers[i];
        bool is_unread = wait_limit.duration > 0 && !has_unannounced(self, i) &&
                         has_waited(self, i, wait_limit, now);
        if ((packer_is_behind(used) && !is_unread) || (flushes && has_unannounced(self, i))) {
            return true;
        }
    }
    return false;
}

static wsync_status take_turns(chunk_loop *self, bool flushes, slot_wait wait_limit,
                               wsync_error *error) {
    event_loop *loop = &self->own->event_loop;
    int64_t longest = wait_limit.duration > 0 ? wait_limit.duration / 4 : WAITER_INTERVAL;
    self->advanced_at = clock_now();
    event_loop_lock(loop);
    wsync_status status = WSYNC_OK;
    for (turn last; status == WSYNC_OK && (status = take_turn(self, &last, error)) == WSYNC_OK &&
                    must_wait(self, flushes, wait_limit, last.now);) {
        status = last.advanced
                     ? event_loop_poll(loop, error)
                     : event_loop_wait(
                           loop, last.awaits_gpu ? event_loop_gpu_wait(self->advanced_at) : longest,
                           error);
    }
    event_loop_unlock(loop);
    return status;
}

wsync_status chunk_loop_poll(chunk_loop *self, wsync_error *error) {
    int64_t now = clock_now();
    bool is_due = now - self->turned_at > POLL_INTERVAL;
    bool may_ask = self->own->gpu == WSYNC_CPU || now - self->turned_at > GPU_POLL_INTERVAL;
    FOR_READ_PACKERS(i, self) {
        is_due |= may_ask && has_unannounced(self, i);
    }
    if (!is_due) {
        return WSYNC_OK;
    }
    self->advanced_at = now;
    turn last;
    event_loop_lock(&self->own->event_loop);
    wsync_status status = take_turn(self, &last, error);
    event_loop_unlock(&self->own->event_loop);
    TRY(status);
    return waiter_check(&self->own->event_loop.waiter, now, error);
}

wsync_status chunk_loop_pack(chunk_loop *self, wsync_stream stream, slot_wait wait_limit,
                             wsync_error *error) {
    const pack_source *source = self->source;
    int64_t started_at = source->is_complete ? clock_now() : 0;
    bool waits = source->is_complete;
    FOR_READ_PACKERS(i, self) {
        packer *used = self->routes->packers[i];
        TRY(packer_prepare(used, source, self->own->gpu, stream, error));
        /* Most added tensors fit the open chunk, and so need neither the lock nor a wait. */
        if (!source->is_complete && packer_can_advance(used, source)) {
            TRY(packer_advance(used, source, error));
        }
        waits |= packer_is_behind(used);
    }
    self->planning += source->is_complete ? clock_now() - started_at : 0;
    return waits ? take_turns(self, false, wait_limit, error) : chunk_loop_poll(self, error);
}

wsync_status chunk_loop_flush(chunk_loop *self, wsync_error *error) {
    return take_turns(self, true, (slot_wait){0}, error);
}

/* ---- Stopping ---- */

static uint64_t bytes_in(const chunk_loop *self, size_t index, uint64_t chunks) {
    const packer *used = self->routes->packers[index];
    return SMALLER(chunks * ring_chunk_bytes(used->route.ring),
                   packer_payload(used, self->source->list)->bytes);
}

/* Only a consumer knows how much it reads of memory that it maps. */
static consumer_bytes count_consumer(const chunk_loop *self, const peer *reader) {
    const transport_ops *transport = transport_ops_of(reader->transport);
    consumer_bytes sent = {.peer_number = reader->number,
                           .consumer = reader->id,
                           .bytes = bytes_in(self, reader->packer, reader->acked),
                           .failed_ranks = self->machine->values->rank > 0 &&
                                           fallback_affects(self->machine, reader)};
    if (transport->mapping != NULL) {
        sent.bytes = sent.bytes > 0 ? reader->wanted_bytes : 0;
    } else if (transport->sender == NULL && self->source->list->id != 0) {
        sent.bytes = SMALLER(sent.bytes, reader->wanted_bytes);
    } else if (reader->gets_deltas) {
        const delta_base *base = self->routes->packers[reader->packer]->delta_base;
        sent.bytes = SMALLER(sent.bytes, delta_base_bytes_in(base, reader->acked));
        sent.why_full = delta_base_why_whole(base);
    }
    return sent;
}

/* With the lock held. Readers that share a ring or a broadcast share its bytes on the wire. */
static uint64_t count_bytes(chunk_loop *self) {
    uint64_t mapped = 0;
    uint64_t total = 0;
    FOR_PEERS(reader, self->machine) {
        if (!reader->is_settled && reader->transport != TRANSPORT_AUTO) {
            consumer_bytes sent = count_consumer(self, reader);
            /* With no memory for it, the report shows no bytes for this consumer. */
            (void)blob_append(&self->sent, &sent, sizeof(sent));
            mapped += transport_maps_tensors(reader->transport) ? sent.bytes : 0;
            total += transport_ops_of(reader->transport)->sends_one_copy_each ? sent.bytes : 0;
        }
    }
    for (size_t i = 0; i < self->machine->packer_count; i++) {
        uint64_t announced = bytes_in(self, i, self->machine->packers[i].announced);
        const transport_ops *transport = transport_ops_of(self->machine->packers[i].kind);
        total += transport->mapping != NULL       ? SMALLER(announced, mapped)
                 : transport->sends_one_copy_each ? 0
                                                  : announced;
    }
    return total;
}

uint64_t chunk_loop_stop(chunk_loop *self, const wsync_error *failure) {
    event_loop_lock(&self->own->event_loop);
    if (failure->status != WSYNC_OK) {
        producer_machine_abort(self->machine, failure);
    }
    senders_review(&self->routes->senders);
    uint64_t wire_bytes = count_bytes(self);
    event_loop_unlock(&self->own->event_loop);
    fallback_sender_stop(&self->fallback);
    senders_finish(&self->routes->senders);
    for (size_t i = 0; i < self->routes->count; i++) {
        self->routes->packers[i]->has_readers = false;
        plan_runner_drain_after_failure(&self->routes->packers[i]->runner);
    }
    return wire_bytes;
}
