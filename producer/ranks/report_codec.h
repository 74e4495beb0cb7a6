/* A report on its way from rank 0 to the others: one map for itself, and one for each consumer. */
#ifndef PRODUCER_RANKS_REPORT_CODEC_H
#define PRODUCER_RANKS_REPORT_CODEC_H

#include "producer/machine/report.h"

/* There may be no report. */
WSYNC_MUST_USE wsync_status report_encode(const wsync_report *report, const wsync_error *outcome,
                                          blob *out, wsync_error *error);
WSYNC_MUST_USE wsync_status report_decode(span encoded, wsync_report **report, wsync_error *outcome,
                                          wsync_error *error);

#endif
