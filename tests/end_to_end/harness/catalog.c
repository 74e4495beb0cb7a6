#include "tests/end_to_end/harness/catalog.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

item *catalog_add(catalog *self, const char *name, wsync_dtype dtype, const char *shape) {
    item *added = &self->items[self->count++];
    *added = (item){.dtype = dtype};
    snprintf(added->name, sizeof added->name, "%s", name);
    while (*shape) {
        char *end = NULL;
        added->shape[added->ndim++] = strtoll(shape, &end, 10);
        shape = end;
    }
    return added;
}

item *catalog_add_vector(catalog *self, wsync_dtype dtype, int64_t length) {
    char name[32];
    char shape[32];
    snprintf(name, sizeof name, "vector.%zu", self->count);
    snprintf(shape, sizeof shape, "%" PRId64, length);
    return catalog_add(self, name, dtype, shape);
}

void catalog_add_model(catalog *self) {
    catalog_add(self, "embed", WSYNC_BFLOAT16, "100 48");
    catalog_add(self, "layer.0.weight", WSYNC_BFLOAT16, "48 67");
    catalog_add(self, "layer.0.router_bias", WSYNC_FLOAT32, "7");
    catalog_add(self, "layer.1.weight", WSYNC_BFLOAT16, "67 48");
    catalog_add(self, "layer.1.table", WSYNC_INT64, "31 33");
    catalog_add(self, "head", WSYNC_BFLOAT16, "100 48");
}

item *catalog_find(catalog *self, const char *name) {
    for (size_t i = 0; i < self->count; i++) {
        if (strcmp(self->items[i].name, name) == 0) {
            return &self->items[i];
        }
    }
    return NULL;
}

uint64_t catalog_bytes(const catalog *self) {
    uint64_t total = 0;
    for (const item *each = self->items; each < self->items + self->count; each++) {
        uint64_t bits = each->tied_to ? 0 : wsync_dtype_bits(each->dtype);
        for (int d = 0; d < each->ndim; d++) {
            bits *= (uint64_t)each->shape[d];
        }
        total += bits / 8;
    }
    return total;
}

static uint64_t scramble(uint64_t bits) {
    bits = (bits ^ (bits >> 31)) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 29)) * UINT64_C(0xd1342543de82ef95);
    return bits ^ (bits >> 32);
}

uint64_t item_seed(const item *self, int64_t version) {
    uint64_t seed = scramble((uint64_t)version);
    self = self->whole ? self->whole : self;
    for (const char *next = (self->tied_to ? self->tied_to : self)->name; *next; next++) {
        seed = scramble(seed + (unsigned char)*next);
    }
    return seed;
}

void catalog_drift(catalog *self, uint32_t per_mille) {
    for (item *each = self->items; each < self->items + self->count; each++) {
        each->drift = per_mille;
        each->steady = item_seed(each, POISON);
    }
}

static uint64_t drifted(const item *self, uint64_t chance, uint64_t position) {
    static const int64_t steps[] = {-2, -1, 1, 2};
    uint64_t step = (chance >> 2) % 1000 < self->drift ? (uint64_t)steps[chance & 3] : 0;
    return scramble(self->steady + position) + (self->castable ? step << 5 : step);
}

uint64_t item_value(const item *self, uint64_t seed, uint64_t position, wsync_dtype dtype) {
    uint64_t bits = scramble(seed + position);
    bits = self->drift > 0 ? drifted(self, bits, position) : bits;
    if (!self->castable) {
        return bits;
    }
    /* Seven bits of fraction suit bfloat16, and powers from -7 to 8 suit float16. */
    uint64_t sign = bits & 1;
    uint64_t power = bits >> 1 & 15;
    uint64_t fraction = bits >> 5 & 127;
    if (dtype == WSYNC_FLOAT16) {
        return sign << 15 | (power + 15 - 7) << 10 | fraction << 3;
    }
    uint64_t upper = sign << 15 | (power + 127 - 7) << 7 | fraction;
    return dtype == WSYNC_BFLOAT16 ? upper : upper << 16;
}
