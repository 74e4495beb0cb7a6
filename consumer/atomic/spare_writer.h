/* Takes the producer's updates into the spare copy, as a consumer of its own whose destinations are
 * the spare. Only the receive thread uses it, and writes only while it owns the spare. */
#ifndef CONSUMER_ATOMIC_SPARE_WRITER_H
#define CONSUMER_ATOMIC_SPARE_WRITER_H

#include "consumer/atomic/spare.h"
#include "consumer/transfer/reader.h"

/* A copy of what the engine has bound and selected. Starts zeroed. */
typedef struct engine_target {
    view_list destinations; /* never dereferenced; none for whole tensors */
    uint32_t flags;
    name_filter selection;
} engine_target;

WSYNC_MUST_USE wsync_status engine_target_copy(engine_target *self, const target *from,
                                               wsync_error *error);
/* Leaves it zeroed. */
void engine_target_destroy(engine_target *self);

/* Starts zeroed. */
typedef struct spare_writer {
    resources resources;
    input *input;
    reader reader;
    spare spare;
    wsync_stream stream;

    engine_target wanted;
    wsync_device gpu; /* the engine's */
    bool is_laid_out; /* for those two, and for the manifest of this generation: */
    uint64_t manifest_generation;
} spare_writer;

/* The observer takes the place of the settings'. Destroy it on failure too. */
WSYNC_MUST_USE wsync_status spare_writer_open(spare_writer *self, const wsync_settings *chosen,
                                              wsync_observer observer, void *context,
                                              wsync_error *error);
void spare_writer_destroy(spare_writer *self);

/* Later updates are laid out for these. It takes over *wanted, unless that is NULL. */
void spare_writer_set_target(spare_writer *self, engine_target *wanted, wsync_device gpu);

/* Optional, before the fill of whole tensors on the host, if the update has a manifest: gives each
 * tensor the memory that it will be written to. A failure ends the update. */
WSYNC_MUST_USE wsync_status spare_writer_place(spare_writer *self, wsync_error *error);

/* Reads the update that the reader has polled, and commits it. `staged` runs once the spare has the
 * whole version, before the producer is told. After a failure, *is_whole says whether the spare
 * still holds what it held. */
WSYNC_MUST_USE wsync_status spare_writer_fill(spare_writer *self, reader_hook staged,
                                              bool *is_whole, wsync_error *error);

/* The spare no longer holds the version that the reader last committed. */
void spare_writer_mark_dirty(spare_writer *self);

/* Between updates: frees its working memory, and perhaps the spare. */
void spare_writer_free_memory(spare_writer *self, bool frees_spare);

#endif
