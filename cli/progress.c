#include "cli/progress.h"

#include <stdio.h>

#include "cli/interrupt.h"
#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/size_label.h"

static void draw(const progress_bar *self, const wsync_progress *progress) {
    static const char full[] = "########################";
    const int width = (int)sizeof full - 1;
    double done = (double)progress->bytes_done;
    double total = (double)progress->bytes_total;
    double seconds = clock_seconds(clock_now() - self->moving_since);
    size_label rate = size_label_of(done / LARGER(seconds, 0.05));
    char line[160];
    if (total > 0) {
        snprintf(line, sizeof line, "%s [%-*.*s] %3.0f%% of %s, %s/s", self->moving, width,
                 (int)(width * done / total), full, 100 * done / total, size_label_of(total).text,
                 rate.text);
    } else {
        snprintf(line, sizeof line, "%s %s, %s/s", self->moving, size_label_of(done).text,
                 rate.text);
    }
    output_status(line);
}

bool progress_observer(void *context, const wsync_progress *progress) {
    progress_bar *self = context;
    if (progress->transferring) {
        self->moving_since = self->moving_since ? self->moving_since : clock_now();
        draw(self, progress);
    } else {
        self->moving_since = 0;
        output_status(self->waiting);
    }
    return !interrupt_requested();
}
