/* Whole reads and writes at an offset, and telling whether a file has changed. */
#ifndef CHECKPOINT_FILE_H
#define CHECKPOINT_FILE_H

#include <sys/stat.h>

#include "common/base/error.h"

/* A file that ends too soon is WSYNC_ERR_CORRUPT. The caller adds the path to the message. */
WSYNC_MUST_USE wsync_status file_read_at(int descriptor, void *into, size_t size, uint64_t offset,
                                         wsync_error *error);
WSYNC_MUST_USE wsync_status file_write_at(int descriptor, const void *bytes, size_t size,
                                          uint64_t offset, wsync_error *error);

/* Times are nanoseconds on the file system's clock. */
typedef struct file_stamp {
    uint64_t device;
    uint64_t inode;
    uint64_t size;
    int64_t modified; /* of the contents; copying tools carry it over */
    int64_t changed;  /* also by a rename, link or chmod; nothing can set it back */
} file_stamp;

file_stamp file_stamp_of(const struct stat *facts);

/* Whether both are of one file, with the same size and time of modification. */
bool file_stamp_same_contents(const file_stamp *a, const file_stamp *b);

/* When the file or folder was made; 0 if it is missing or its file system does not say. */
int64_t file_birth(const char *path);

/* "folder/name", to free; NULL when memory runs out. */
char *file_path_join(const char *folder, const char *name);
/* What comes before the last name of `path`, or ".". To free; NULL when memory runs out. */
char *file_path_folder(const char *path);

#endif
