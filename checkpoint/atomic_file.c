#include "checkpoint/atomic_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "checkpoint/file.h"
#include "common/base/identity.h"

enum {
    TEMP_ID_DIGITS = 16
};

typedef struct temp_prefix {
    char text[NAME_MAX + 1 - TEMP_ID_DIGITS];
} temp_prefix;

static temp_prefix prefix_of(const atomic_file *self) {
    temp_prefix prefix;
    snprintf(prefix.text, sizeof prefix.text, ".%.200s.weightsync-", basename(self->target));
    return prefix;
}

static wsync_status choose_temp_path(atomic_file *self, wsync_error *error) {
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%s%016" PRIx64, prefix_of(self).text, identity_random());
    self->temp_path = file_path_join(self->folder, name);
    return self->temp_path ? WSYNC_OK : error_no_memory(error);
}

static wsync_status give_name(atomic_file *self, wsync_error *error) {
    if (self->temp_path) {
        return WSYNC_OK;
    }
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", self->descriptor);
    TRY(choose_temp_path(self, error));
    if (linkat(AT_FDCWD, source, AT_FDCWD, self->temp_path, AT_SYMLINK_FOLLOW) != 0) {
        return error_from_errno(error, "cannot name the new file");
    }
    return WSYNC_OK;
}

static wsync_status check_target(const char *target, struct stat *facts, wsync_error *error) {
    if (stat(target, facts) != 0) {
        facts->st_mode = 0;
        return errno == ENOENT ? WSYNC_OK : error_from_errno(error, "cannot write there");
    }
    if (!S_ISREG(facts->st_mode)) {
        return error_set(error, WSYNC_ERR_RESOURCE, "it is %s; name a file to write",
                         S_ISDIR(facts->st_mode) ? "a folder" : "not a regular file");
    }
    return access(target, W_OK) == 0 ? WSYNC_OK : error_from_errno(error, "cannot write there");
}

wsync_status atomic_file_begin(atomic_file *self, wsync_error *error) {
    struct stat old;
    TRY(check_target(self->target, &old, error));
    mode_t mode = old.st_mode ? old.st_mode & ACCESSPERMS : DEFFILEMODE;
    if (self->anonymous) {
        self->descriptor = open(self->folder, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    } else {
        TRY(choose_temp_path(self, error));
        self->descriptor = open(self->temp_path, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
    }
    if (self->descriptor < 0 && errno == ENOENT) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "cannot create a file in %s, which does not exist; make that folder first",
                         self->folder);
    }
    if (self->descriptor < 0) {
        return error_from_errno(error, "cannot create a file in %s", self->folder);
    }
    /* Neither matters enough to fail on a file system that has no modes or no locks. */
    if (old.st_mode) {
        fchmod(self->descriptor, mode);
    }
    flock(self->descriptor, LOCK_EX | LOCK_NB);
    return WSYNC_OK;
}

void atomic_file_discard(atomic_file *self) {
    if (self->descriptor >= 0) {
        close(self->descriptor);
        self->descriptor = -1;
    }
    if (self->temp_path) {
        unlink(self->temp_path);
        free(self->temp_path);
        self->temp_path = NULL;
    }
}

wsync_status atomic_file_finish(atomic_file *self, wsync_error *error) {
    TRY(give_name(self, error));
    if (rename(self->temp_path, self->target) != 0) {
        return error_from_errno(error, "cannot move the new file into place");
    }
    free(self->temp_path);
    self->temp_path = NULL;
    atomic_file_discard(self);
    /* Makes the new name survive a power cut. Some file systems cannot, and need not. */
    int folder = open(self->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    return WSYNC_OK;
}

/* A temporary file is locked for as long as its writer lives. */
static void remove_abandoned_files(const atomic_file *self) {
    DIR *listing = opendir(self->folder);
    if (!listing) {
        return;
    }
    temp_prefix prefix = prefix_of(self);
    size_t length = strlen(prefix.text);
    for (struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        if (strncmp(entry->d_name, prefix.text, length) != 0 ||
            strlen(entry->d_name) != length + TEMP_ID_DIGITS) {
            continue;
        }
        int file = openat(dirfd(listing), entry->d_name, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
        if (file >= 0) {
            if (flock(file, LOCK_EX | LOCK_NB) == 0) {
                unlinkat(dirfd(listing), entry->d_name, 0);
            }
            close(file);
        }
    }
    closedir(listing);
}

static wsync_status try_creating(atomic_file *self, bool anonymous, wsync_error *error) {
    self->anonymous = anonymous;
    wsync_status status = atomic_file_begin(self, error);
    if (status == WSYNC_OK) {
        status = give_name(self, error);
    }
    atomic_file_discard(self);
    return status;
}

wsync_status atomic_file_init(atomic_file *self, const char *path, wsync_error *error) {
    struct stat old;
    *self = (atomic_file){.descriptor = -1};
    TRY(check_target(path, &old, error));
    if (*basename(path) == '\0') {
        return error_set(error, WSYNC_ERR_RESOURCE, "it is a folder; name a file to write");
    }
    struct stat link;
    bool is_link = lstat(path, &link) == 0 && S_ISLNK(link.st_mode);
    self->target = is_link ? realpath(path, NULL) : strdup(path);
    if (!self->target) {
        return error_from_errno(error, "cannot follow the link");
    }
    self->folder = file_path_folder(self->target);
    if (!self->folder) {
        return error_no_memory(error);
    }
    remove_abandoned_files(self);
    return try_creating(self, true, NULL) == WSYNC_OK ? WSYNC_OK : try_creating(self, false, error);
}

void atomic_file_destroy(atomic_file *self) {
    atomic_file_discard(self);
    free(self->target);
    free(self->folder);
}
