/* A file that is written as a temporary file, and then replaces another in one step. Where the file
 * system allows, it has no name until then, so not even SIGKILL leaves part of it behind. The
 * caller adds the path to messages. */
#ifndef CHECKPOINT_ATOMIC_FILE_H
#define CHECKPOINT_ATOMIC_FILE_H

#include "common/base/error.h"

typedef struct atomic_file {
    char *target;    /* with symbolic links followed */
    char *folder;    /* the target's */
    bool anonymous;  /* whether the folder allows a file with no name */
    int descriptor;  /* of the temporary file; -1 if there is none */
    char *temp_path; /* its path; NULL while it has none */
} atomic_file;

/* Proves that `path` can be replaced, and removes any temporary files of it that killed processes
 * left. Destroy `self` after a failure too. */
WSYNC_MUST_USE wsync_status atomic_file_init(atomic_file *self, const char *path,
                                             wsync_error *error);
void atomic_file_destroy(atomic_file *self);

/* Starts an empty temporary file, with the permissions of the target if that exists. */
WSYNC_MUST_USE wsync_status atomic_file_begin(atomic_file *self, wsync_error *error);
/* Puts the temporary file, which the caller has flushed, in the target's place. */
WSYNC_MUST_USE wsync_status atomic_file_finish(atomic_file *self, wsync_error *error);
/* Does nothing if there is no temporary file. */
void atomic_file_discard(atomic_file *self);

#endif
