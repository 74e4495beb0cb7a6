#include "common/plan/plan_shifts.h"

#include <stdlib.h>

/* The search for a rule is cut short, so that very many different strides cost no more for each. */
#define MOST_COMPARED 16

typedef struct shift_rule {
    uint32_t first_shift;
    uint32_t earlier;                 /* 1 + the previous rule for the same offsets, or 0 */
    copy_shift steps[WSYNC_MAX_DIMS]; /* for one index along each axis */
} shift_rule;

static bool reserve_latest(plan_shifts *self, uint32_t number) {
    if (!array_reserve(&self->latest, &self->latest_capacity, (size_t)number + 1,
                       sizeof(*self->latest))) {
        return false;
    }
    while (self->latest_count <= number) {
        self->latest[self->latest_count++] = 0;
    }
    return true;
}

static const shift_rule *find_rule(const plan_shifts *self, uint32_t number,
                                   const copy_shift *steps, size_t ndim) {
    uint32_t known = self->latest[number];
    for (int compared = 0; known != 0 && compared < MOST_COMPARED; compared++) {
        const shift_rule *rule = &self->rules[known - 1];
        if (memcmp(rule->steps, steps, ndim * sizeof(*steps)) == 0) {
            return rule;
        }
        known = rule->earlier;
    }
    return NULL;
}

static const shift_rule *add_rule(plan_shifts *self, plan_offsets offsets, const copy_shift *steps,
                                  size_t ndim) {
    if (self->count + offsets.count > INT32_MAX ||
        !array_reserve(&self->rules, &self->rule_capacity, self->rule_count + 1,
                       sizeof(shift_rule)) ||
        !array_reserve(&self->all, &self->capacity, self->count + offsets.count,
                       sizeof(copy_shift))) {
        return NULL;
    }
    shift_rule *rule = &self->rules[self->rule_count++];
    *rule =
        (shift_rule){.first_shift = (uint32_t)self->count, .earlier = self->latest[offsets.number]};
    memcpy(rule->steps, steps, ndim * sizeof(*steps));
    self->latest[offsets.number] = (uint32_t)self->rule_count;
    for (size_t i = 0; i < offsets.count; i++) {
        copy_shift shift = {0, 0};
        for (size_t axis = 0; axis < ndim; axis++) {
            uint64_t distance = (uint64_t)(offsets.all[i * ndim + axis] - offsets.all[axis]);
            shift.target += distance * steps[axis].target;
            shift.position += distance * steps[axis].position;
        }
        self->all[self->count++] = shift;
    }
    return rule;
}

bool plan_shifts_assign(plan_shifts *self, const plan_copy *copy, uint64_t target_size,
                        copy_box *box) {
    size_t ndim = (size_t)copy->tensors->entries[copy->tensor].ndim;
    copy_shift steps[WSYNC_MAX_DIMS];
    for (size_t axis = 0; axis < ndim; axis++) {
        steps[axis] = (copy_shift){(uint64_t)box->target_strides[axis] * target_size,
                                   (uint64_t)box->position_strides[axis]};
    }
    if (!reserve_latest(self, copy->offsets.number)) {
        return false;
    }
    const shift_rule *rule = find_rule(self, copy->offsets.number, steps, ndim);
    rule = rule != NULL ? rule : add_rule(self, copy->offsets, steps, ndim);
    box->shift = rule != NULL ? rule->first_shift + 1 : 0;
    return rule != NULL;
}

bool plan_shifts_write(const plan_shifts *self, copy_table *table) {
    return self->count == 0 || table->size == 0 ||
           copy_table_add_shifts(table, self->all, self->count);
}

void plan_shifts_clear(plan_shifts *self) {
    self->count = self->rule_count = self->latest_count = 0;
}

void plan_shifts_destroy(plan_shifts *self) {
    free(self->all);
    free(self->rules);
    free(self->latest);
    *self = (plan_shifts){0};
}
