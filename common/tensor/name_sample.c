#include "common/tensor/name_sample.h"

#include <stdio.h>

#include "common/base/memory.h"

void name_sample_add(name_sample *self, const char *name) {
    if (self->count < COUNT_OF(self->first)) {
        self->first[self->count] = name;
    }
    self->count++;
}

name_sample_label name_sample_text(const name_sample *self) {
    name_sample_label label = {""};
    size_t shown = SMALLER(self->count, COUNT_OF(self->first));
    size_t used = 0;
    for (size_t i = 0; i < shown; i++) {
        used += (size_t)snprintf(label.text + used, sizeof(label.text) - used, "%s%.128s",
                                 i > 0 ? ", " : "", self->first[i]);
    }
    if (self->count > shown) {
        (void)snprintf(label.text + used, sizeof(label.text) - used, " and %zu more",
                       self->count - shown);
    }
    return label;
}
