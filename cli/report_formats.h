/* An update's report on standard output. */
#ifndef CLI_REPORT_FORMATS_H
#define CLI_REPORT_FORMATS_H

#include <weightsync/weightsync.h>

#include "cli/output.h"

/* Prints the object `head`, which it releases, with the report's sizes, times and consumers. */
WSYNC_MUST_USE wsync_status report_print_json(const wsync_report *report, json_t *head,
                                              wsync_error *error);
void report_print_text(const wsync_report *report);

#endif
