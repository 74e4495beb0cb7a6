/* A list of the caller's tensors, and how they are sent. */
#ifndef PRODUCER_SOURCE_H
#define PRODUCER_SOURCE_H

#include "common/plan/plan.h"
#include "common/tensor/name_filter.h"
#include "common/tensor/view_list.h"

/* Where a producer keeps the scales of tensors on the host, and of those on its GPU. */
typedef struct scale_tables {
    char *memory[2];
} scale_tables;

static inline uint64_t scale_tables_address(const scale_tables *self, wsync_device device) {
    return (uintptr_t)self->memory[device != WSYNC_CPU];
}

/* The `dtype`, `keep_dtype` and `fp8` settings. */
typedef struct narrowing {
    wsync_dtype dtype;
    name_filter spared;
    name_filter quantized;
    const scale_tables *tables;
} narrowing;

/* Gives the dtype that the view is sent as, or fails if `fp8` names it and cannot apply. */
WSYNC_MUST_USE wsync_status narrowing_apply(const narrowing *self, const wsync_view *view,
                                            wsync_dtype *dtype, wsync_error *error);

/* The scales that go with a view which is quantised. `view` points into the rest, and has no
 * data. */
typedef struct scales_view {
    wsync_view view;
    blocks owned;
    blocks all;
    char name[WSYNC_MAX_NAME_BYTES + sizeof(SCALES_SUFFIX)];
} scales_view;
void scales_view_init(scales_view *self, const wsync_view *weights);

/* Starts zeroed. */
typedef struct source {
    uint64_t id;          /* the owner's; 0 if there is no list */
    uint64_t manifest_id; /* the owner's; shared by sources whose `sent` are equal */
    view_list list;
    bool has_data;
    bool has_host_tensors;
    bool is_disjoint; /* its views are known to share no memory, unless they are tied */
    manifest sent;    /* as the list, with the scales of each quantised tensor after it */
    wsync_view
        *views; /* one for each entry of `sent`; those of scales have only dtype and device */
    const scale_tables *tables;
    uint64_t *table_offsets; /* for each entry that is quantised: of the blocks that it touches */
    uint64_t table_bytes[2];
    blob encoded; /* empty if there are shards, which travel in a shard map */
} source;

/* `self` must be zeroed, and stays so on failure. */
WSYNC_MUST_USE wsync_status source_create(source *self, const wsync_view *views, size_t count,
                                          bool needs_data, const narrowing *rule,
                                          wsync_error *error);
void source_destroy(source *self);

static inline bool source_quantizes(const source *self, size_t entry) {
    return blocks_are_made(self->views[entry].dtype, self->sent.entries[entry].dtype);
}

/* Where a lane reads an entry of `sent`, once the scales have been found. The result may point to
 * `touched`. */
plan_side source_side(const source *self, size_t entry, blocks *touched);

#endif
