#include "checkpoint/checkpoint.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/checkpoint_numbering.h"

struct checkpoint_place {
    const checkpoint_file *file;
    uint64_t offset;
};

static wsync_status read_tensor(void *context, size_t tensor, uint64_t offset, void *into,
                                size_t size, wsync_error *error) {
    const checkpoint_place *place = &((const checkpoint *)context)->places[tensor];
    return checkpoint_file_read(place->file, into, size, place->offset + offset, error);
}

static wsync_status confirm(void *context, wsync_error *error) {
    const checkpoint *self = context;
    if (self->index.path) {
        TRY(checkpoint_file_confirm(&self->index, error));
    }
    for (size_t i = 0; i < self->shard_count; i++) {
        TRY(checkpoint_file_confirm(&self->shards[i].file, error));
    }
    return WSYNC_OK;
}

tensor_file checkpoint_reader(checkpoint *self) {
    return (tensor_file){.read = read_tensor, .confirm = confirm, .context = self};
}

static wsync_status add_shard(checkpoint *self, const char *path, wsync_error *error) {
    checkpoint_shard *shard = &self->shards[self->shard_count++];
    TRY(checkpoint_file_open(&shard->file, path, error));
    /* Writers set a file's size before they fill it, so a valid header does not show that it is
     * whole. */
    file_writers writers = checkpoint_file_writers(&shard->file);
    if (writers == WRITERS_SOME) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "%s is still open for writing; let the save finish, or use --watch", path);
    }
    if (writers == WRITERS_UNKNOWN && checkpoint_file_looks_unfilled(&shard->file)) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "the end of %s has not been written; let the save finish, or if its last "
                         "tensor is all zeros, run chmod u+r on it",
                         path);
    }
    self->may_have_writers |= writers == WRITERS_UNKNOWN;
    wsync_status status =
        safetensors_read(shard->file.descriptor, shard->file.stamp.size, &shard->header, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "%s", path);
        return status;
    }
    self->count += shard->header.count;
    if (self->count > WSYNC_MAX_TENSORS) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED, "%s has more than %d tensors", self->path,
                         WSYNC_MAX_TENSORS);
    }
    return WSYNC_OK;
}

static int compare_names(const void *left, const void *right) {
    return strverscmp(*(const char *const *)left, *(const char *const *)right);
}

/* Fills `names` with the shards that the index lists, each once, and gives how many there are. */
static size_t list_shards(json_t *weight_map, const char **names) {
    size_t count = 0;
    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach(weight_map, tensor, shard) {
        names[count++] = json_string_value(shard);
    }
    qsort(names, count, sizeof *names, compare_names);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++) {
        if (distinct == 0 || strcmp(names[distinct - 1], names[i]) != 0) {
            names[distinct++] = names[i];
        }
    }
    return distinct;
}

/* Opens a shard, and records in `found` that its tensors are there. */
static wsync_status add_listed_shard(checkpoint *self, const char *name, json_t *found,
                                     wsync_error *error) {
    char *path = file_path_join(self->folder, name);
    wsync_status status = path ? add_shard(self, path, error) : error_no_memory(error);
    free(path);
    if (status == WSYNC_ERR_RESOURCE) {
        error_add_context(error, "a shard is missing or unreadable");
    }
    TRY(status);
    const safetensors_header *header = &self->shards[self->shard_count - 1].header;
    for (size_t i = 0; i < header->count; i++) {
        const char *tensor = header->tensors[i].name;
        const char *other = json_string_value(json_object_get(found, tensor));
        if (other) {
            return error_set(error, WSYNC_ERR_CORRUPT, "%s: tensor %.200s is in both %s and %s",
                             self->folder, tensor, other, name);
        }
        if (json_object_set_new(found, tensor, json_string(name)) != 0) {
            return error_no_memory(error);
        }
    }
    return WSYNC_OK;
}

static wsync_status add_listed_shards(checkpoint *self, json_t *weight_map, const char **names,
                                      json_t *found, wsync_error *error) {
    size_t count = list_shards(weight_map, names);
    TRY(checkpoint_numbering_check(self->index.path, self->folder, names, count, error));
    self->shards = calloc(count + 1, sizeof *self->shards);
    if (!self->shards) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        TRY(add_listed_shard(self, names[i], found, error));
    }
    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach(weight_map, tensor, shard) {
        if (!json_equal(shard, json_object_get(found, tensor))) {
            return error_set(error, WSYNC_ERR_CORRUPT,
                             "%s puts tensor %.200s in %s, which does not have it",
                             self->index.path, tensor, json_string_value(shard));
        }
    }
    return WSYNC_OK;
}

/* save_pretrained rewrites config.json in place, then replaces the shards in order, then the index.
 * Part-way through, every file is valid, and only these times show the mix. A copy or a download
 * has its times in any order, but never a config.json that was both made before its index was
 * written and modified after. */
static wsync_status refuse_unfinished_save(const checkpoint *self, wsync_error *error) {
    const checkpoint_file *first = &self->shards[0].file;
    const checkpoint_file *last = &self->shards[self->shard_count - 1].file;
    int64_t indexed = self->index.stamp.modified;
    char *config = file_path_join(self->folder, "config.json");
    if (!config) {
        return error_no_memory(error);
    }
    struct stat facts;
    int64_t configured = stat(config, &facts) == 0 ? file_stamp_of(&facts).modified : INT64_MIN;
    bool unfinished = last->stamp.modified <= indexed && indexed < configured &&
                      configured <= first->stamp.modified && file_birth(config) <= indexed;
    free(config);
    if (unfinished) {
        return error_set(error, WSYNC_ERR_CORRUPT,
                         "%s is from a newer save than %s: that save has not finished; if the "
                         "shards do belong together, touch %s",
                         first->path, last->path, self->index.path);
    }
    return WSYNC_OK;
}

static wsync_status open_sharded(checkpoint *self, const char *path, wsync_error *error) {
    json_t *weight_map = NULL;
    TRY(checkpoint_file_open(&self->index, path, error));
    TRY(checkpoint_folder_read_index(&self->index, &weight_map, error));
    const char **names = calloc(json_object_size(weight_map), sizeof *names);
    json_t *found = json_object();
    wsync_status status = names && found ? add_listed_shards(self, weight_map, names, found, error)
                                         : error_no_memory(error);
    free(names);
    json_decref(found);
    json_decref(weight_map);
    TRY(status);
    return refuse_unfinished_save(self, error);
}

static wsync_status open_files(checkpoint *self, const char *path, wsync_error *error) {
    self->folder = file_path_folder(path);
    if (!self->folder) {
        return error_no_memory(error);
    }
    if (fnmatch("*.json", path, 0) == 0) {
        return open_sharded(self, path, error);
    }
    self->shards = calloc(1, sizeof *self->shards);
    return self->shards ? add_shard(self, path, error) : error_no_memory(error);
}

static wsync_status list_tensors(checkpoint *self, wsync_error *error) {
    self->views = calloc(self->count + 1, sizeof *self->views);
    self->places = calloc(self->count + 1, sizeof *self->places);
    if (!self->views || !self->places) {
        return error_no_memory(error);
    }
    size_t listed = 0;
    for (size_t i = 0; i < self->shard_count; i++) {
        const checkpoint_shard *shard = &self->shards[i];
        for (size_t j = 0; j < shard->header.count; j++, listed++) {
            const stored_tensor *tensor = &shard->header.tensors[j];
            self->views[listed] = safetensors_view(tensor);
            self->places[listed] =
                (checkpoint_place){&shard->file, shard->header.data_start + tensor->offset};
        }
    }
    return WSYNC_OK;
}

static wsync_status load(checkpoint *self, const char *path, wsync_error *error) {
    self->path = strdup(path);
    if (!self->path) {
        return error_no_memory(error);
    }
    struct stat facts;
    char *inside = NULL;
    if (lstat(path, &facts) != 0 && errno == ENOENT) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "cannot open %s: No such file or directory; give a path on this host, and "
                         "download a model from a hub first",
                         path);
    }
    if (stat(path, &facts) == 0 && S_ISDIR(facts.st_mode)) {
        TRY(checkpoint_folder_find(path, &inside, error));
    }
    wsync_status status = open_files(self, inside ? inside : path, error);
    free(inside);
    TRY(status);
    TRY(list_tensors(self, error));
    /* The folder may have been swapped for another between one shard and the next. */
    return confirm(self, error);
}

wsync_status checkpoint_open(const char *path, checkpoint **result, wsync_error *error) {
    checkpoint *self = calloc(1, sizeof *self);
    wsync_status status = self ? load(self, path, error) : error_no_memory(error);
    if (status != WSYNC_OK) {
        checkpoint_close(self);
        self = NULL;
    }
    *result = self;
    return status;
}

void checkpoint_close(checkpoint *self) {
    if (!self) {
        return;
    }
    for (size_t i = 0; i < self->shard_count; i++) {
        checkpoint_file_close(&self->shards[i].file);
        safetensors_destroy(&self->shards[i].header);
    }
    checkpoint_file_close(&self->index);
    free(self->shards);
    free(self->views);
    free(self->places);
    free(self->folder);
    free(self->path);
    free(self);
}
