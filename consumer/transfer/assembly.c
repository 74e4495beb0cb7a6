#include "consumer/transfer/assembly.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/protocol/piece_codec.h"
#include "common/tensor/name_sample.h"

void assembly_destroy(assembly *self) {
    shard_map_destroy(&self->holders);
    source_choice_destroy(&self->sourced);
    free(self->wants);
    free(self->first_uses);
    free(self->uses);
    blob_destroy(&self->sources);
}

static bool is_carried(transport_kind kind) {
    return kind != TRANSPORT_AUTO && transport_ops_of(kind)->receiver != NULL;
}

bool assembly_is_needed(const wsync_update *update, bool wants_shards, bool skips_tensors) {
    const offer *taken = &update->offer;
    bool is_apart = taken->host != identity_of_host() || is_carried(taken->transport) ||
                    is_carried(update->consumer->resources.values.transport);
    return taken->shard_map || (taken->cuts && (wants_shards || (skips_tensors && is_apart)));
}

/* The wants so far of each set of tied names, latest first. */
typedef struct sharing {
    uint32_t *latest;  /* for each holder, one more than a want */
    uint32_t *earlier; /* the same, for each want */
} sharing;

/* The search is cut short, so that a tensor with very many destinations costs no more each. */
static uint32_t find_want(const assembly *self, const sharing *shared, uint32_t holder,
                          region part) {
    const int most_compared = 64;
    uint32_t known = shared->latest[holder];
    for (int compared = 0; known != 0 && compared < most_compared; compared++) {
        if (regions_equal(self->wants[known - 1].part, part)) {
            return known - 1;
        }
        known = shared->earlier[known - 1];
    }
    return NO_TENSOR;
}

/* There is room for it. */
static void add_use(assembly *self, sharing *shared, uint32_t holder, use added, region part) {
    uint32_t index = (uint32_t)self->use_count++;
    added.want = find_want(self, shared, holder, part);
    added.next = NO_TENSOR;
    if (added.want == NO_TENSOR) {
        added.want = (uint32_t)self->count++;
        self->wants[added.want] = (want){added.tensor, part};
        self->first_uses[added.want] = index;
        shared->earlier[added.want] = shared->latest[holder];
        shared->latest[holder] = added.want + 1;
    } else {
        use *first = &self->uses[self->first_uses[added.want]];
        added.next = first->next;
        first->next = index;
    }
    self->uses[index] = added;
}

/* In the producer's order, so that consumers that want the same ask for the same. */
static wsync_status list_wants(const wsync_update *update, bool applies, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    assembly *self = &consumer->assembly;
    const binding *bound = &consumer->binding;
    const manifest *tensors = update->tensors;
    size_t most = applies ? bound->list.described.count : tensors->count;
    uint32_t *links = calloc(tensors->count + most + 1, sizeof(*links));
    if (links == NULL || !array_reserve(&self->wants, &self->want_capacity, most, sizeof(want)) ||
        !array_reserve(&self->first_uses, &self->first_capacity, most, sizeof(uint32_t)) ||
        !array_reserve(&self->uses, &self->use_capacity, most, sizeof(use))) {
        free(links);
        return error_no_memory(error);
    }
    sharing shared = {links, links + tensors->count};
    self->count = self->use_count = 0;
    for (uint32_t tensor = 0; tensor < tensors->count; tensor++) {
        uint32_t holder = tensors->entries[tensor].holder;
        if (!applies && selection_takes(&consumer->selection, manifest_name(tensors, tensor))) {
            add_use(self, &shared, holder, (use){.tensor = tensor, .destination = NO_TENSOR},
                    manifest_region(tensors, tensor));
        }
        for (uint32_t into = NO_TENSOR;
             applies && (into = binding_next(bound, tensor, into)) != NO_TENSOR;) {
            add_use(self, &shared, holder, (use){.tensor = tensor, .destination = into},
                    manifest_region(&bound->list.described, into));
        }
    }
    free(links);
    return WSYNC_OK;
}

static wsync_status find_sources(assembly *self, wsync_device gpu, wsync_error *error) {
    gpu_uuid own = {0};
    TRY(gpu != WSYNC_CPU ? device_gpus()->describe(gpu, &own, NULL, 0, error) : WSYNC_OK);
    const shard_map *holders = &self->holders;
    uint8_t *distances = malloc(holders->rank_count);
    if (distances == NULL) {
        return error_no_memory(error);
    }
    for (size_t rank = 0; rank < holders->rank_count; rank++) {
        const shard_map_rank_info *card = &holders->cards[rank];
        bool shares_gpu = card->has_gpu && memcmp(card->gpu, own.bytes, sizeof(own.bytes)) == 0;
        distances[rank] = card->host != identity_of_host() ? 2 : shares_gpu ? 0 : 1;
    }
    wsync_status status =
        source_choice_build(&self->sourced, holders, self->wants, self->count, distances, error);
    free(distances);
    return status;
}

static wsync_status brief(assembly *self, connection *asked, wsync_error *error) {
    asked->pieces = &self->sourced.lists[asked->rank];
    asked->plan.is_built = false;
    asked->wants.size = 0;
    manifest_clear(&asked->holdings);
    TRY(piece_list_encode(asked->pieces, &asked->wants, error));
    if (asked->wants.size > CHANNEL_MAX_REQUEST_BYTES - (1 << 16)) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the list of pieces wanted from rank %zu takes more than %d MiB",
                         asked->rank, (int)(CHANNEL_MAX_REQUEST_BYTES >> 20));
    }
    while (self->sources.size <= asked->rank / 8) {
        if (!blob_append(&self->sources, "", 1)) {
            return error_no_memory(error);
        }
    }
    ((uint8_t *)self->sources.data)[asked->rank / 8] |= (uint8_t)(1U << asked->rank % 8);
    return WSYNC_OK;
}

static wsync_status plan_anew(wsync_update *update, bool applies, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    assembly *self = &consumer->assembly;
    if (!update->offer.shard_map) {
        TRY(shard_map_of_manifest(&self->holders, update->tensors, error));
    }
    TRY(list_wants(update, applies, error));
    TRY(find_sources(self, consumer->resources.gpu, error));
    TRY(connection_set_arrange(&consumer->connections, &self->holders, &self->sourced, error));
    self->sources.size = 0;
    self->bytes = 0;
    for (size_t i = 0; i < consumer->connections.count; i++) {
        TRY(brief(self, consumer->connections.connections[i], error));
        self->bytes += consumer->connections.connections[i]->pieces->pieces.bytes;
    }
    return WSYNC_OK;
}

wsync_status assembly_plan(wsync_update *update, bool applies, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    assembly *self = &consumer->assembly;
    update->is_assembled = true;
    if (self->listing == consumer->listings &&
        self->binding_generation == consumer->binding_generation && self->applies == applies) {
        return WSYNC_OK;
    }
    self->listing = 0;
    self->plans++;
    connection_set_note_busy(&consumer->connections, true);
    device_trace_begin("weightsync plan");
    wsync_status status = plan_anew(update, applies, error);
    device_trace_end();
    connection_set_note_busy(&consumer->connections, false);
    self->listing = status == WSYNC_OK ? consumer->listings : 0;
    self->binding_generation = consumer->binding_generation;
    self->applies = applies;
    return status;
}

static wsync_status accept_from(wsync_update *update, connection *from, route_needs needs,
                                wsync_stream stream, wsync_error *error) {
    wsync_consumer *consumer = update->consumer;
    const assembly *self = &consumer->assembly;
    /* Nothing changes what was taken. */
    const offer *taken = &from->machine.taken;
    if (taken->has_gpu && taken->host == identity_of_host() && needs.against_direct == NULL &&
        from->holdings.count == 0) {
        TRY(shard_map_holdings(&self->holders, from->rank, &from->holdings, error));
    }
    needs.wants = blob_span(&from->wants);
    needs.plan = self->plans;
    needs.producers = consumer->connections.count;
    TRY(reading_choose(update, from, needs, &from->holdings, stream, error));
    from->at.stream = from->at.route->mapping != NULL ? &from->holdings : &from->pieces->pieces;
    TRY(from->rank == 0 ? connection_set_greet(&consumer->connections, error) : WSYNC_OK);
    return connection_accept(from, from->pieces->pieces.bytes,
                             from->rank == 0 ? blob_span(&self->sources) : (span){0}, error);
}

wsync_status assembly_accept(wsync_update *update, route_needs needs, wsync_stream stream,
                             wsync_error *error) {
    connection_set *all = &update->consumer->connections;
    TRY(reading_begin(update, stream, error));
    for (size_t i = 0; i < all->count; i++) {
        TRY(i > 0 ? connection_set_take_offer(all, all->connections[i], error) : WSYNC_OK);
        TRY(accept_from(update, all->connections[i], needs, stream, error));
    }
    return WSYNC_OK;
}

plan_copy assembly_copy_of(const wsync_update *update, const connection *from, uint32_t piece,
                           wsync_device device) {
    const piece_list *list = from->pieces;
    bool is_direct = from->at.route->mapping != NULL;
    plan_side source = is_direct ? from->at.route->transport->mapping->locate(
                                       from->at.route->mapping, &from->holdings, list->held[piece])
                                 : plan_side_of_payload(&list->pieces.entries[piece]);
    return (plan_copy){.tensors = &list->pieces,
                       .tensor = piece,
                       .device = device,
                       .source = source,
                       .target = source,
                       .source_digest = COPY_NO_DIGEST,
                       .target_digest = update->has_digests && !is_direct
                                            ? digest_as_received(update, list->wants[piece])
                                            : COPY_NO_DIGEST};
}

/* What the ranks say of one want. */
typedef struct sent_digest {
    uint64_t digest;
    bool is_incomplete; /* one of them keeps no digests */
} sent_digest;

static wsync_status hear(const connection *from, sent_digest *told, wsync_error *error) {
    const piece_list *list = from->pieces;
    /* Nothing changes these between `done` and the next offer taken. */
    const blob *sent = &from->machine.digests;
    if (from->at.route->mapping != NULL) {
        return WSYNC_OK;
    }
    if (sent->size != 0 && sent->size != list->pieces.count * sizeof(uint64_t)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's digests do not fit its pieces");
    }
    for (size_t piece = 0; piece < list->pieces.count; piece++) {
        uint64_t digest = 0;
        if (sent->size != 0) {
            memcpy(&digest, sent->data + piece * sizeof(digest), sizeof(digest));
        }
        told[list->wants[piece]].digest += digest;
        told[list->wants[piece]].is_incomplete |= sent->size == 0;
    }
    return WSYNC_OK;
}

wsync_status assembly_check_digests(wsync_update *update, wsync_error *error) {
    const wsync_consumer *consumer = update->consumer;
    const assembly *self = &consumer->assembly;
    if (!update->has_digests) {
        return WSYNC_OK;
    }
    sent_digest *told = calloc(self->count + 1, sizeof(*told));
    wsync_status status = told != NULL ? WSYNC_OK : error_no_memory(error);
    for (size_t i = 0; status == WSYNC_OK && i < consumer->connections.count; i++) {
        status = hear(consumer->connections.connections[i], told, error);
    }
    name_sample damaged = {0};
    for (uint32_t i = 0; status == WSYNC_OK && i < self->count; i++) {
        if (!told[i].is_incomplete &&
            told[i].digest != consumer->plan_runner.digests.sums[digest_as_received(update, i)]) {
            name_sample_add(&damaged, manifest_name(update->tensors, self->wants[i].tensor));
        }
    }
    free(told);
    return status == WSYNC_OK ? reading_blame(update, &damaged, error) : status;
}
