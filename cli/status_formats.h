/* The object of `weightsync status --json`, for people and for Prometheus. */
#ifndef CLI_STATUS_FORMATS_H
#define CLI_STATUS_FORMATS_H

#include <jansson.h>

void status_print_table(const json_t *report);
void status_print_metrics(const json_t *report);

#endif
