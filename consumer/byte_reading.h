/* What the program needs of a consumer beyond the public calls: reading an update a part at a time,
 * for sinks that must not hold a whole tensor, such as a file. */
#ifndef CONSUMER_BYTE_READING_H
#define CONSUMER_BYTE_READING_H

#include <weightsync/weightsync.h>

/* Takes `size` bytes, in host memory and valid until it returns, from `offset` of the row-major
 * tensor that wsync_update_tensor lists as number `tensor`. */
typedef wsync_status (*byte_sink)(void *context, size_t tensor, uint64_t offset, const void *bytes,
                                  size_t size, wsync_error *error);

/* Reads the update and leaves the commit to the caller. Every byte of every name arrives once,
 * tied names too; an empty tensor causes no call. Until the first chunk, nothing counts as
 * written. */
WSYNC_MUST_USE wsync_status update_read_bytes(wsync_update *update, byte_sink sink, void *context,
                                              wsync_error *error);

/* Tells the producer that slow work between the last byte and the commit is still advancing. */
void update_note_progress(wsync_update *update);

/* Whether the update ended before its first chunk, and its producer is still connected. */
bool update_is_withdrawn(const wsync_update *update);

/* Like wsync_update_commit, but calls `install` between the producer's grant and the confirmation,
 * so that the producer counts the commit only once it has taken effect. */
WSYNC_MUST_USE wsync_status update_commit_through(wsync_update *update,
                                                  wsync_status (*install)(void *context,
                                                                          wsync_error *error),
                                                  void *context, wsync_error *error);

#endif
