#include "checkpoint/checkpoint_file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

/* Twice the longest tick of the clock that stamps files. */
#define STAMP_RESOLUTION (20 * MILLISECOND)

/* A write in the same tick as the last one leaves the stamp as it was. Reading only after that tick
 * means that every write is either wholly seen or detected. */
static void wait_for_next_tick(const file_stamp *stamp) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t age = now.tv_sec * SECOND + now.tv_nsec - stamp->changed;
    if (age >= 0 && age < STAMP_RESOLUTION) {
        clock_sleep(STAMP_RESOLUTION - age);
    }
}

static wsync_status adopt(checkpoint_file *file, const char *path, int descriptor,
                          wsync_error *error) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0) {
        return error_from_errno(error, "cannot examine %s", path);
    }
    if (!S_ISREG(facts.st_mode)) {
        return error_set(error, WSYNC_ERR_RESOURCE, "%s is not a regular file", path);
    }
    *file = (checkpoint_file){strdup(path), descriptor, file_stamp_of(&facts)};
    wait_for_next_tick(&file->stamp);
    return file->path ? WSYNC_OK : error_no_memory(error);
}

wsync_status checkpoint_file_open(checkpoint_file *file, const char *path, wsync_error *error) {
    /* Without O_NONBLOCK, opening a named pipe would wait for its writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        int cause = errno;
        struct stat link;
        bool dangling = cause == ENOENT && lstat(path, &link) == 0;
        errno = cause;
        return error_from_errno(error, "cannot open %s%s", dangling ? "the target of " : "", path);
    }
    wsync_status status = adopt(file, path, descriptor, error);
    if (status != WSYNC_OK) {
        close(descriptor);
    }
    return status;
}

void checkpoint_file_close(checkpoint_file *file) {
    if (file->path) {
        close(file->descriptor);
        free(file->path);
    }
    *file = (checkpoint_file){0};
}

static wsync_status compare(const checkpoint_file *file, const struct stat *facts,
                            wsync_error *error) {
    file_stamp now = file_stamp_of(facts);
    const file_stamp *then = &file->stamp;
    if (file_stamp_same_contents(&now, then) && now.changed == then->changed) {
        return WSYNC_OK;
    }
    bool other = now.device != then->device || now.inode != then->inode;
    const char *how = other                   ? "was replaced"
                      : facts->st_nlink == 0  ? "was replaced or removed"
                      : now.size < then->size ? "shrank"
                                              : "changed";
    return error_set(error, WSYNC_ERR_CORRUPT, "%s %s while it was being read", file->path, how);
}

static wsync_status check_contents(const checkpoint_file *file, wsync_error *error) {
    struct stat facts;
    if (fstat(file->descriptor, &facts) != 0) {
        return error_from_errno(error, "cannot examine %s", file->path);
    }
    return compare(file, &facts, error);
}

wsync_status checkpoint_file_read(const checkpoint_file *file, void *into, size_t size,
                                  uint64_t offset, wsync_error *error) {
    wsync_status status = file_read_at(file->descriptor, into, size, offset, error);
    TRY(check_contents(file, error));
    if (status != WSYNC_OK) {
        error_add_context(error, "%s", file->path);
    }
    return status;
}

wsync_status checkpoint_file_confirm(const checkpoint_file *file, wsync_error *error) {
    /* Opening, unlike stat, makes a network file system ask its server. */
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat facts;
    wsync_status status =
        descriptor >= 0 && fstat(descriptor, &facts) == 0
            ? compare(file, &facts, error)
            : error_from_errno(error, "%s went away while it was being read", file->path);
    if (descriptor >= 0) {
        close(descriptor);
    }
    return status;
}

/* NFS and SMB refuse leases for reasons of their own, with the error that elsewhere means a
 * writer. */
static bool leases_need_a_server(int descriptor) {
    static const uint32_t nfs_and_smb[] = {0x6969, 0xff534d42, 0xfe534d42};
    struct statfs system;
    bool found = fstatfs(descriptor, &system) != 0;
    for (size_t i = 0; !found && i < COUNT_OF(nfs_and_smb); i++) {
        found = (uint32_t)system.f_type == nfs_and_smb[i];
    }
    return found;
}

/* Linux grants a read lease only on a file that nobody has open for writing. */
file_writers checkpoint_file_writers(const checkpoint_file *file) {
    /* A writer that arrives during the lease signals us. SIGURG is ignored; SIGIO would kill. */
    if (leases_need_a_server(file->descriptor) || fcntl(file->descriptor, F_SETSIG, SIGURG) != 0) {
        return WRITERS_UNKNOWN;
    }
    if (fcntl(file->descriptor, F_SETLEASE, F_RDLCK) != 0) {
        return errno == EAGAIN ? WRITERS_SOME : WRITERS_UNKNOWN;
    }
    fcntl(file->descriptor, F_SETLEASE, F_UNLCK);
    return WRITERS_NONE;
}

bool checkpoint_file_looks_unfilled(const checkpoint_file *file) {
    if (file->stamp.changed != file->stamp.modified || file->stamp.size == 0) {
        return false;
    }
    uint64_t size = file->stamp.size;
    if (lseek(file->descriptor, (off_t)size - 1, SEEK_DATA) < 0 && errno == ENXIO) {
        return true;
    }
    /* Not every file system shows its holes. */
    static const char zeros[4096];
    char end[sizeof zeros];
    struct stat facts;
    return fstat(file->descriptor, &facts) == 0 && (uint64_t)facts.st_blocks * S_BLKSIZE < size &&
           size >= sizeof end &&
           file_read_at(file->descriptor, end, sizeof end, size - sizeof end, NULL) == WSYNC_OK &&
           memcmp(end, zeros, sizeof end) == 0;
}
