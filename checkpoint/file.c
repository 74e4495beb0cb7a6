#include "checkpoint/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"

wsync_status file_read_at(int descriptor, void *into, size_t size, uint64_t offset,
                          wsync_error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t step = pread(descriptor, (char *)into + done, size - done, (off_t)(offset + done));
        if (step == 0) {
            return error_set(error, WSYNC_ERR_CORRUPT,
                             "the file shrank while it was being read: byte %" PRIu64 " is gone",
                             offset + done);
        }
        if (step < 0 && errno != EINTR) {
            return error_from_errno(error, "cannot read");
        }
        done += step > 0 ? (size_t)step : 0;
    }
    return WSYNC_OK;
}

wsync_status file_write_at(int descriptor, const void *bytes, size_t size, uint64_t offset,
                           wsync_error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t step =
            pwrite(descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (step < 0 && errno != EINTR) {
            return error_from_errno(error, "cannot write");
        }
        done += step > 0 ? (size_t)step : 0;
    }
    return WSYNC_OK;
}

/* Archives can give a file any date, so this may wrap. That is harmless, since such a time need
 * only compare equal to itself. */
static int64_t nanoseconds(int64_t seconds, int64_t fraction) {
    return (int64_t)((uint64_t)seconds * (uint64_t)SECOND + (uint64_t)fraction);
}

file_stamp file_stamp_of(const struct stat *facts) {
    return (file_stamp){
        .device = facts->st_dev,
        .inode = facts->st_ino,
        .size = (uint64_t)facts->st_size,
        .modified = nanoseconds(facts->st_mtim.tv_sec, facts->st_mtim.tv_nsec),
        .changed = nanoseconds(facts->st_ctim.tv_sec, facts->st_ctim.tv_nsec),
    };
}

bool file_stamp_same_contents(const file_stamp *a, const file_stamp *b) {
    return a->device == b->device && a->inode == b->inode && a->size == b->size &&
           a->modified == b->modified;
}

int64_t file_birth(const char *path) {
    struct statx facts;
    bool known =
        statx(AT_FDCWD, path, 0, STATX_BTIME, &facts) == 0 && (facts.stx_mask & STATX_BTIME);
    return known ? nanoseconds(facts.stx_btime.tv_sec, facts.stx_btime.tv_nsec) : 0;
}

char *file_path_join(const char *folder, const char *name) {
    size_t length = strlen(folder);
    const char *slash = length > 0 && folder[length - 1] == '/' ? "" : "/";
    char *path = NULL;
    return asprintf(&path, "%s%s%s", folder, slash, name) < 0 ? NULL : path;
}

char *file_path_folder(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? strndup(path, slash == path ? 1 : (size_t)(slash - path)) : strdup(".");
}
