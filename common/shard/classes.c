#include "common/shard/classes.h"

#include <stdlib.h>

static int compare_classes(const manifest *held, uint32_t a, uint32_t b) {
    const manifest_entry *left = &held->entries[a];
    const manifest_entry *right = &held->entries[b];
    int order = (int)left->dtype - (int)right->dtype;
    order = order != 0 ? order : left->ndim - right->ndim;
    order = order != 0 ? order : (int)left->is_shard - (int)right->is_shard;
    size_t dims = (size_t)left->ndim * (left->is_shard ? 3 : 1);
    return order != 0
               ? order
               : memcmp(manifest_shape(held, a), manifest_shape(held, b), dims * sizeof(int64_t));
}

static int compare_entries(const void *left, const void *right, void *context) {
    uint32_t a = *(const uint32_t *)left;
    uint32_t b = *(const uint32_t *)right;
    int order = compare_classes(context, a, b);
    return order != 0 ? order : (a > b) - (a < b);
}

wsync_status classes_find(classes *self, const manifest *held, wsync_error *error) {
    *self = (classes){.of_entry = calloc(held->count + 1, sizeof(uint32_t)),
                      .first_entry = calloc(held->count + 1, sizeof(uint32_t))};
    if (self->of_entry == NULL || self->first_entry == NULL) {
        return error_no_memory(error);
    }
    uint32_t *order = self->first_entry;
    for (uint32_t i = 0; i < held->count; i++) {
        order[i] = i;
    }
    qsort_r(order, held->count, sizeof(*order), compare_entries, (void *)held);
    /* First each entry gets the index of the earliest entry of its class. The second loop replaces
     * that by the number of the class. */
    for (size_t i = 0; i < held->count; i++) {
        bool is_new = i == 0 || compare_classes(held, order[i - 1], order[i]) != 0;
        self->of_entry[order[i]] = is_new ? order[i] : self->of_entry[order[i - 1]];
    }
    for (uint32_t i = 0; i < held->count; i++) {
        if (self->of_entry[i] == i) {
            self->of_entry[i] = (uint32_t)self->count;
            self->first_entry[self->count++] = i;
        } else {
            self->of_entry[i] = self->of_entry[self->of_entry[i]];
        }
    }
    return WSYNC_OK;
}

void classes_destroy(classes *self) {
    free(self->of_entry);
    free(self->first_entry);
    *self = (classes){0};
}
