/* Many independent calls that each wait in the kernel, spread over a few threads. */
#ifndef COMMON_BASE_PARALLEL_H
#define COMMON_BASE_PARALLEL_H

#include <stddef.h>

#include "common/base/error.h"

typedef wsync_status parallel_call(void *context, size_t index, wsync_error *error);

/* Makes the call for each index below `count`, until one fails, and gives that failure. Index 0
 * comes first, alone and on the caller's thread. So do all the others, if they are few or no thread
 * starts. */
WSYNC_MUST_USE wsync_status parallel_for_each(size_t count, parallel_call *call, void *context,
                                              wsync_error *error);

#endif
