/* Logs how far a long transfer has come. One that ends within the interval logs nothing. */
#ifndef COMMON_BASE_PROGRESS_LOG_H
#define COMMON_BASE_PROGRESS_LOG_H

#include "common/base/clock.h"
#include "common/base/error.h"

#define PROGRESS_LOG_INTERVAL (5 * SECOND)

typedef struct progress_log {
    const char *verb;
    int64_t version;
    wsync_log_level level;
    /* At the last line, or at the start. */
    int64_t logged_at;
    uint64_t logged_bytes;
} progress_log;

/* For a transfer that starts now. `verb` is a literal, such as "sending". */
progress_log progress_log_start(const char *verb, int64_t version, wsync_log_level level);

/* Logs a line if one is due. Its rate is that since the last line. */
void progress_log_note(progress_log *self, const wsync_progress *progress, int64_t now);

#endif
