/* The process's supply of file descriptors. */
#ifndef COMMON_BASE_DESCRIPTORS_H
#define COMMON_BASE_DESCRIPTORS_H

#include "common/base/error.h"

enum {
    DESCRIPTORS_MOST_CHECKED = 64
};

/* Fails unless this many could be opened now. */
WSYNC_MUST_USE wsync_status descriptors_check(int count, wsync_error *error);

/* What to add to the text of an errno: the remedy if descriptors have run out, and otherwise "". */
const char *descriptors_remedy(int cause);

#endif
