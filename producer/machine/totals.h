/* What a producer's updates have added up to, for `weightsync status` and the metrics. */
#ifndef PRODUCER_MACHINE_TOTALS_H
#define PRODUCER_MACHINE_TOTALS_H

#include <weightsync/weightsync.h>

#include "common/protocol/status.h"

/* Starts zeroed, but for `updated_at`, which starts as the time at which the producer opened. */
typedef struct update_totals {
    status_totals counts; /* without the two members that totals_describe fills in */
    uint64_t syncs[STATUS_SYNC_BUCKETS];
    int64_t updated_at;
} update_totals;

typedef struct update_ending {
    const wsync_report *report; /* NULL if it was never offered */
    wsync_status status;
    bool is_own_failure; /* and not that too few consumers committed */
    bool is_unawaited;   /* its offer stood for whoever came, and no caller waited for them */
    bool serves_late;    /* a consumer that was busy will be offered the version again */
} update_ending;

void totals_add(update_totals *self, update_ending ended, int64_t now);
/* It points into `self`. */
status_totals totals_describe(const update_totals *self, int64_t now);

#endif
