#include "producer/contents.h"

static wsync_status check_patterns(const char *setting, const name_filter *patterns,
                                   const manifest *tensors, wsync_error *error) {
    const char *unused = name_filter_unused(patterns, tensors);
    return unused == NULL
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID,
                           "the %s pattern \"%.300s\" matches no tensor that is published; correct "
                           "or remove it",
                           setting, unused);
}

wsync_status contents_check_full(const narrowing *rule, const manifest *tensors,
                                 wsync_error *error) {
    if (tensors->bytes == 0) {
        return error_set(error, WSYNC_ERR_INVALID, "a full update must have some weights, but %s",
                         tensors->count > 0 ? "all its tensors are empty"
                                            : "it has no tensors; if they come from an iterator, "
                                              "make a new one for each version");
    }
    TRY(check_patterns("fp8", &rule->quantized, tensors, error));
    return rule->dtype != 0 ? check_patterns("keep_dtype", &rule->spared, tensors, error)
                            : WSYNC_OK;
}

wsync_status contents_check(wsync_producer *self, wsync_error *error) {
    const sending *update = &self->update;
    const manifest *tensors = producer_all_tensors(self);
    uint64_t listing = update->shard_map.size > 0 ? self->rank_update.shard_map_id
                       : update->listed != NULL   ? update->listed->manifest_id
                                                  : 0;
    if (!update->options.partial) {
        if (listing == 0 || listing != self->checked_listing) {
            TRY(contents_check_full(&self->narrowing, tensors, error));
        }
        self->checked_listing = listing;
        return WSYNC_OK;
    }
    event_loop_lock(&self->resources.event_loop);
    wsync_status status = changes_list(&self->changes, tensors, listing, error);
    if (update->is_offered) {
        self->machine.offer.base = changes_base(&self->changes);
    }
    event_loop_unlock(&self->resources.event_loop);
    return status;
}
