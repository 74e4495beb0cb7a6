#include "common/shard/shard_map.h"

#include <stdio.h>
#include <stdlib.h>

#include <weightsync/collective.h>

#include "common/shard/classes.h"
#include "common/shard/partition.h"
#include "common/shard/tensor_order.h"
#include "common/tensor/view.h"

static wsync_view class_view(const shard_map *self, size_t class_index) {
    const shard_map_class *kind = &self->classes[class_index];
    return (wsync_view){
        .dtype = kind->dtype, .ndim = kind->ndim, .shape = self->dims + kind->shape};
}

static wsync_view shard_view(const shard_map *self, size_t class_index, region part) {
    wsync_view view = class_view(self, class_index);
    view.global_shape = view.shape;
    view.shape = part.shape;
    view.offset = part.offset;
    return view;
}

/* ---- Building ---- */

static bool add_dims(shard_map *self, int ndim, const int64_t *dims) {
    /* One more, so that a scalar's shape is not NULL. */
    if (!array_reserve(&self->dims, &self->dim_capacity, self->dim_count + (size_t)ndim + 1,
                       sizeof(*dims))) {
        return false;
    }
    for (int axis = 0; axis < ndim; axis++) {
        self->dims[self->dim_count++] = dims[axis];
    }
    return true;
}

wsync_status shard_map_add_rank(shard_map *self, shard_map_rank_info info, span endpoint,
                                uint32_t like, wsync_error *error) {
    uint32_t rank = (uint32_t)self->rank_count;
    if (rank >= WSYNC_MAX_RANKS) {
        return error_set(error, WSYNC_ERR_INVALID, "more than %d ranks", WSYNC_MAX_RANKS);
    }
    if (like != NO_RANK && like >= rank) {
        return error_set(error, WSYNC_ERR_INVALID, "rank %u is like no earlier rank", rank);
    }
    if (endpoint.size >= SETTINGS_TEXT_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID, "the endpoint of rank %u is too long", rank);
    }
    size_t text = self->endpoints.size;
    if (!array_reserve(&self->rank_infos, &self->info_capacity, rank + 1,
                       sizeof(shard_map_rank_info)) ||
        !array_reserve(&self->ranks, &self->rank_capacity, rank + 1, sizeof(shard_map_rank)) ||
        !array_reserve(&self->name_lists, &self->name_list_capacity, self->name_list_count + 1,
                       sizeof(shard_map_name_list)) ||
        !blob_append(&self->endpoints, endpoint.data, endpoint.size) ||
        !blob_append(&self->endpoints, "", 1)) {
        return error_no_memory(error);
    }
    uint32_t index =
        like != NO_RANK ? self->ranks[like].name_list : (uint32_t)self->name_list_count++;
    shard_map_name_list *name_list = &self->name_lists[index];
    if (like == NO_RANK) {
        *name_list = (shard_map_name_list){.first_class = (uint32_t)self->class_count,
                                           .first_entry = (uint32_t)self->entry_count,
                                           .first_rank = rank};
    } else {
        self->ranks[name_list->last_rank].next = rank;
    }
    name_list->last_rank = rank;
    name_list->rank_count++;
    self->rank_infos[rank] = info;
    self->ranks[rank] = (shard_map_rank){.name_list = index, .next = NO_RANK, .endpoint = text};
    self->rank_count++;
    return WSYNC_OK;
}

wsync_status shard_map_add_class(shard_map *self, wsync_dtype dtype, int ndim, const int64_t *shape,
                                 wsync_error *error) {
    uint64_t bytes = 0;
    TRY(view_check_shape(dtype, ndim, shape, &bytes, error));
    if (self->class_count >= SHARD_MAP_MAX_REGIONS) {
        return error_set(error, WSYNC_ERR_INVALID, "more than %d classes", SHARD_MAP_MAX_REGIONS);
    }
    uint32_t index = (uint32_t)self->name_list_count - 1;
    shard_map_name_list *name_list = &self->name_lists[index];
    shard_map_class added = {dtype, ndim, index, self->dim_count, name_list->region_dims};
    if (!array_reserve(&self->classes, &self->class_capacity, self->class_count + 1,
                       sizeof(added)) ||
        !add_dims(self, ndim, shape)) {
        return error_no_memory(error);
    }
    self->classes[self->class_count++] = added;
    name_list->class_count++;
    name_list->region_dims += 2 * (size_t)ndim;
    return WSYNC_OK;
}

static wsync_status check_agreement(const shard_map *self, uint32_t tensor, const wsync_view *whole,
                                    wsync_error *error) {
    wsync_view known = manifest_view(&self->tensors, tensor);
    if (known.dtype == whole->dtype &&
        shapes_equal(known.ndim, known.shape, whole->ndim, whole->shape)) {
        return WSYNC_OK;
    }
    const shard_map_entry *first = self->entries;
    while (first->tensor != tensor) {
        first++;
    }
    return error_set(
        error, WSYNC_ERR_MISMATCH, "producer rank %u has %.300s as %s, but rank %zu has it as %s",
        self->name_lists[self->classes[first->class_index].name_list].first_rank, known.name,
        view_describe(&known).text, self->rank_count - 1, view_describe(whole).text);
}

static bool may_tie(const shard_map *self, const shard_map_name_list *name_list,
                    uint32_t class_index, uint32_t original) {
    if (original >= name_list->entry_count) {
        return false;
    }
    const shard_map_entry *earlier = &self->entries[name_list->first_entry + original];
    return earlier->original == NO_TENSOR && earlier->class_index == class_index;
}

wsync_status shard_map_add_entry(shard_map *self, span name, uint32_t class_index,
                                 uint32_t original, wsync_error *error) {
    shard_map_name_list *name_list = &self->name_lists[self->name_list_count - 1];
    if (self->entry_count >= SHARD_MAP_MAX_ENTRIES || name_list->entry_count >= WSYNC_MAX_TENSORS) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "more than %d entries in one name list, or %d in all", WSYNC_MAX_TENSORS,
                         SHARD_MAP_MAX_ENTRIES);
    }
    shard_map_entry added = {manifest_find(&self->tensors, name),
                             name_list->first_class + class_index, original};
    if (class_index >= name_list->class_count ||
        (original != NO_TENSOR && !may_tie(self, name_list, added.class_index, original))) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "%.*s has no class, or is tied to a tensor that differs",
                         (int)SMALLER(name.size, 300), name.data);
    }
    wsync_view whole = class_view(self, added.class_index);
    if (added.tensor == NO_TENSOR) {
        added.tensor = (uint32_t)self->tensors.count;
        TRY(manifest_add_view(&self->tensors, name, &whole, NO_TENSOR, error));
    } else {
        TRY(check_agreement(self, added.tensor, &whole, error));
    }
    if (!array_reserve(&self->entries, &self->entry_capacity, self->entry_count + 1,
                       sizeof(added))) {
        return error_no_memory(error);
    }
    self->entries[self->entry_count++] = added;
    name_list->entry_count++;
    return WSYNC_OK;
}

wsync_status shard_map_add_region(shard_map *self, region part, wsync_error *error) {
    shard_map_rank *rank = &self->ranks[self->rank_count - 1];
    const shard_map_name_list *name_list = &self->name_lists[rank->name_list];
    size_t class_index = name_list->first_class + rank->region_count;
    if (self->region_count >= SHARD_MAP_MAX_REGIONS) {
        return error_set(error, WSYNC_ERR_INVALID, "more than %d regions", SHARD_MAP_MAX_REGIONS);
    }
    if (rank->region_count >= name_list->class_count ||
        part.ndim != self->classes[class_index].ndim) {
        return error_set(error, WSYNC_ERR_INVALID, "a region of rank %zu fits no class",
                         self->rank_count - 1);
    }
    wsync_view shard = shard_view(self, class_index, part);
    TRY(view_check_place(&shard, error));
    if (rank->region_count == 0) {
        rank->regions = self->dim_count;
    }
    if (!add_dims(self, part.ndim, part.offset) || !add_dims(self, part.ndim, part.shape)) {
        return error_no_memory(error);
    }
    rank->region_count++;
    self->region_count++;
    return WSYNC_OK;
}

/* Notes the classes of which some rank holds an element. */
static void find_filled(const shard_map *self, bool *is_filled) {
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        const shard_map_name_list *name_list = &self->name_lists[self->ranks[rank].name_list];
        for (size_t i = name_list->first_class; i < name_list->first_class + name_list->class_count;
             i++) {
            is_filled[i] = is_filled[i] || region_elements(shard_map_region(self, rank, i)) > 0;
        }
    }
}

/* Whether a tied tensor covers as much as its original. Its cells are all among the original's, so
 * it is enough to compare their counts. */
static bool covers_original(const partitions *divided, uint32_t tensor, uint32_t original) {
    return divided->all[divided->of_tensor[tensor]].cell_count ==
           divided->all[divided->of_tensor[original]].cell_count;
}

/* Sets originals[tensor] to the earlier tensor that it is tied to in every name list, or else to
 * itself. Empty shards are ignored, since they have no address that could show a tie. */
static bool find_ties(const shard_map *self, const bool *is_filled, uint32_t *originals) {
    for (size_t tensor = 0; tensor < self->tensors.count; tensor++) {
        originals[tensor] = NO_TENSOR;
    }
    for (size_t i = 0; i < self->entry_count; i++) {
        const shard_map_entry *entry = &self->entries[i];
        size_t first = self->name_lists[self->classes[entry->class_index].name_list].first_entry;
        uint32_t original = entry->original == NO_TENSOR
                                ? entry->tensor
                                : self->entries[first + entry->original].tensor;
        uint32_t *agreed = &originals[entry->tensor];
        if (is_filled[entry->class_index]) {
            *agreed = *agreed == NO_TENSOR || *agreed == original ? original : entry->tensor;
        }
    }
    bool has_ties = false;
    for (uint32_t tensor = 0; tensor < self->tensors.count; tensor++) {
        if (originals[tensor] > tensor ||
            !covers_original(self->partitions, tensor, originals[tensor])) {
            originals[tensor] = tensor;
        }
        has_ties = has_ties || originals[tensor] != tensor;
    }
    return has_ties;
}

/* Ties are certain only once the last name list is known, and a tie moves all later tensors in the
 * payload. So if there are any, the manifest is built again. */
static wsync_status tie_tensors(shard_map *self, wsync_error *error) {
    uint32_t *originals = calloc(self->tensors.count + 1, sizeof(*originals));
    bool *is_filled = calloc(self->class_count + 1, sizeof(*is_filled));
    if (originals == NULL || is_filled == NULL) {
        free(originals);
        free(is_filled);
        return error_no_memory(error);
    }
    find_filled(self, is_filled);
    wsync_status status = WSYNC_OK;
    if (find_ties(self, is_filled, originals)) {
        manifest untied = self->tensors;
        self->tensors = (manifest){0};
        for (uint32_t i = 0; status == WSYNC_OK && i < untied.count; i++) {
            wsync_view whole = manifest_view(&untied, i);
            status = manifest_add_view(&self->tensors, manifest_name_span(&untied, i), &whole,
                                       originals[i] != i ? originals[i] : NO_TENSOR, error);
        }
        manifest_destroy(&untied);
    }
    free(originals);
    free(is_filled);
    return status;
}

/* Gives the tensors their final numbers, in place of those of their first appearance. */
static wsync_status order_tensors(shard_map *self, wsync_error *error) {
    size_t count = self->tensors.count;
    uint32_t *order = calloc(2 * count + 1, sizeof(*order));
    if (order == NULL || !tensor_order_find(self, order)) {
        free(order);
        return error_no_memory(error);
    }
    uint32_t *numbers = order + count;
    manifest unordered = self->tensors;
    self->tensors = (manifest){0};
    wsync_status status = WSYNC_OK;
    for (uint32_t i = 0; status == WSYNC_OK && i < count; i++) {
        wsync_view whole = manifest_view(&unordered, order[i]);
        status = manifest_add_view(&self->tensors, manifest_name_span(&unordered, order[i]), &whole,
                                   NO_TENSOR, error);
        numbers[order[i]] = i;
    }
    for (size_t i = 0; i < self->entry_count; i++) {
        self->entries[i].tensor = numbers[self->entries[i].tensor];
    }
    manifest_destroy(&unordered);
    free(order);
    return status;
}

wsync_status shard_map_finish(shard_map *self, wsync_error *error) {
    uint64_t shards = 0;
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        const shard_map_name_list *name_list = &self->name_lists[self->ranks[rank].name_list];
        if (self->ranks[rank].region_count != name_list->class_count) {
            return error_set(error, WSYNC_ERR_INVALID, "rank %zu lacks a region", rank);
        }
        self->rank_infos[rank].endpoint = self->endpoints.data + self->ranks[rank].endpoint;
        shards += name_list->entry_count;
    }
    if (shards > SHARD_MAP_MAX_SHARDS) {
        return error_set(error, WSYNC_ERR_INVALID, "the ranks hold more than %d shards in all",
                         SHARD_MAP_MAX_SHARDS);
    }
    if (self->partitions == NULL) {
        self->partitions = calloc(1, sizeof(*self->partitions));
    }
    if (self->partitions == NULL) {
        return error_no_memory(error);
    }
    TRY(self->name_list_count > 1 ? order_tensors(self, error) : WSYNC_OK);
    TRY(partitions_build(self->partitions, self, error));
    return tie_tensors(self, error);
}

static wsync_status add_manifest(shard_map *self, const manifest *held, const classes *sorted,
                                 wsync_error *error) {
    TRY(shard_map_add_rank(self, (shard_map_rank_info){0}, span_of_text(""), NO_RANK, error));
    for (size_t i = 0; i < sorted->count; i++) {
        const manifest_entry *entry = &held->entries[sorted->first_entry[i]];
        TRY(shard_map_add_class(self, entry->dtype, entry->ndim,
                                manifest_whole_shape(held, sorted->first_entry[i]), error));
    }
    for (size_t i = 0; i < held->count; i++) {
        uint32_t original = held->entries[i].original;
        TRY(shard_map_add_entry(self, manifest_name_span(held, i), sorted->of_entry[i],
                                original != i ? original : NO_TENSOR, error));
    }
    for (size_t i = 0; i < sorted->count; i++) {
        TRY(shard_map_add_region(self, manifest_region(held, sorted->first_entry[i]), error));
    }
    return shard_map_finish(self, error);
}

wsync_status shard_map_of_manifest(shard_map *self, const manifest *held, wsync_error *error) {
    shard_map_clear(self);
    classes sorted;
    wsync_status status = classes_find(&sorted, held, error);
    status = status == WSYNC_OK ? add_manifest(self, held, &sorted, error) : status;
    classes_destroy(&sorted);
    if (status != WSYNC_OK) {
        shard_map_clear(self);
    }
    return status;
}

/* ---- Reading ---- */

wsync_status shard_map_holdings(const shard_map *self, size_t rank, manifest *held,
                                wsync_error *error) {
    manifest_clear(held);
    if (rank >= self->rank_count) {
        return error_set(error, WSYNC_ERR_INVALID, "the producer has %zu ranks, and no rank %zu",
                         self->rank_count, rank);
    }
    const shard_map_name_list *name_list = &self->name_lists[self->ranks[rank].name_list];
    for (size_t i = 0; i < name_list->entry_count; i++) {
        const shard_map_entry *entry = &self->entries[name_list->first_entry + i];
        wsync_view shard =
            shard_view(self, entry->class_index, shard_map_region(self, rank, entry->class_index));
        TRY(manifest_add_view(held, manifest_name_span(&self->tensors, entry->tensor), &shard,
                              entry->original, error));
    }
    return WSYNC_OK;
}

void shard_map_endpoint(const shard_map *self, size_t rank, const char *first,
                        char endpoint[SETTINGS_TEXT_BYTES]) {
    static const char anywhere[] = "tcp://*:";
    const char *own = rank == 0 ? first : self->rank_infos[rank].endpoint;
    const char *colon = strrchr(first, ':');
    if (colon != NULL && strncmp(own, anywhere, strlen(anywhere)) == 0) {
        (void)snprintf(endpoint, SETTINGS_TEXT_BYTES, "%.*s:%s", (int)(colon - first), first,
                       own + strlen(anywhere));
    } else {
        (void)snprintf(endpoint, SETTINGS_TEXT_BYTES, "%s", own);
    }
}

void shard_map_clear(shard_map *self) {
    manifest_clear(&self->tensors);
    self->endpoints.size = 0;
    self->rank_count = 0;
    self->name_list_count = 0;
    self->class_count = 0;
    self->entry_count = 0;
    self->dim_count = 0;
    self->region_count = 0;
}

void shard_map_destroy(shard_map *self) {
    manifest_destroy(&self->tensors);
    blob_destroy(&self->endpoints);
    free(self->rank_infos);
    free(self->ranks);
    free(self->name_lists);
    free(self->classes);
    free(self->entries);
    free(self->dims);
    if (self->partitions != NULL) {
        partitions_destroy(self->partitions);
        free(self->partitions);
    }
    *self = (shard_map){0};
}
