#include "checkpoint/file_sink.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/atomic_file.h"
#include "checkpoint/file.h"
#include "checkpoint/safetensors.h"
#include "common/tensor/view.h"
#include "consumer/byte_reading.h"

enum {
    COPY_BYTES = 1 << 20,
    FLUSH_BYTES = 32 << 20,
    /* Room for the header of an update with no manifest: enough for about 30,000 tensors. */
    RESERVED_HEADER_BYTES = 4 << 20,
    /* Unused room stays as padding, instead of the data being moved, if the data is this many times
     * larger. */
    PADDING_RATIO = 100
};

struct file_sink {
    char *path;
    atomic_file file;
    file_stamp written; /* of the file that it wrote last; zeroed before the first */
};

/* One update on its way into a file. */
typedef struct file_writer {
    file_sink *sink;
    wsync_update *update;
    safetensors_header header;
    uint64_t data_start;
    uint64_t unflushed;
    size_t *entries; /* for each tensor of the update so far, its place in the header */
    size_t entry_count;
    size_t entry_capacity;
    /* For a partial update, the header starts as that of the old file. */
    int old_file; /* -1 for a full update */
    json_t *kept; /* the places, by name, of the old tensors that the update has not named */
    blob scratch;
} file_writer;

wsync_status file_sink_open(const char *path, file_sink **result, wsync_error *error) {
    file_sink *self = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    wsync_status status = atomic_file_init(&self->file, path, error);
    self->path = strdup(path);
    if (status == WSYNC_OK && !self->path) {
        status = error_no_memory(error);
    }
    if (status != WSYNC_OK) {
        error_add_context(error, "%s", path);
        file_sink_close(self);
        self = NULL;
    }
    *result = self;
    return status;
}

void file_sink_close(file_sink *self) {
    if (self) {
        atomic_file_destroy(&self->file);
        free(self->path);
        free(self);
    }
}

static wsync_status check_old_file(const file_writer *self, wsync_error *error) {
    struct stat facts;
    if (fstat(self->old_file, &facts) == 0) {
        file_stamp stamp = file_stamp_of(&facts);
        if (file_stamp_same_contents(&stamp, &self->sink->written)) {
            return WSYNC_OK;
        }
    }
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "the update is partial, and %s does not hold the version that it builds on; "
                     "send a full update",
                     self->sink->path);
}

static wsync_status start_from_old_file(file_writer *self, wsync_error *error) {
    self->old_file = open(self->sink->file.target, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    TRY(check_old_file(self, error));
    TRY(safetensors_read(self->old_file, self->sink->written.size, &self->header, error));
    self->kept = json_object();
    for (size_t i = 0; i < self->header.count; i++) {
        if (json_object_set_new(self->kept, self->header.tensors[i].name,
                                json_integer((json_int_t)i)) != 0) {
            return error_no_memory(error);
        }
    }
    return WSYNC_OK;
}

static wsync_status place(file_writer *self, const wsync_view *view, size_t *entry,
                          wsync_error *error) {
    const json_t *kept = json_object_get(self->kept, view->name);
    if (!kept) {
        *entry = self->header.count;
        return safetensors_append(&self->header, view, error);
    }
    *entry = (size_t)json_integer_value(kept);
    json_object_del(self->kept, view->name);
    const stored_tensor *old = &self->header.tensors[*entry];
    if (old->dtype != view->dtype ||
        !shapes_equal(old->ndim, old->shape, view->ndim, view->shape)) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "the partial update changes the dtype or shape of tensor %.200s in %s; "
                         "send a full update",
                         view->name, self->sink->path);
    }
    return WSYNC_OK;
}

static wsync_status place_new_tensors(file_writer *self, wsync_error *error) {
    size_t count = wsync_update_tensor_count(self->update);
    if (!array_reserve(&self->entries, &self->entry_capacity, count, sizeof *self->entries)) {
        return error_no_memory(error);
    }
    for (; self->entry_count < count; self->entry_count++) {
        wsync_view view = WSYNC_VIEW_INIT;
        TRY(wsync_update_tensor(self->update, self->entry_count, &view, error));
        TRY(place(self, &view, &self->entries[self->entry_count], error));
    }
    return WSYNC_OK;
}

static wsync_status encode_header(file_writer *self, size_t least_size, wsync_error *error) {
    return safetensors_encode(&self->header, wsync_update_version(self->update), least_size,
                              &self->scratch, error);
}

/* With a manifest, a full disk is found before the update is accepted. */
static wsync_status lay_out(file_writer *self, wsync_error *error) {
    TRY(place_new_tensors(self, error));
    TRY(encode_header(self, 0, error));
    self->data_start = self->scratch.size;
    if (!wsync_update_has_manifest(self->update)) {
        self->data_start = LARGER(self->data_start, RESERVED_HEADER_BYTES);
        return WSYNC_OK;
    }
    off_t size = (off_t)(self->data_start + self->header.data_size);
    if (fallocate(self->sink->file.descriptor, 0, 0, size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
        return error_from_errno(error, "cannot make room for %lld bytes", (long long)size);
    }
    return WSYNC_OK;
}

static wsync_status write_bytes(file_writer *self, const void *bytes, size_t size, uint64_t offset,
                                wsync_error *error) {
    TRY(file_write_at(self->sink->file.descriptor, bytes, size, offset, error));
    self->unflushed += size;
    if (self->unflushed >= FLUSH_BYTES) {
        /* Lets the disk work during the transfer. The flush at the end reports any failure. */
        sync_file_range(self->sink->file.descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
        self->unflushed = 0;
    }
    return WSYNC_OK;
}

static wsync_status write_piece(void *context, size_t tensor, uint64_t offset, const void *bytes,
                                size_t size, wsync_error *error) {
    file_writer *self = context;
    wsync_status status = tensor < self->entry_count ? WSYNC_OK : place_new_tensors(self, error);
    if (status == WSYNC_OK) {
        uint64_t start = self->data_start + self->header.tensors[self->entries[tensor]].offset;
        status = write_bytes(self, bytes, size, start + offset, error);
    }
    return status;
}

/* Within the new file the two ranges may overlap, so the copy starts at the end that is safe. */
static wsync_status copy_range(file_writer *self, int source, uint64_t from, uint64_t to,
                               uint64_t size, wsync_error *error) {
    if (!array_reserve(&self->scratch.data, &self->scratch.capacity, COPY_BYTES, 1)) {
        return error_no_memory(error);
    }
    bool backwards = source == self->sink->file.descriptor && to > from;
    for (uint64_t done = 0; done < size;) {
        size_t step = SMALLER(size - done, COPY_BYTES);
        uint64_t at = backwards ? size - done - step : done;
        TRY(file_read_at(source, self->scratch.data, step, from + at, error));
        TRY(write_bytes(self, self->scratch.data, step, to + at, error));
        update_note_progress(self->update);
        done += step;
    }
    return WSYNC_OK;
}

static wsync_status copy_kept_tensors(file_writer *self, wsync_error *error) {
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(self->kept, name, entry) {
        const stored_tensor *tensor = &self->header.tensors[json_integer_value(entry)];
        TRY(copy_range(self, self->old_file, self->header.data_start + tensor->offset,
                       self->data_start + tensor->offset, tensor->size, error));
    }
    return check_old_file(self, error);
}

static wsync_status write_header(file_writer *self, wsync_error *error) {
    int file = self->sink->file.descriptor;
    uint64_t data_size = self->header.data_size;
    TRY(encode_header(self, 0, error));
    uint64_t needed = self->scratch.size;
    if (needed != self->data_start) {
        if (needed > self->data_start || self->data_start - needed > data_size / PADDING_RATIO) {
            TRY(copy_range(self, file, self->data_start, needed, data_size, error));
            self->data_start = needed;
        }
        TRY(encode_header(self, self->data_start, error));
    }
    TRY(write_bytes(self, self->scratch.data, self->scratch.size, 0, error));
    if (ftruncate(file, (off_t)(self->data_start + data_size)) != 0) {
        return error_from_errno(error, "cannot write");
    }
    return WSYNC_OK;
}

/* In steps, so that the producer can tell a slow disk from a stuck consumer. */
static wsync_status flush(file_writer *self, wsync_error *error) {
    int file = self->sink->file.descriptor;
    for (uint64_t at = 0; at < self->data_start + self->header.data_size; at += FLUSH_BYTES) {
        if (sync_file_range(file, (off_t)at, FLUSH_BYTES,
                            SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER) != 0 &&
            (errno == EIO || errno == ENOSPC || errno == EDQUOT)) {
            return error_from_errno(error, "cannot write");
        }
        update_note_progress(self->update);
    }
    return fsync(file) == 0 ? WSYNC_OK : error_from_errno(error, "cannot write");
}

static wsync_status install(void *file, wsync_error *error) {
    return atomic_file_finish(file, error);
}

static wsync_status receive(file_writer *self, wsync_error *error) {
    file_sink *sink = self->sink;
    bool partial = wsync_update_is_partial(self->update);
    if (partial) {
        TRY(start_from_old_file(self, error));
    }
    TRY(atomic_file_begin(&sink->file, error));
    TRY(lay_out(self, error));
    TRY(update_read_bytes(self->update, write_piece, self, error));
    /* Empty tensors at the end of an iterator's update have no bytes, so nothing has placed
     * them. */
    TRY(place_new_tensors(self, error));
    if (partial) {
        TRY(copy_kept_tensors(self, error));
    }
    TRY(write_header(self, error));
    TRY(flush(self, error));
    struct stat facts;
    if (fstat(sink->file.descriptor, &facts) != 0) {
        return error_from_errno(error, "cannot examine the new file");
    }
    TRY(update_commit_through(self->update, install, &sink->file, error));
    sink->written = file_stamp_of(&facts);
    return WSYNC_OK;
}

wsync_status file_sink_write(file_sink *self, wsync_update *update, file_summary *summary,
                             wsync_error *error) {
    file_writer next = {.sink = self, .update = update, .old_file = -1};
    wsync_error failure = WSYNC_ERROR_INIT;
    wsync_status status = receive(&next, &failure);
    if (status == WSYNC_OK) {
        *summary = (file_summary){next.header.count, next.header.data_size};
    } else {
        if (status == WSYNC_ERR_RESOURCE) {
            error_add_context(&failure, "%s", self->path);
        }
        wsync_update_abort(update, failure.message);
        error_copy(error, &failure);
    }
    atomic_file_discard(&self->file);
    if (next.old_file >= 0) {
        close(next.old_file);
    }
    safetensors_destroy(&next.header);
    json_decref(next.kept);
    blob_destroy(&next.scratch);
    free(next.entries);
    return status;
}
