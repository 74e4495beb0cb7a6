/* The spare copy: row-major tensors or shards, and which of the producer's tensors they hold. Only
 * the thread that spare_owner.h names may use it. */
#ifndef CONSUMER_ATOMIC_SPARE_H
#define CONSUMER_ATOMIC_SPARE_H

#include "common/memory/arena.h"
#include "consumer/machine/machine.h"
#include "consumer/output/binding.h"

typedef struct entry_memory {
    char *data;
    wsync_device device;
    bool has_left;    /* it was tied, but now has memory of its own */
    uint32_t sharers; /* on an original: how many names are tied to it, less those that have left */
} entry_memory;

typedef struct spare_layout {
    manifest described;
    entry_memory *memory; /* for each entry */
    size_t capacity;
} spare_layout;

/* Starts zeroed. */
typedef struct spare {
    arena on_host;
    arena on_gpu;
    spare_layout layout;
    spare_layout earlier; /* to tell whether a new one differs */
    uint64_t arena_changes;
    uint64_t layouts; /* rises whenever an entry or its address changes */
    bool is_mirror;   /* of destinations; otherwise its tensors are whole, and as they were sent */

    /* The last full update's tensors, and those of partial ones since. */
    manifest listed;
    bool *is_new; /* for each: it has come since the engine's last commit */
    size_t new_capacity;
    bool has_full;    /* false if only partial updates have come since it was released */
    bool full_is_new; /* a full update has come since the engine's last commit */
    offer last;
    const char *transport;
} spare;

/* Starts a layout in place of the old one. `device` is for entries that are not put on the host. */
void spare_start(spare *self, wsync_device device, bool is_mirror);
/* Fills the layout with those of the entries that are selected. `views` is optional: where one is
 * on the host, so is its entry. */
WSYNC_MUST_USE wsync_status spare_lay_out(spare *self, const manifest *tensors,
                                          const wsync_view *views, const name_filter *selection,
                                          wsync_error *error);
/* Sets the data of a whole tensor that is about to be written, and adds it if it is new. */
WSYNC_MUST_USE wsync_status spare_place(spare *self, wsync_view *view, wsync_error *error);
/* Ends a layout that was started. It gives whether it differs from the one before. */
bool spare_finish(spare *self);

wsync_device spare_device(const spare *self);
wsync_view spare_view(const spare *self, size_t entry);
/* For entries in host memory that `gpu` is to read. It costs nothing the second time. */
WSYNC_MUST_USE wsync_status spare_pin(spare *self, wsync_device gpu, wsync_error *error);
/* After that: where the GPU's kernels reach such an entry. */
char *spare_mapped(const spare *self, size_t entry);
/* The entry that has all of `wanted` as one of the two dtypes. *entry is tried first. */
WSYNC_MUST_USE wsync_status spare_find(const spare *self, const wsync_view *wanted,
                                       wsync_dtype sent_as, uint32_t *entry, wsync_error *error);

/* The update has been written into it. */
WSYNC_MUST_USE wsync_status spare_record(spare *self, const offer *taken, const char *transport,
                                         const manifest *tensors, wsync_error *error);
/* Adds to `into` the listed tensors, or only the new ones. */
WSYNC_MUST_USE wsync_status spare_list(const spare *self, bool only_new, manifest *into,
                                       wsync_error *error);
bool spare_has_uncommitted(const spare *self);
/* The engine has committed what it holds. */
void spare_note_commit(spare *self);
/* It holds nothing any more. */
void spare_forget(spare *self);

/* It can be used again. */
void spare_release(spare *self);

#endif
