#include "checkpoint/checkpoint_folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/safetensors.h"

/* In order of preference. A name is of the first kind that it matches. */
typedef enum entry_kind {
    ENTRY_MODEL,
    ENTRY_MODEL_INDEX,
    ENTRY_OTHER_INDEX,
    ENTRY_SHARD,
    ENTRY_OTHER_WEIGHTS,
    ENTRY_PICKLE,
    ENTRY_STEP,
    ENTRY_KINDS
} entry_kind;

static const char *const patterns[ENTRY_KINDS] = {
    [ENTRY_MODEL] = "model.safetensors",
    [ENTRY_MODEL_INDEX] = "model.safetensors.index.json",
    [ENTRY_OTHER_INDEX] = CHECKPOINT_INDEX_PATTERN,
    [ENTRY_SHARD] = "*-[0-9]*-of-[0-9]*.safetensors",
    [ENTRY_OTHER_WEIGHTS] = CHECKPOINT_WEIGHTS_PATTERN,
    [ENTRY_PICKLE] = CHECKPOINT_PICKLE_PATTERN,
    [ENTRY_STEP] = "checkpoint-[0-9]*",
};

/* The entries of one kind, and one of them as an example. */
typedef struct tally {
    size_t count;
    char name[NAME_MAX + 1];
    int64_t modified;
} tally;

static wsync_status count_entries(const char *folder, tally *found, wsync_error *error) {
    DIR *listing = opendir(folder);
    if (!listing) {
        return error_from_errno(error, "cannot list %s", folder);
    }
    for (struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        size_t kind = 0;
        while (kind < ENTRY_KINDS && fnmatch(patterns[kind], entry->d_name, FNM_PERIOD) != 0) {
            kind++;
        }
        if (kind < ENTRY_KINDS && found[kind].count++ == 0) {
            struct stat facts;
            snprintf(found[kind].name, sizeof found[kind].name, "%s", entry->d_name);
            if (fstatat(dirfd(listing), entry->d_name, &facts, 0) == 0) {
                found[kind].modified = file_stamp_of(&facts).modified;
            }
        }
    }
    closedir(listing);
    return WSYNC_OK;
}

static wsync_status explain_absence(const char *folder, const tally *found, wsync_error *error) {
    if (found[ENTRY_PICKLE].count) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "%s has no safetensors file, only the pickle %s; save the model again as "
                         "safetensors",
                         folder, found[ENTRY_PICKLE].name);
    }
    if (found[ENTRY_STEP].count) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "%s has no safetensors file; name a subfolder such as %s, or use --watch",
                         folder, found[ENTRY_STEP].name);
    }
    return error_set(error, WSYNC_ERR_RESOURCE,
                     "%s has no safetensors file; name the folder that the model was saved in",
                     folder);
}

static wsync_status choose(const char *folder, const tally *found, const tally **chosen,
                           wsync_error *error) {
    const tally *model = &found[ENTRY_MODEL];
    const tally *index = &found[ENTRY_MODEL_INDEX];
    if (model->count || index->count) {
        /* save_pretrained leaves the other one behind when it starts or stops sharding. */
        *chosen =
            !model->count || (index->count && index->modified > model->modified) ? index : model;
        return WSYNC_OK;
    }
    if (!found[ENTRY_OTHER_INDEX].count && found[ENTRY_SHARD].count) {
        return error_set(error, WSYNC_ERR_CORRUPT,
                         "%s has the shard %s, but no model.safetensors.index.json", folder,
                         found[ENTRY_SHARD].name);
    }
    *chosen = &found[found[ENTRY_OTHER_INDEX].count ? ENTRY_OTHER_INDEX : ENTRY_OTHER_WEIGHTS];
    if ((*chosen)->count > 1) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "%s has no model.safetensors and %zu files that could be the model, such "
                         "as %s; name the one to send",
                         folder, (*chosen)->count, (*chosen)->name);
    }
    return (*chosen)->count ? WSYNC_OK : explain_absence(folder, found, error);
}

wsync_status checkpoint_folder_find(const char *folder, char **path, wsync_error *error) {
    tally found[ENTRY_KINDS] = {0};
    const tally *chosen = NULL;
    TRY(count_entries(folder, found, error));
    TRY(choose(folder, found, &chosen, error));
    *path = file_path_join(folder, chosen->name);
    return *path ? WSYNC_OK : error_no_memory(error);
}

static wsync_status parse_index(const checkpoint_file *index, char *text, json_t **root,
                                wsync_error *error) {
    size_t size = index->stamp.size;
    TRY(checkpoint_file_read(index, text, size, 0, error));
    size_t mark = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_error_t fault;
    *root = json_loadb(text + mark, size - mark, JSON_REJECT_DUPLICATES, &fault);
    if (!*root) {
        return error_set(error, WSYNC_ERR_CORRUPT, "%s:%d: not valid JSON: %s", index->path,
                         fault.line, fault.text);
    }
    return WSYNC_OK;
}

static bool stays_inside(const char *name) {
    bool climbs = strcmp(name, "..") == 0 || strncmp(name, "../", 3) == 0 || strstr(name, "/../");
    return name[0] != '\0' && name[0] != '/' && !climbs;
}

static wsync_status check_weight_map(const char *path, json_t *weight_map, wsync_error *error) {
    if (json_object_size(weight_map) == 0) {
        return error_set(error, WSYNC_ERR_CORRUPT,
                         "%s is not an index of shards: it has no weight_map, or an empty one",
                         path);
    }
    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach(weight_map, tensor, shard) {
        if (!json_is_string(shard)) {
            return error_set(error, WSYNC_ERR_CORRUPT,
                             "%s: the shard of tensor %.200s is not a file name", path, tensor);
        }
        if (!stays_inside(json_string_value(shard))) {
            return error_set(error, WSYNC_ERR_CORRUPT,
                             "%s: the shard \"%.200s\" is outside the model's folder", path,
                             json_string_value(shard));
        }
    }
    return WSYNC_OK;
}

wsync_status checkpoint_folder_read_index(const checkpoint_file *index, json_t **weight_map,
                                          wsync_error *error) {
    if (index->stamp.size > SAFETENSORS_MAX_HEADER_BYTES) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED, "%s: an index may have at most %d bytes",
                         index->path, SAFETENSORS_MAX_HEADER_BYTES);
    }
    char *text = malloc(index->stamp.size + 1);
    json_t *root = NULL;
    wsync_status status = text ? parse_index(index, text, &root, error) : error_no_memory(error);
    free(text);
    TRY(status);
    json_t *found = json_object_get(root, "weight_map");
    status = check_weight_map(index->path, found, error);
    *weight_map = status == WSYNC_OK ? json_incref(found) : NULL;
    json_decref(root);
    return status;
}
