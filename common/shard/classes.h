/* A manifest's entries, sorted into classes of one dtype, whole shape and region. */
#ifndef COMMON_SHARD_CLASSES_H
#define COMMON_SHARD_CLASSES_H

#include "common/tensor/manifest.h"

/* Classes are numbered as they first appear, so ranks that divide alike number them alike. */
typedef struct classes {
    uint32_t *of_entry;
    uint32_t *first_entry; /* of each class */
    size_t count;
} classes;

/* Destroy them whatever the result. */
WSYNC_MUST_USE wsync_status classes_find(classes *self, const manifest *held, wsync_error *error);
void classes_destroy(classes *self);

#endif
