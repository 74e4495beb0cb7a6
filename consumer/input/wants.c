#include "consumer/input/wants.h"

#include <stdlib.h>

void want_list_reset(want_list *self, want_mode mode) {
    self->mode = mode;
    self->generation++;
    self->count = self->use_count = self->tensor_count = 0;
    self->used_bytes = 0;
}

static wsync_status add_want(want_list *self, want added, uint32_t original, wsync_error *error) {
    if (!array_reserve(&self->wants, &self->want_capacity, self->count + 1, sizeof(want)) ||
        !array_reserve(&self->links, &self->link_capacity, self->count + 1, sizeof(want_links))) {
        return error_no_memory(error);
    }
    self->wants[self->count] = added;
    self->links[self->count] = (want_links){NO_TENSOR, self->latest[original]};
    self->latest[original] = (uint32_t)++self->count;
    return WSYNC_OK;
}

wsync_status want_list_extend(want_list *self, const manifest *tensors, wsync_error *error) {
    if (!array_reserve(&self->latest, &self->latest_capacity, tensors->count, sizeof(uint32_t))) {
        return error_no_memory(error);
    }
    for (; self->tensor_count < tensors->count; self->tensor_count++) {
        uint32_t tensor = (uint32_t)self->tensor_count;
        self->latest[tensor] = 0;
        TRY(self->mode == WANT_PAYLOAD ? add_want(self, (want){.tensor = tensor}, tensor, error)
                                       : WSYNC_OK);
    }
    return WSYNC_OK;
}

/* NO_TENSOR if the use needs a new want. The search is cut short, so that a tensor with very many
 * destinations costs no more for each. */
static uint32_t find_want(const want_list *self, uint32_t original, region part) {
    if (self->mode == WANT_PAYLOAD) {
        return original;
    }
    int most_compared = self->mode == WANT_SHARED_REGIONS ? 64 : 0;
    uint32_t known = self->latest[original];
    for (int compared = 0; known != 0 && compared < most_compared; compared++) {
        if (regions_equal(self->wants[known - 1].part, part)) {
            return known - 1;
        }
        known = self->links[known - 1].earlier;
    }
    return NO_TENSOR;
}

wsync_status want_list_add_use(want_list *self, const manifest *tensors, uint32_t tensor,
                               uint32_t destination, region part, wsync_error *error) {
    uint32_t original = tensors->entries[tensor].original;
    uint32_t wanted = find_want(self, original, part);
    if (wanted == NO_TENSOR) {
        wanted = (uint32_t)self->count;
        TRY(add_want(self, (want){tensor, part}, original, error));
    }
    if (!array_reserve(&self->uses, &self->use_capacity, self->use_count + 1, sizeof(want_use))) {
        return error_no_memory(error);
    }
    uint32_t *link = &self->links[wanted].first_use;
    self->used_bytes += *link == NO_TENSOR ? tensors->entries[tensor].bytes : 0;
    link = *link == NO_TENSOR ? link : &self->uses[*link].next;
    bool takes_all =
        self->mode != WANT_PAYLOAD || regions_equal(part, manifest_region(tensors, tensor));
    self->uses[self->use_count] = (want_use){tensor, destination, wanted, *link, takes_all};
    *link = (uint32_t)self->use_count++;
    return WSYNC_OK;
}

void want_list_destroy(want_list *self) {
    free(self->wants);
    free(self->links);
    free(self->uses);
    free(self->latest);
}
