#ifndef CLI_TRIAL_MEDIAN_H
#define CLI_TRIAL_MEDIAN_H

#include <stddef.h>

/* Sorts the values. */
double median_of(double *values, size_t count);

#endif
