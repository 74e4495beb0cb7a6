/* What became of an update, as the caller's report and as the text of its failure. */
#ifndef PRODUCER_REPORT_H
#define PRODUCER_REPORT_H

#include "producer/producer.h"

/* Whether it is one of `consumers`. */
static inline bool outcome_counts(wsync_outcome outcome) {
    return outcome == WSYNC_COMMITTED || outcome == WSYNC_STAGED;
}

/* How many are. */
static inline size_t report_takers(const wsync_report *report) {
    return report->committed + report->staged;
}

/* With the lock held: notes what this rank has sent, in all and to each consumer. */
void report_count_bytes(wsync_producer *self);
/* With the lock held: fills in the update's report, and its failure if too few committed. */
void report_make(wsync_producer *self);

/* For the other ranks. There may be no report. */
WSYNC_MUST_USE wsync_status report_encode(const wsync_report *report, const wsync_error *outcome,
                                          blob *out, wsync_error *error);
WSYNC_MUST_USE wsync_status report_decode(span encoded, wsync_report **report, wsync_error *outcome,
                                          wsync_error *error);

/* One allocation, with room for `most` consumers and none yet. NULL if memory runs out. */
wsync_report *report_create(size_t most);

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
