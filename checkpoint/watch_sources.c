#include "checkpoint/watch_sources.h"

#include <ctype.h>
#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "checkpoint/checkpoint_folder.h"
#include "common/base/memory.h"

enum {
    MAX_STEP_DIGITS = 18
};

/* The number of "checkpoint-500", "global_step_500" or "500". A name with "tmp" or "temp" in it is
 * taken for a staging folder, which gets its real name later. */
static int64_t step_of(const char *name) {
    const char *digits = name;
    while (isalpha((unsigned char)*digits) || *digits == '-' || *digits == '_') {
        digits++;
    }
    size_t length = strspn(digits, "0123456789");
    if (length == 0 || length > MAX_STEP_DIGITS || digits[length] != '\0' ||
        strcasestr(name, "tmp") || strcasestr(name, "temp")) {
        return WATCH_NO_STEP;
    }
    return strtoll(digits, NULL, 10);
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ (hash >> 29);
}

/* The signature is a sum, since a folder lists its entries in any order. It leaves out the ctime,
 * so that a chmod does not make an old checkpoint new. */
static void add_to_signature(watch_source *found, const struct stat *facts) {
    file_stamp stamp = file_stamp_of(facts);
    found->signature += mix(mix(mix(1, stamp.inode), stamp.size), (uint64_t)stamp.modified);
    found->modified = LARGER(found->modified, stamp.modified);
}

static void add_folder_to_signature(watch_source *found, const char *folder,
                                    const char *weights_pattern) {
    DIR *listing = opendir(folder);
    if (!listing) {
        return;
    }
    for (struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        struct stat facts;
        if ((fnmatch(weights_pattern, entry->d_name, FNM_PERIOD) == 0 ||
             fnmatch(CHECKPOINT_INDEX_PATTERN, entry->d_name, FNM_PERIOD) == 0) &&
            fstatat(dirfd(listing), entry->d_name, &facts, 0) == 0) {
            add_to_signature(found, &facts);
        }
    }
    closedir(listing);
}

bool watch_source_examine(watch_source *source, int64_t now) {
    watch_source found = {.path = source->path, .step = source->step, .changed_at = now};
    struct stat facts;
    bool exists = stat(source->path, &facts) == 0;
    if (exists && S_ISDIR(facts.st_mode)) {
        add_folder_to_signature(&found, source->path, CHECKPOINT_WEIGHTS_PATTERN);
        if (found.signature == 0) {
            /* A folder with only pickles counts as changed too, so that it is tried and the log
             * says why it cannot be sent. */
            add_folder_to_signature(&found, source->path, CHECKPOINT_PICKLE_PATTERN);
        }
    } else if (exists && source->step == WATCH_NO_STEP) {
        add_to_signature(&found, &facts);
    }
    bool changed = found.signature != source->signature;
    if (changed) {
        found.pending = found.signature != 0;
        *source = found;
    }
    source->listed = true;
    return changed;
}

watch_source *watch_sources_find(const watch_sources *self, const char *path) {
    for (size_t i = 0; i < self->count; i++) {
        if (strcmp(self->items[i].path, path) == 0) {
            return &self->items[i];
        }
    }
    return NULL;
}

/* Takes over `path`, which is NULL if memory ran out. */
static wsync_status visit(watch_sources *self, char *path, int64_t step, int64_t now,
                          wsync_error *error) {
    if (!path ||
        !array_reserve(&self->items, &self->capacity, self->count + 1, sizeof *self->items)) {
        free(path);
        return error_no_memory(error);
    }
    watch_source *source = watch_sources_find(self, path);
    if (source) {
        free(path);
    } else {
        source = &self->items[self->count++];
        *source = (watch_source){.path = path, .step = step};
    }
    watch_source_examine(source, now);
    return WSYNC_OK;
}

static void forget_unlisted(watch_sources *self) {
    size_t kept = 0;
    for (size_t i = 0; i < self->count; i++) {
        if (self->items[i].listed) {
            self->items[kept++] = self->items[i];
        } else {
            free(self->items[i].path);
        }
    }
    self->count = kept;
}

wsync_status watch_sources_scan(watch_sources *self, const char *path, int64_t now,
                                wsync_error *error) {
    for (size_t i = 0; i < self->count; i++) {
        self->items[i].listed = false;
    }
    TRY(visit(self, strdup(path), WATCH_NO_STEP, now, error));
    DIR *listing = opendir(path);
    if (!listing) {
        return WSYNC_OK;
    }
    wsync_status status = WSYNC_OK;
    for (struct dirent *entry = readdir(listing); entry && status == WSYNC_OK;
         entry = readdir(listing)) {
        int64_t step = step_of(entry->d_name);
        if (step != WATCH_NO_STEP) {
            status = visit(self, file_path_join(path, entry->d_name), step, now, error);
        }
    }
    closedir(listing);
    forget_unlisted(self);
    return status;
}

bool watch_source_is_later(const watch_source *a, const watch_source *b) {
    if (a->changed_at != b->changed_at) {
        return a->changed_at > b->changed_at;
    }
    if (a->step != WATCH_NO_STEP && b->step != WATCH_NO_STEP) {
        return a->step > b->step;
    }
    return a->modified > b->modified;
}

void watch_sources_destroy(watch_sources *self) {
    for (size_t i = 0; i < self->count; i++) {
        free(self->items[i].path);
    }
    free(self->items);
    *self = (watch_sources){0};
}
