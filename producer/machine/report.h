/* What became of an update, as the caller's report and as the text of its failure. */
#ifndef PRODUCER_MACHINE_REPORT_H
#define PRODUCER_MACHINE_REPORT_H

#include "producer/machine/machine.h"

/* Whether a consumer with this outcome counts towards the quorum. */
static inline bool outcome_counts(wsync_outcome outcome) {
    return outcome == WSYNC_COMMITTED || outcome == WSYNC_STAGED;
}

static inline size_t report_counted(const wsync_report *report) {
    return report->committed + report->staged;
}

/* What one consumer was sent. */
typedef struct consumer_bytes {
    uint64_t peer_number;
    uint64_t consumer;
    uint64_t bytes;
    const char *why_full;  /* static text, if it could take deltas but got none; else NULL */
    uint64_t failed_ranks; /* those above 0 from which one of its transports has failed */
} consumer_bytes;

/* What only the driver knows of an update. */
typedef struct report_facts {
    wsync_report totals;        /* all but the consumers */
    const consumer_bytes *sent; /* a later item replaces an earlier one of the same peer */
    size_t sent_count;
    const char *endpoint;
} report_facts;

/* Once the machine is settled. Unless `failure` is one already, it becomes one if too few consumers
 * committed. Gives NULL if memory runs out. */
wsync_report *report_make(const producer_machine *machine, const report_facts *facts,
                          wsync_error *failure);

/* One allocation, with room for `most` consumers and none yet. NULL if memory runs out. */
wsync_report *report_create(const wsync_report *totals, size_t most);

typedef struct report_texts {
    span name;
    span reason;
    span passed_over;
    span why_full;
    span why_loader;
} report_texts;

/* The texts are copied, and take the place of those in `shown`. */
void report_add(wsync_report *self, wsync_consumer_report shown, report_texts texts);

#endif
