#include "consumer/output/binding.h"

#include <stdlib.h>

#include <weightsync/weightsync.h>

#include "common/tensor/blocks.h"
#include "common/tensor/dtype.h"
#include "common/tensor/name_sample.h"
#include "common/tensor/view.h"

static wsync_status check_writable(const view_list *list, wsync_error *error) {
    for (size_t i = 0; i < list->described.count; i++) {
        if (view_overlaps_itself(&list->views[i])) {
            return error_set(error, WSYNC_ERR_INVALID,
                             "destination %s has elements that share an address, as an expanded "
                             "tensor does",
                             list->views[i].name);
        }
    }
    return WSYNC_OK;
}

wsync_status binding_replace(binding *self, const wsync_view *views, size_t count,
                             wsync_error *error) {
    binding made = {0};
    TRY(view_list_create(&made.list, views, count, true, error));
    made.has_host_tensors = view_list_first_on_host(&made.list) != NO_TENSOR;
    made.states = calloc(count + 1, sizeof(*made.states));
    made.assignments = calloc(count + 1, sizeof(*made.assignments));
    wsync_status status = made.states != NULL && made.assignments != NULL
                              ? check_writable(&made.list, error)
                              : error_no_memory(error);
    status = status == WSYNC_OK ? overlaps_find(&made.overlaps, &made.list, error) : status;
    binding_destroy(status == WSYNC_OK ? self : &made);
    if (status == WSYNC_OK) {
        *self = made;
    }
    return status;
}

bool binding_set_flags(binding *self, uint32_t flags) {
    bool differ = self->flags != flags;
    self->flags = flags;
    return differ;
}

void binding_start(binding *self) {
    for (size_t i = 0; i < self->list.described.count; i++) {
        self->states[i].writer = NO_TENSOR;
        self->assignments[i] = (assignment){NO_TENSOR, false};
    }
    self->matched = 0;
    self->casts = self->compares = self->writes_any = self->writes_shared = false;
    self->skipped_bytes = 0;
}

uint32_t binding_next(const binding *self, uint32_t tensor, uint32_t destination) {
    do {
        destination = destination == NO_TENSOR
                          ? self->firsts[tensor]
                          : self->list.described.entries[destination].next_part;
    } while (destination != NO_TENSOR && self->assignments[destination].tensor != tensor);
    return destination;
}

static uint32_t find_destination(const binding *self, const matching *by, uint32_t tensor) {
    span name = manifest_name_span(by->tensors, tensor);
    return selection_takes(by->selection, name.data) ? manifest_find(&self->list.described, name)
                                                     : NO_TENSOR;
}

/* A model that ties two names may be loaded into one that has only one of them. */
static bool is_wanted_by_any_name(const binding *self, const matching *by, uint32_t tensor) {
    const manifest_entry *entries = by->tensors->entries;
    uint32_t name = entries[tensor].original;
    uint8_t *interest = &self->wanted_ties[name];
    if (*interest == TIE_UNKNOWN) {
        while (name != NO_TENSOR && find_destination(self, by, name) == NO_TENSOR) {
            name = entries[name].next_tied;
        }
        *interest = name != NO_TENSOR ? TIE_WANTED : TIE_UNWANTED;
    }
    return *interest == TIE_WANTED;
}

static wsync_status check_alike(const wsync_view *wanted, const wsync_view *held, bool may_cast,
                                wsync_error *error) {
    bool same_shape = shapes_equal(wanted->ndim, view_whole_shape(wanted), held->ndim, held->shape);
    bool castable = dtype_is_castable(wanted->dtype) && dtype_is_castable(held->dtype);
    if (same_shape && (wanted->dtype == held->dtype || (castable && may_cast))) {
        return WSYNC_OK;
    }
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "the consumer wants %.300s as %s%s, but the producer has %s%s", wanted->name,
                     view_is_shard(wanted) ? "a shard of " : "", view_describe_whole(wanted).text,
                     view_describe(held).text,
                     same_shape && castable ? "; set cast = true to convert"
                                            : "; build the same model on both sides");
}

static wsync_status assign(binding *self, const matching *by, uint32_t tensor, uint32_t destination,
                           wsync_error *error) {
    const wsync_view *wanted = &self->list.views[destination];
    wsync_view held = manifest_view(by->tensors, tensor);
    TRY(check_alike(wanted, &held, by->may_cast, error));
    self->casts = self->casts || wanted->dtype != held.dtype;
    self->writes_any |= self->list.described.entries[destination].bytes > 0;
    self->writes_shared |= binding_is_shared(self, destination);
    destination_state *memory = binding_destination_state(self, destination);
    if (memory->writer == NO_TENSOR) {
        memory->writer = tensor;
        self->assignments[destination] = (assignment){tensor, true};
    } else if (by->tensors->entries[memory->writer].original !=
               by->tensors->entries[tensor].original) {
        self->assignments[destination] = (assignment){tensor, false};
        self->compares = true;
    }
    return WSYNC_OK;
}

static name_sample find_missing(const binding *self, const matching *by) {
    name_sample missing = {0};
    if (by->partial || (self->flags & WSYNC_ALLOW_MISSING) != 0) {
        return missing;
    }
    for (uint32_t i = 0; i < self->list.described.count; i++) {
        const char *name = self->list.views[i].name;
        if (binding_destination_state(self, i)->writer == NO_TENSOR &&
            selection_takes(by->selection, name)) {
            name_sample_add(&missing, name);
        }
    }
    return missing;
}

/* A misspelt name is both missing and unexpected, and the two side by side show it. */
static wsync_status check_names(const name_sample *missing, const name_sample *unexpected,
                                wsync_error *error) {
    if (missing->count == 0 && unexpected->count == 0) {
        return WSYNC_OK;
    }
    const char *remedy = unexpected->count == 0 ? "send every tensor, or pass allow_missing"
                         : missing->count == 0  ? "send only what it has, or pass allow_unexpected"
                                                : "use the same names on both sides";
    return error_set(error, WSYNC_ERR_MISMATCH, "%s%s%s%s%s; %s",
                     missing->count > 0 ? "the producer does not send " : "",
                     name_sample_text(missing).text,
                     missing->count > 0 && unexpected->count > 0 ? "; " : "",
                     unexpected->count > 0 ? "the consumer has no destination for " : "",
                     name_sample_text(unexpected).text, remedy);
}

static bool takes_bytes(const binding *self, uint32_t tensor) {
    uint32_t part = self->firsts[tensor];
    while (part != NO_TENSOR && self->list.described.entries[part].bytes == 0) {
        part = self->list.described.entries[part].next_part;
    }
    return part != NO_TENSOR;
}

/* FP8 values mean nothing without their scales, so allowing unexpected names does not cover
 * those. */
static wsync_status check_scales(const binding *self, const matching *by, wsync_error *error) {
    span suffix = span_of_text(SCALES_SUFFIX);
    for (uint32_t scales = 0; scales < by->tensors->count; scales++) {
        span name = manifest_name_span(by->tensors, scales);
        span stem = {name.data, name.size - SMALLER(name.size, suffix.size)};
        if (self->firsts[scales] != NO_TENSOR ||
            !span_equals((span){name.data + stem.size, name.size - stem.size}, suffix)) {
            continue;
        }
        uint32_t values = manifest_find(by->tensors, stem);
        if (values != NO_TENSOR && by->tensors->entries[values].dtype == WSYNC_FLOAT8_E4M3FN &&
            takes_bytes(self, values) && selection_takes(by->selection, name.data) &&
            !is_wanted_by_any_name(self, by, scales)) {
            return error_set(error, WSYNC_ERR_MISMATCH,
                             "the consumer takes the FP8 values %.300s, but has no destination for "
                             "their scales %.300s; give it one, or select only the values",
                             manifest_name(by->tensors, values), name.data);
        }
    }
    return WSYNC_OK;
}

wsync_status binding_match(binding *self, const matching *by, bool last, wsync_error *error) {
    if (!array_reserve(&self->firsts, &self->capacity, by->tensors->count, sizeof(*self->firsts)) ||
        !array_reserve(&self->wanted_ties, &self->tie_capacity, by->tensors->count, 1)) {
        return error_no_memory(error);
    }
    name_sample unexpected = {0};
    for (; self->matched < by->tensors->count; self->matched++) {
        uint32_t tensor = (uint32_t)self->matched;
        self->wanted_ties[tensor] = TIE_UNKNOWN;
        self->firsts[tensor] = find_destination(self, by, tensor);
        for (uint32_t destination = self->firsts[tensor]; destination != NO_TENSOR;
             destination = self->list.described.entries[destination].next_part) {
            TRY(assign(self, by, tensor, destination, error));
        }
        if (self->firsts[tensor] == NO_TENSOR && !is_wanted_by_any_name(self, by, tensor)) {
            const manifest_entry *entry = &by->tensors->entries[tensor];
            self->skipped_bytes += entry->original == tensor ? entry->bytes : 0;
            if ((self->flags & WSYNC_ALLOW_UNEXPECTED) == 0 &&
                selection_takes(by->selection, manifest_name(by->tensors, tensor))) {
                name_sample_add(&unexpected, manifest_name(by->tensors, tensor));
            }
        }
    }
    name_sample missing = last ? find_missing(self, by) : (name_sample){0};
    TRY(check_names(&missing, &unexpected, error));
    TRY(last ? check_scales(self, by, error) : WSYNC_OK);
    return last && !by->partial ? selection_check(by->selection, by->tensors, error) : WSYNC_OK;
}

wsync_status binding_check_overlaps(const binding *self, const manifest *tensors,
                                    wsync_error *error) {
    for (size_t i = 0; i < self->overlaps.count; i++) {
        overlap pair = self->overlaps.pairs[i];
        const wsync_view *views = self->list.views;
        uint32_t first = self->states[pair.first].writer;
        uint32_t second = self->states[pair.second].writer;
        if (first != NO_TENSOR && second != NO_TENSOR &&
            (tensors->entries[first].original != tensors->entries[second].original ||
             !views_place_alike(&views[pair.first], &views[pair.second]))) {
            return error_set(error, WSYNC_ERR_MISMATCH,
                             "the destinations of %.300s and %.300s overlap in memory, but are not "
                             "to get the same elements; give each memory of its own",
                             manifest_name(tensors, first), manifest_name(tensors, second));
        }
    }
    return WSYNC_OK;
}

wsync_status selection_check(const name_filter *selection, const manifest *tensors,
                             wsync_error *error) {
    const char *unused = name_filter_unused(selection, tensors);
    if (unused != NULL) {
        return error_set(
            error, WSYNC_ERR_MISMATCH,
            "the consumer selects %.300s, which matches none of the producer's tensors", unused);
    }
    return WSYNC_OK;
}

wsync_status binding_record_digests(binding *self, const manifest *tensors, const uint64_t *digests,
                                    wsync_error *error) {
    for (uint32_t tensor = 0; tensor < tensors->count; tensor++) {
        for (uint32_t into = NO_TENSOR; (into = binding_next(self, tensor, into)) != NO_TENSOR;) {
            destination_state *memory = binding_destination_state(self, into);
            if (!self->assignments[into].stores && digests[into] != memory->digest) {
                return error_set(
                    error, WSYNC_ERR_MISMATCH,
                    "%.300s and %.300s share their memory in the consumer, but the "
                    "producer sends different values for them; tie them on both sides or "
                    "on neither, as tie_word_embeddings does in a config.json",
                    manifest_name(tensors, memory->writer), manifest_name(tensors, tensor));
            }
            memory->digest = digests[into];
            memory->has_digest = true;
        }
    }
    return WSYNC_OK;
}

void binding_forget_digests(binding *self) {
    for (size_t i = 0; i < self->list.described.count; i++) {
        self->states[i].has_digest = false;
    }
}

void binding_destroy(binding *self) {
    view_list_destroy(&self->list);
    overlaps_destroy(&self->overlaps);
    free(self->states);
    free(self->assignments);
    free(self->firsts);
    free(self->wanted_ties);
    *self = (binding){0};
}
