/* Which holder of each cell sends it, decided for a whole pattern of wants at a time.
 *
 * A series is wants of one pattern that get the same parts from the same ranks. Without replicas, a
 * pattern is one series. With them, its wants are dealt out to a series for each replica. */
#ifndef COMMON_SHARD_HOLDER_CHOICE_H
#define COMMON_SHARD_HOLDER_CHOICE_H

#include "common/shard/partition.h"
#include "common/shard/want_patterns.h"

/* From all ranks; one rank gives at most WSYNC_MAX_TENSORS. */
#define HOLDER_CHOICE_MAX_PIECES (1 << 25)

/* A piece of each want of a series. */
typedef struct series_part {
    uint32_t series;
    cell_holder holder;
    int ndim;
    size_t dims; /* its offset and then its shape */
} series_part;

typedef struct series_want {
    uint32_t series;
    uint32_t want;
} series_want;

typedef struct holder_choice {
    series_part *parts; /* in the order of their series */
    series_want *wants; /* a want is in several series if its parts are dealt out apart */
    int64_t *dims;
    size_t series_count, part_count, want_count, dim_count;
    size_t part_capacity, want_capacity, dim_capacity;
} holder_choice;

/* `distances` are as for source_choice_build. Destroy it whatever the result. */
WSYNC_MUST_USE wsync_status holder_choice_build(holder_choice *self, const want_patterns *patterns,
                                                const uint8_t *distances, wsync_error *error);
void holder_choice_destroy(holder_choice *self);

static inline region holder_choice_region(const holder_choice *self, size_t part) {
    const series_part *own = &self->parts[part];
    return (region){own->ndim, self->dims + own->dims, self->dims + own->dims + own->ndim};
}

#endif
