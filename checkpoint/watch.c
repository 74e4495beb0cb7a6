#include "checkpoint/watch.h"

#include <stdlib.h>

#include "checkpoint/watch_sources.h"
#include "common/base/log.h"

#define SCAN_INTERVAL (50 * MILLISECOND)
#define FIRST_RETRY (500 * MILLISECOND)
#define LONGEST_RETRY (60 * SECOND)
/* A save in progress is incomplete for a while; only one that stays so is worth a warning. */
#define WARN_AFTER (5 * SECOND)

/* What is remembered of the checkpoint last returned. */
typedef struct returned_checkpoint {
    char *path; /* its source's; NULL before the first */
    uint64_t signature;
    file_stamp folder;
    int64_t folder_birth;
    file_stamp index;
    file_stamp *shards;
    size_t shard_count;
    int64_t version;
    bool undelivered;
    int64_t retry_delay;
} returned_checkpoint;

struct watch {
    char *path;
    watch_sources sources;
    int64_t started_at; /* on the clock that stamps files */
    int64_t scan_at;
    int64_t reopen_at;
    int64_t first_version;
    returned_checkpoint last;
};

wsync_status watch_create(const char *path, int64_t first_version, watch **result,
                          wsync_error *error) {
    watch *self = calloc(1, sizeof *self);
    char *copy = strdup(path);
    if (!self || !copy) {
        free(self);
        free(copy);
        return error_no_memory(error);
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    self->started_at = now.tv_sec * SECOND + now.tv_nsec;
    self->path = copy;
    self->first_version = first_version;
    *result = self;
    return WSYNC_OK;
}

static void record_destroy(returned_checkpoint *record) {
    free(record->path);
    free(record->shards);
}

void watch_destroy(watch *self) {
    if (self) {
        watch_sources_destroy(&self->sources);
        record_destroy(&self->last);
        free(self->path);
        free(self);
    }
}

/* The caller destroys `record`, after a failure too. */
static wsync_status take_record(const watch_source *source, const checkpoint *model,
                                returned_checkpoint *record, wsync_error *error) {
    struct stat folder;
    *record = (returned_checkpoint){
        .path = strdup(source->path),
        .signature = source->signature,
        .folder = stat(model->folder, &folder) == 0 ? file_stamp_of(&folder) : (file_stamp){0},
        .folder_birth = file_birth(model->folder),
        .index = model->index.stamp,
        .shards = calloc(model->shard_count, sizeof *record->shards),
        .shard_count = model->shard_count,
        .retry_delay = FIRST_RETRY};
    if (!record->path || !record->shards) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < model->shard_count; i++) {
        record->shards[i] = model->shards[i].file.stamp;
    }
    return WSYNC_OK;
}

static size_t count_kept_shards(const returned_checkpoint *last, const returned_checkpoint *next) {
    size_t kept = 0;
    for (size_t i = 0; i < SMALLER(last->shard_count, next->shard_count); i++) {
        kept += file_stamp_same_contents(&last->shards[i], &next->shards[i]);
    }
    return kept;
}

static bool has_same_shards(const returned_checkpoint *last, const returned_checkpoint *next) {
    return last->shard_count == next->shard_count &&
           count_kept_shards(last, next) == next->shard_count;
}

/* Whether every shard is new, and either the index was rewritten after them all or they all after
 * it. A new index alone proves nothing, since one rank may write it before another has begun its
 * shard. */
static bool has_replaced_all(const returned_checkpoint *last, const returned_checkpoint *next) {
    size_t after_index = 0;
    for (size_t i = 0; i < next->shard_count; i++) {
        after_index += next->shards[i].changed > next->index.changed;
    }
    bool index_came_last =
        after_index == 0 && !file_stamp_same_contents(&last->index, &next->index);
    bool all_followed = after_index == next->shard_count;
    return count_kept_shards(last, next) == 0 && (index_came_last || all_followed);
}

/* Whether the index is the newest file, or is the oldest with the shards following in their order.
 * Neither holds after a save that has replaced only the first shards of another. */
static bool has_times_of_one_save(const checkpoint *model) {
    int64_t indexed = model->index.stamp.modified;
    int64_t previous = indexed;
    bool index_is_newest = true;
    bool is_in_order = true;
    for (size_t i = 0; i < model->shard_count; i++) {
        int64_t modified = model->shards[i].file.stamp.modified;
        index_is_newest = index_is_newest && modified <= indexed;
        is_in_order = is_in_order && modified >= previous;
        previous = modified;
    }
    return index_is_newest || is_in_order;
}

/* As in the Hugging Face cache, whose files are downloaded in any order and never change. */
static bool has_only_links(const checkpoint *model) {
    struct stat facts;
    bool only_links = lstat(model->index.path, &facts) == 0 && S_ISLNK(facts.st_mode);
    for (size_t i = 0; only_links && i < model->shard_count; i++) {
        only_links = lstat(model->shards[i].file.path, &facts) == 0 && S_ISLNK(facts.st_mode);
    }
    return only_links;
}

static int64_t written_at(const returned_checkpoint *record) {
    int64_t latest = INT64_MIN;
    for (size_t i = 0; i < record->shard_count; i++) {
        latest = LARGER(latest, record->shards[i].changed);
    }
    return latest;
}

/* Renaming a folder updates its ctime but not its mtime. A writer renames one when it has
 * finished. */
static bool was_renamed_into_place(const watch *self, const returned_checkpoint *next) {
    const file_stamp *folder = &next->folder;
    return folder->changed > LARGER(folder->modified, self->started_at) &&
           folder->changed >= written_at(next);
}

/* Shards that are saved over others are each valid throughout, so only times show the end of the
 * save. A folder that was returned before is compared with what it held then. */
static bool is_one_save(const watch *self, const checkpoint *model,
                        const returned_checkpoint *next) {
    const returned_checkpoint *last = &self->last;
    if (next->shard_count == 1) {
        return true;
    }
    if (last->path && last->folder.inode == next->folder.inode &&
        last->folder_birth == next->folder_birth) {
        return has_same_shards(last, next) || has_replaced_all(last, next);
    }
    return has_times_of_one_save(model) || was_renamed_into_place(self, next) ||
           has_only_links(model);
}

/* The folder of an earlier step also changes when files beside its weights come or go, as while it
 * is being deleted. Only a trainer that went back to that step writes the weights again. */
static bool is_left_over(const returned_checkpoint *last, const watch_source *source,
                         const returned_checkpoint *next) {
    if (!last->path || source->step == WATCH_NO_STEP || written_at(next) > written_at(last)) {
        return false;
    }
    return source->step < last->version ||
           (source->step == last->version && !has_same_shards(last, next));
}

/* `record` is the caller's to record_destroy, after a failure too. */
static wsync_status open_complete(const watch *self, const watch_source *source, int64_t now,
                                  checkpoint **model, returned_checkpoint *record,
                                  wsync_error *reason) {
    TRY(checkpoint_open(source->path, model, reason));
    if ((*model)->may_have_writers && now - source->changed_at < WATCH_QUIET_UNKNOWN_WRITERS) {
        return error_set(reason, WSYNC_ERR_RESOURCE, "%s may still be open for writing",
                         source->path);
    }
    TRY(take_record(source, *model, record, reason));
    if (!is_one_save(self, *model, record)) {
        return error_set(reason, WSYNC_ERR_CORRUPT,
                         "%s may mix two saves: not every shard was written anew before its index; "
                         "if they do belong together, touch the shards and then %s",
                         source->path, (*model)->index.path);
    }
    return WSYNC_OK;
}

static void postpone(watch_source *source, int64_t now, const wsync_error *reason) {
    bool stuck = now - source->changed_at >= WARN_AFTER;
    if (!source->explained) {
        log_write(stuck ? WSYNC_LOG_WARNING : WSYNC_LOG_DEBUG, "not publishing yet: %s",
                  reason->message);
    }
    source->explained = stuck;
    source->try_at = now + (stuck ? SECOND : WATCH_QUIET);
}

/* Makes `record` the last one returned, and gives whether there is anything to publish. */
static bool accept_record(watch *self, const watch_source *source, returned_checkpoint record) {
    const returned_checkpoint *last = &self->last;
    bool repeat = last->path && has_same_shards(last, &record) &&
                  (source->step == WATCH_NO_STEP || source->step == last->version);
    bool wanted = !repeat || last->undelivered;
    if (repeat) {
        record.version = last->version;
        record.retry_delay = last->retry_delay;
    } else if (source->step != WATCH_NO_STEP) {
        record.version = source->step;
    } else {
        record.version = last->path ? (int64_t)((uint64_t)last->version + 1) : self->first_version;
    }
    for (size_t i = 0; i < self->sources.count; i++) {
        watch_source *other = &self->sources.items[i];
        other->pending = other->pending && watch_source_is_later(other, source);
    }
    record_destroy(&self->last);
    self->last = record;
    return wanted;
}

static watch_source *latest_due(const watch *self, int64_t now) {
    watch_source *latest = NULL;
    for (size_t i = 0; i < self->sources.count; i++) {
        watch_source *source = &self->sources.items[i];
        if (source->pending && now - source->changed_at >= WATCH_QUIET && now >= source->try_at &&
            (!latest || watch_source_is_later(source, latest))) {
            latest = source;
        }
    }
    return latest;
}

static checkpoint *try_source(watch *self, watch_source *source, int64_t now) {
    wsync_error reason = WSYNC_ERROR_INIT;
    checkpoint *model = NULL;
    returned_checkpoint record = {0};
    if (open_complete(self, source, now, &model, &record, &reason) != WSYNC_OK) {
        postpone(source, now, &reason);
        record_destroy(&record);
    } else if (watch_source_examine(source, now)) {
        /* It changed between the scan that found it quiet and its opening. */
        record_destroy(&record);
    } else if (is_left_over(&self->last, source, &record)) {
        source->pending = false;
        record_destroy(&record);
    } else if (accept_record(self, source, record)) {
        return model;
    }
    checkpoint_close(model);
    return NULL;
}

wsync_status watch_poll(watch *self, int64_t now, checkpoint **found, int64_t *version,
                        wsync_error *error) {
    *found = NULL;
    if (now < self->scan_at) {
        return WSYNC_OK;
    }
    int64_t started = clock_now();
    TRY(watch_sources_scan(&self->sources, self->path, now, error));
    /* Many subfolders on a slow file system are scanned less often. */
    self->scan_at = now + SMALLER(LARGER(SCAN_INTERVAL, 20 * (clock_now() - started)), WARN_AFTER);
    for (watch_source *source = latest_due(self, now); source && !*found;
         source = latest_due(self, now)) {
        *found = try_source(self, source, now);
    }
    if (*found) {
        *version = self->last.version;
    }
    return WSYNC_OK;
}

bool watch_is_stale(const watch *self) {
    const watch_source *source = watch_sources_find(&self->sources, self->last.path);
    return !source || source->signature != self->last.signature;
}

checkpoint *watch_reopen(watch *self, int64_t now, int64_t *version) {
    if (!self->last.path || self->last.undelivered || now < self->reopen_at ||
        watch_is_stale(self)) {
        return NULL;
    }
    checkpoint *model = NULL;
    returned_checkpoint record = {0};
    wsync_error reason = WSYNC_ERROR_INIT;
    const watch_source *source = watch_sources_find(&self->sources, self->last.path);
    if (open_complete(self, source, now, &model, &record, &reason) != WSYNC_OK ||
        !has_same_shards(&self->last, &record)) {
        checkpoint_close(model);
        model = NULL;
        self->reopen_at = now + WATCH_QUIET;
    }
    record_destroy(&record);
    *version = self->last.version;
    return model;
}

void watch_retry(watch *self, int64_t now) {
    self->last.undelivered = true;
    if (!watch_is_stale(self)) {
        watch_source *source = watch_sources_find(&self->sources, self->last.path);
        source->pending = true;
        source->try_at = now + self->last.retry_delay;
        self->last.retry_delay = SMALLER(2 * self->last.retry_delay, LONGEST_RETRY);
    }
}
