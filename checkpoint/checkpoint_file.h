/* One open file of a checkpoint, and the proof that it has not changed. Messages name the file. */
#ifndef CHECKPOINT_CHECKPOINT_FILE_H
#define CHECKPOINT_CHECKPOINT_FILE_H

#include "checkpoint/file.h"

/* Starts zeroed. */
typedef struct checkpoint_file {
    char *path; /* NULL unless it is open */
    int descriptor;
    file_stamp stamp; /* as it was opened */
} checkpoint_file;

WSYNC_MUST_USE wsync_status checkpoint_file_open(checkpoint_file *file, const char *path,
                                                 wsync_error *error);
void checkpoint_file_close(checkpoint_file *file);

/* Fails if the file has changed by the time that the bytes are read. Any thread. */
WSYNC_MUST_USE wsync_status checkpoint_file_read(const checkpoint_file *file, void *into,
                                                 size_t size, uint64_t offset, wsync_error *error);

/* Fails if the file has changed, or its path has come to name another. */
WSYNC_MUST_USE wsync_status checkpoint_file_confirm(const checkpoint_file *file,
                                                    wsync_error *error);

typedef enum file_writers {
    WRITERS_NONE,
    WRITERS_UNKNOWN, /* another user's file, or one on a network file system */
    WRITERS_SOME
} file_writers;

/* Whether any process has the file open, or mapped, for writing. */
file_writers checkpoint_file_writers(const checkpoint_file *file);

/* Whether its end looks as if the size was set and the bytes never written: zeros that take no
 * room, in a file that has not been renamed or given a mode since its last write. */
bool checkpoint_file_looks_unfilled(const checkpoint_file *file);

#endif
