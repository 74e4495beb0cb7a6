/* Memory and streams for child processes. Unlike the testbed's, these calls return their failures,
 * and host memory comes from the heap, so that all shared memory in a child process is the
 * library's. */
#ifndef TESTS_END_TO_END_HARNESS_PLACE_H
#define TESTS_END_TO_END_HARNESS_PLACE_H

#include "common/base/error.h"

wsync_status place_allocate(wsync_device device, uint64_t size, char **memory, wsync_error *error);
/* Takes NULL. */
void place_release(wsync_device device, char *memory);

/* The next `count` allocations on a GPU are made of the smallest pages, as in expandable segments,
 * and each crosses from one page to the next within its first kilobyte. */
void place_use_pages(size_t count);
/* For such an allocation: unmaps the page that holds byte `offset`, or all of them for -1. */
void place_give_back_pages(wsync_device device, const char *memory, int64_t offset);
/* Maps new pages wherever it has none. */
wsync_status place_restore_pages(wsync_device device, const char *memory, wsync_error *error);

/* Leaves *stream NULL on the host. */
wsync_status place_stream_create(wsync_device device, wsync_stream *stream, wsync_error *error);
void place_stream_destroy(wsync_device device, wsync_stream stream);
wsync_status place_finish(wsync_device device, wsync_stream stream, wsync_error *error);

/* The host sleeps instead. */
wsync_status place_queue_delay(wsync_device device, wsync_stream stream, int64_t duration,
                               wsync_error *error);
wsync_status place_queue_copy(wsync_device device, void *target, const void *source, uint64_t size,
                              wsync_stream stream, wsync_error *error);
/* Complete on return. It waits for no other stream's work. */
wsync_status place_copy_now(wsync_device device, void *target, const void *source, uint64_t size,
                            wsync_error *error);

#endif
