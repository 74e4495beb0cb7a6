#include "common/tensor/name_filter.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "common/base/text.h"

enum {
    LONGEST_KEY = 64,
    FEW_WILDCARDS = 16 /* trying these costs less than looking for keys */
};

static bool is_wildcard(const char *pattern) {
    return strpbrk(pattern, "*?[") != NULL;
}

static uint32_t count_sharers(const name_filter *self, span text) {
    uint32_t key = manifest_find(&self->key_texts, text);
    return key != NO_TENSOR ? self->keys[key].count : 0;
}

/* Gives the bracket that ends the set of characters which opens at `at`, or a later one. */
static const char *skip_set(const char *at) {
    const char *first = at + 1 + (at[1] == '!' || at[1] == '^');
    const char *end = *first != '\0' ? strchr(first + 1, ']') : NULL;
    bool is_plain = end != NULL && first + strcspn(first, "[\\") > end;
    const char *last = strrchr(at, ']');
    return is_plain ? end : last != NULL ? last : at;
}

/* Chooses a pattern's key: the literal part of it that the fewest other patterns have as their key.
 * Empty if it has no literal part. */
static span choose_key(const name_filter *self, const char *pattern) {
    span best = {0};
    for (const char *at = pattern; *at != '\0'; at++) {
        size_t length = strcspn(at, "*?[\\");
        for (size_t start = 0; start < length; start += LONGEST_KEY) {
            span part = {at + start, SMALLER(length - start, (size_t)LONGEST_KEY)};
            if (text_is_utf8(part.data, part.size) &&
                (best.size == 0 || count_sharers(self, part) < count_sharers(self, best))) {
                best = part;
            }
        }
        at += length;
        if (*at == '\0') {
            break;
        }
        at = *at == '[' ? skip_set(at) : at;
    }
    return best;
}

static wsync_status find_key(name_filter *self, const char *pattern, name_key **key,
                             wsync_error *error) {
    span text = self->wildcard_count < FEW_WILDCARDS ? (span){0} : choose_key(self, pattern);
    *key = &self->keyless;
    if (text.size == 0) {
        return WSYNC_OK;
    }
    size_t index = manifest_find(&self->key_texts, text);
    if (index == NO_TENSOR) {
        index = self->key_texts.count;
        if (!array_reserve(&self->keys, &self->key_capacity, index + 1, sizeof(*self->keys))) {
            return error_no_memory(error);
        }
        TRY(manifest_add(&self->key_texts, text, WSYNC_UINT8, 0, NULL, NO_TENSOR, error));
        self->keys[index] = (name_key){0};
        self->key_lengths |= UINT64_C(1) << (text.size - 1);
    }
    *key = &self->keys[index];
    return WSYNC_OK;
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
        name_key *key = NULL;
        TRY(find_key(self, manifest_name(&self->patterns, index), &key, error));
        self->wildcards[self->wildcard_count] =
            (name_wildcard){index, key->count > 0 ? key->first : NO_TENSOR};
        *key = (name_key){(uint32_t)self->wildcard_count++, key->count + 1};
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

/* Whether a wildcard with this key matches the name. If `used` is given, it instead sets
 * used[pattern] for every one that matches, and gives false. */
static bool try_key(const name_filter *self, name_key key, const char *name, bool *used) {
    for (uint32_t next = key.count > 0 ? key.first : NO_TENSOR; next != NO_TENSOR;
         next = self->wildcards[next].next) {
        uint32_t pattern = self->wildcards[next].pattern;
        if ((used == NULL || !used[pattern]) &&
            fnmatch(manifest_name(&self->patterns, pattern), name, 0) == 0) {
            if (used == NULL) {
                return true;
            }
            used[pattern] = true;
        }
    }
    return false;
}

static bool try_wildcards(const name_filter *self, span name, bool *used) {
    for (uint64_t lengths = self->key_lengths; lengths != 0; lengths &= lengths - 1) {
        size_t length = (size_t)__builtin_ctzll(lengths) + 1;
        for (size_t start = 0; start + length <= name.size; start++) {
            uint32_t key = manifest_find(&self->key_texts, (span){name.data + start, length});
            if (key != NO_TENSOR && try_key(self, self->keys[key], name.data, used)) {
                return true;
            }
        }
    }
    return try_key(self, self->keyless, name.data, used);
}

bool name_filter_matches(const name_filter *self, const char *name) {
    span text = span_of_text(name);
    return manifest_find(&self->patterns, text) != NO_TENSOR || try_wildcards(self, text, NULL);
}

static bool matches_any(const char *pattern, const manifest *tensors) {
    bool found = manifest_find(tensors, span_of_text(pattern)) != NO_TENSOR;
    size_t candidates = is_wildcard(pattern) ? tensors->count : 0;
    for (size_t tensor = 0; !found && tensor < candidates; tensor++) {
        found = fnmatch(pattern, manifest_name(tensors, tensor), 0) == 0;
    }
    return found;
}

const char *name_filter_unused(const name_filter *self, const manifest *tensors) {
    /* `used` only saves time, so the answer is the same if it cannot be allocated. */
    bool *used = self->key_lengths != 0 ? calloc(self->patterns.count, sizeof(bool)) : NULL;
    for (size_t tensor = 0; used != NULL && tensor < tensors->count; tensor++) {
        (void)try_wildcards(self, manifest_name_span(tensors, tensor), used);
    }
    const char *unused = NULL;
    for (size_t i = 0; unused == NULL && i < self->patterns.count; i++) {
        const char *pattern = manifest_name(&self->patterns, i);
        unused = (used != NULL && used[i]) || matches_any(pattern, tensors) ? NULL : pattern;
    }
    free(used);
    return unused;
}

void name_filter_destroy(name_filter *self) {
    manifest_destroy(&self->patterns);
    manifest_destroy(&self->key_texts);
    free(self->wildcards);
    free(self->keys);
    *self = (name_filter){0};
}
