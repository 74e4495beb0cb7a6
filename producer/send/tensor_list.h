/* The caller's tensors, and the entries that they are sent as. */
#ifndef PRODUCER_SEND_TENSOR_LIST_H
#define PRODUCER_SEND_TENSOR_LIST_H

#include "common/plan/plan.h"
#include "common/tensor/view_list.h"
#include "producer/send/dtype_rules.h"

/* Ends each message about tensors that differ from their list. */
#define LIST_REMEDY                                                                                \
    "; the list (tensors= in Python) must have exactly what is given, in the same order"

/* Where the FP8 scales of tensors on the host lie, and those of tensors on the GPU. */
typedef struct scale_tables {
    uint64_t address[2];
} scale_tables;

typedef struct entry_origin {
    uint32_t view;          /* in `given` */
    uint64_t scales_offset; /* if it is quantised: of the blocks that it touches, in their table */
} entry_origin;

/* Starts zeroed. */
typedef struct tensor_list {
    uint64_t id;          /* 0 unless tensor_list_create has made it */
    uint64_t manifest_id; /* the owner may give it that of an earlier list with an equal `sent` */
    view_list given;
    bool has_data;
    bool has_host_tensors;
    bool is_disjoint; /* its views are known to share no memory, unless they are tied */

    manifest sent;     /* as `given`, with the scales of each quantised tensor after it */
    wsync_view *views; /* one for each entry; those of scales have only a dtype and a device */
    size_t view_capacity;
    entry_origin *origins;
    size_t origin_capacity;
    uint64_t scale_bytes; /* that a table needs */
    bool has_scales[2];   /* on the host, and on the GPU */
    blob encoded;         /* empty if there are shards, which travel in a shard map */
} tensor_list;

/* A number above 0 that no list, manifest or shard map of this process has had. Any thread. */
uint64_t tensor_list_new_id(void);

/* `self` must be zeroed, and stays so on failure. */
WSYNC_MUST_USE wsync_status tensor_list_create(tensor_list *self, const wsync_view *views,
                                               size_t count, bool needs_data,
                                               const dtype_rules *rules, wsync_error *error);
void tensor_list_destroy(tensor_list *self);

/* For a list with no data: `view` must be its tensor number `index`, whose first entry is `entry`.
 * The list borrows the view's data and strides. */
WSYNC_MUST_USE wsync_status tensor_list_fill(tensor_list *self, size_t index, uint32_t entry,
                                             const wsync_view *view, wsync_error *error);

/* For tensors that nobody has listed: the list grows as they come. It borrows the view, and each
 * tensor's scales take the place of the last one's. */
WSYNC_MUST_USE wsync_status tensor_list_append(tensor_list *self, const wsync_view *view,
                                               const dtype_rules *rules, wsync_error *error);
void tensor_list_clear(tensor_list *self);

static inline bool tensor_list_quantizes(const tensor_list *self, size_t entry) {
    return blocks_are_made(self->views[entry].dtype, self->sent.entries[entry].dtype);
}

/* Where an entry is read, once the scales have been found. The result may point to `touched`. */
plan_side tensor_list_side(const tensor_list *self, size_t entry, const scale_tables *tables,
                           blocks *touched);

#endif
