#include "consumer/transfer/digest_check.h"

#include <stdlib.h>

static wsync_status add_digests(digest_check *self, const input_source *from, wsync_error *error) {
    span sent = from->digests;
    if (sent.size != 0 && sent.size != from->pieces->count * sizeof(uint64_t)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's digests do not fit its %s",
                         from->wants != NULL ? "pieces" : "tensors");
    }
    for (uint32_t piece = 0; piece < from->pieces->count; piece++) {
        uint64_t digest = 0;
        if (sent.size != 0) {
            memcpy(&digest, sent.data + piece * sizeof(digest), sizeof(digest));
        }
        self->sent[source_want(from, piece)].sum += digest;
        self->sent[source_want(from, piece)].is_incomplete |= sent.size == 0;
    }
    return WSYNC_OK;
}

wsync_status digest_check_run(digest_check *self, const read_state *state, wsync_error *error) {
    const input *from = state->input;
    const want_list *wants = &state->wants;
    if (!state->has_digests || !state->has_rings) {
        return WSYNC_OK;
    }
    if (!array_reserve(&self->sent, &self->capacity, wants->count + 1, sizeof(sent_digest))) {
        return error_no_memory(error);
    }
    memset(self->sent, 0, wants->count * sizeof(sent_digest));
    /* Pieces that are read where the producer holds them add to neither side. */
    for (const input_source *next = from->sources; next < from->sources + from->source_count;
         next++) {
        TRY(next->ring != NULL ? add_digests(self, next, error) : WSYNC_OK);
    }
    name_sample damaged = {0};
    for (uint32_t wanted = 0; wanted < wants->count; wanted++) {
        const sent_digest *sent = &self->sent[wanted];
        uint32_t first = wants->links[wanted].first_use;
        if (sent->sum != state->runner->digests.sums[digest_of_want(state, wanted)] &&
            !sent->is_incomplete && first != NO_TENSOR) {
            name_sample_add(&damaged, manifest_name(from->tensors, wants->uses[first].tensor));
        }
    }
    return input_report_damage(from, &damaged, error);
}

void digest_check_destroy(digest_check *self) {
    free(self->sent);
}
