#include "common/base/progress_log.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/size_label.h"

progress_log progress_log_start(const char *verb, int64_t version, wsync_log_level level) {
    return (progress_log){
        .verb = verb, .version = version, .level = level, .logged_at = clock_now()};
}

void progress_log_note(progress_log *self, const wsync_progress *progress, int64_t now) {
    if (now - self->logged_at < PROGRESS_LOG_INTERVAL) {
        return;
    }
    double done = (double)progress->bytes_done;
    double total = (double)progress->bytes_total;
    char share[48] = "";
    if (total > 0) {
        snprintf(share, sizeof share, " of %s (%d%%)", size_label_of(total).text,
                 (int)(100 * done / total));
    }
    double moved = LARGER(done - (double)self->logged_bytes, 0);
    log_write(self->level, "%s version %" PRId64 ": %s%s, %s/s", self->verb, self->version,
              size_label_of(done).text, share,
              size_label_of(moved / clock_seconds(now - self->logged_at)).text);
    self->logged_at = now;
    self->logged_bytes = progress->bytes_done;
}
