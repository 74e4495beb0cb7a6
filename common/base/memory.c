#include "common/base/memory.h"

#include <stdlib.h>

bool array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size) {
    if (needed <= *capacity) {
        return true;
    }
    size_t grown = LARGER(needed, *capacity * 2);
    void *items = NULL;
    memcpy(&items, array, sizeof items);
    items = reallocarray(items, grown, item_size);
    if (!items) {
        return false;
    }
    memcpy(array, &items, sizeof items);
    *capacity = grown;
    return true;
}

bool blob_append(blob *self, const void *data, size_t size) {
    if (size == 0) {
        return true;
    }
    if (!array_reserve(&self->data, &self->capacity, self->size + size, 1)) {
        return false;
    }
    memcpy(self->data + self->size, data, size);
    self->size += size;
    return true;
}

bool blob_assign(blob *self, span bytes) {
    if (!array_reserve(&self->data, &self->capacity, bytes.size, 1)) {
        return false;
    }
    self->size = 0;
    return blob_append(self, bytes.data, bytes.size);
}

void blob_destroy(blob *self) {
    free(self->data);
    *self = (blob){0};
}
