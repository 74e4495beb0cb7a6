#include "common/tensor/name_filter.h"

#include <fnmatch.h>
#include <stdlib.h>

static bool is_wildcard(const char *pattern) {
    return strpbrk(pattern, "*?[") != NULL;
}

wsync_status name_filter_add(name_filter *self, span pattern, wsync_error *error) {
    if (manifest_find(&self->patterns, pattern) != NO_TENSOR) {
        return WSYNC_OK;
    }
    if (!array_reserve(&self->wildcards, &self->wildcard_capacity, self->wildcard_count + 1,
                       sizeof(*self->wildcards))) {
        return error_no_memory(error);
    }
    uint32_t index = (uint32_t)self->patterns.count;
    TRY(manifest_add(&self->patterns, pattern, WSYNC_UINT8, 0, NULL, NO_TENSOR, error));
    if (is_wildcard(manifest_name(&self->patterns, index))) {
        self->wildcards[self->wildcard_count++] = index;
    }
    return WSYNC_OK;
}

wsync_status name_filter_add_list(name_filter *self, const char *list, wsync_error *error) {
    for (list += strspn(list, ", "); *list != '\0'; list += strspn(list, ", ")) {
        span pattern = {list, strcspn(list, ",")};
        list += pattern.size;
        while (pattern.data[pattern.size - 1] == ' ') {
            pattern.size--;
        }
        TRY(name_filter_add(self, pattern, error));
    }
    return WSYNC_OK;
}

bool name_filter_matches(const name_filter *self, const char *name) {
    if (manifest_find(&self->patterns, span_of_text(name)) != NO_TENSOR) {
        return true;
    }
    for (size_t i = 0; i < self->wildcard_count; i++) {
        if (fnmatch(manifest_name(&self->patterns, self->wildcards[i]), name, 0) == 0) {
            return true;
        }
    }
    return false;
}

const char *name_filter_unused(const name_filter *self, const manifest *tensors) {
    for (size_t i = 0; i < self->patterns.count; i++) {
        const char *pattern = manifest_name(&self->patterns, i);
        bool used = manifest_find(tensors, span_of_text(pattern)) != NO_TENSOR;
        size_t candidates = is_wildcard(pattern) ? tensors->count : 0;
        for (size_t tensor = 0; !used && tensor < candidates; tensor++) {
            used = fnmatch(pattern, manifest_name(tensors, tensor), 0) == 0;
        }
        if (!used) {
            return pattern;
        }
    }
    return NULL;
}

void name_filter_destroy(name_filter *self) {
    manifest_destroy(&self->patterns);
    free(self->wildcards);
    *self = (name_filter){0};
}
