/* The first few of many tensors' names, for a message. */
#ifndef COMMON_TENSOR_NAME_SAMPLE_H
#define COMMON_TENSOR_NAME_SAMPLE_H

#include <stddef.h>

/* Starts zeroed, and borrows the names. */
typedef struct name_sample {
    size_t count;
    const char *first[3];
} name_sample;

void name_sample_add(name_sample *self, const char *name);

typedef struct name_sample_label {
    char text[440];
} name_sample_label;
/* "a, b, c and 5 more"; "" if there is none. */
name_sample_label name_sample_text(const name_sample *self);

#endif
