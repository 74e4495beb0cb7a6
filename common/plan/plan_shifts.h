/* The part of planning that is for copies with several offsets. Their boxes are planned for the
 * first offset, and a launch shifts them to another. Boxes with the same offsets and strides shift
 * alike, so a plan has few shifts. Only plan.c calls it. */
#ifndef COMMON_PLAN_PLAN_SHIFTS_H
#define COMMON_PLAN_PLAN_SHIFTS_H

#include "common/plan/plan_copy.h"

/* Starts zeroed. */
typedef struct plan_shifts {
    /* For each rule, a shift for each offset. So the launch for offset n starts at shift n. */
    copy_shift *all;
    struct shift_rule *rules;
    uint32_t *latest; /* by the number of the offsets: 1 + their last rule, or 0 */
    size_t count, rule_count, latest_count;
    size_t capacity, rule_capacity, latest_capacity;
} plan_shifts;

/* Sets the `shift` of the copy's box, whose target has elements of `target_size` bytes. False if
 * memory runs out. */
bool plan_shifts_assign(plan_shifts *self, const plan_copy *copy, uint64_t target_size,
                        copy_box *box);

/* Adds them to a table that has boxes. False if memory runs out. */
bool plan_shifts_write(const plan_shifts *self, copy_table *table);

/* Empties it and keeps its memory. */
void plan_shifts_clear(plan_shifts *self);
void plan_shifts_destroy(plan_shifts *self);

#endif
