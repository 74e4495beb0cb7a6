#include "consumer/input/piece_request.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/control/channel.h"
#include "common/device/device.h"
#include "common/protocol/piece_codec.h"

static void forget_ranks(piece_request *self) {
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        blob_destroy(&self->encoded[rank]);
        manifest_destroy(&self->ranks[rank].held);
    }
    free(self->ranks);
    free(self->encoded);
    self->ranks = NULL;
    self->encoded = NULL;
    self->rank_count = 0;
}

static wsync_status choose_sources(piece_request *self, const want_list *wants, wsync_device gpu,
                                   wsync_error *error) {
    gpu_uuid own = {0};
    TRY(gpu != WSYNC_CPU ? device_gpus()->describe(gpu, &own, NULL, 0, error) : WSYNC_OK);
    const shard_map *holders = self->holders;
    uint8_t *distances = malloc(holders->rank_count);
    if (distances == NULL) {
        return error_no_memory(error);
    }
    for (size_t rank = 0; rank < holders->rank_count; rank++) {
        const shard_map_rank_info *info = &holders->rank_infos[rank];
        bool shares_gpu = info->has_gpu && memcmp(info->gpu, own.bytes, sizeof(own.bytes)) == 0;
        distances[rank] = info->host != identity_of_host() ? 2 : shares_gpu ? 0 : 1;
    }
    wsync_status status =
        source_choice_build(&self->choice, holders, wants->wants, wants->count, distances, error);
    free(distances);
    return status;
}

static wsync_status add_rank(piece_request *self, size_t rank, size_t source, wsync_error *error) {
    if (self->encoded[rank].size > CHANNEL_MAX_REQUEST_BYTES - (1 << 16)) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the list of pieces wanted from rank %zu takes more than %d MiB", rank,
                         (int)(CHANNEL_MAX_REQUEST_BYTES >> 20));
    }
    self->ranks[rank].source = source;
    self->bytes += source_choice_payload(&self->choice, rank)->bytes;
    return blob_set_bit(&self->read_ranks, rank) ? WSYNC_OK : error_no_memory(error);
}

wsync_status piece_request_build(piece_request *self, const shard_map *holders,
                                 const want_list *wants, wsync_device gpu, wsync_error *error) {
    forget_ranks(self);
    self->holders = holders;
    self->read_ranks.size = self->bytes = 0;
    TRY(choose_sources(self, wants, gpu, error));
    self->ranks = calloc(holders->rank_count, sizeof(*self->ranks));
    self->encoded = calloc(holders->rank_count, sizeof(*self->encoded));
    if (self->ranks == NULL || self->encoded == NULL) {
        return error_no_memory(error);
    }
    self->rank_count = holders->rank_count;
    for (size_t i = 0; i < self->choice.list_count; i++) {
        TRY(shared_list_encode(&self->choice.lists[i], self->encoded, error));
    }
    for (size_t rank = 0, source = 0; rank < self->rank_count; rank++) {
        if (rank == 0 || source_choice_payload(&self->choice, rank)->count > 0) {
            TRY(add_rank(self, rank, source++, error));
        }
    }
    return WSYNC_OK;
}

input_source piece_request_source(const piece_request *self, size_t rank) {
    rank_list list = self->choice.ranks[rank];
    return (input_source){.pieces = &list.shared->first.pieces,
                          .wants = list.shared->first.wants,
                          .list = list,
                          .like = self->ranks[list.shared->ranks[0]].source};
}

wsync_status piece_request_list_held(piece_request *self, size_t rank, wsync_error *error) {
    manifest *held = &self->ranks[rank].held;
    return held->count == 0 ? shard_map_holdings(self->holders, rank, held, error) : WSYNC_OK;
}

void piece_request_destroy(piece_request *self) {
    forget_ranks(self);
    source_choice_destroy(&self->choice);
    blob_destroy(&self->read_ranks);
}
