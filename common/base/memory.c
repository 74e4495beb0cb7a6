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

bool blob_set_bit(blob *self, size_t index) {
    size_t size = LARGER(self->size, index / 8 + 1);
    if (!array_reserve(&self->data, &self->capacity, size, 1)) {
        return false;
    }
    memset(self->data + self->size, 0, size - self->size);
    self->size = size;
    ((uint8_t *)self->data)[index / 8] |= (uint8_t)(1U << index % 8);
    return true;
}

void blob_destroy(blob *self) {
    free(self->data);
    *self = (blob){0};
}
