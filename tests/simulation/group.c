#include "tests/simulation/group.h"

#include <string.h>

void simulated_group_leave(simulated_group *self, size_t rank) {
    member_state *own = &self->members[rank];
    self->is_broken |= own->has_joined;
    own->has_joined = own->is_forming = own->is_gathering = false;
}

group_result simulated_group_form(simulated_group *self, size_t rank, bool gives_up) {
    member_state *own = &self->members[rank];
    if (own->has_joined) {
        return GROUP_DONE;
    }
    own->is_forming = true;
    for (size_t i = 0; i < self->size; i++) {
        if (!self->members[i].is_forming) {
            own->is_forming = !gives_up;
            return gives_up ? GROUP_FAILED : GROUP_WAITING;
        }
    }
    self->is_broken = false;
    for (member_state *each = self->members; each < self->members + self->size; each++) {
        each->has_joined = true;
        each->is_forming = false;
        each->calls = 0;
    }
    return GROUP_DONE;
}

group_result simulated_group_gather(simulated_group *self, size_t rank, gather call,
                                    bool gives_up) {
    member_state *own = &self->members[rank];
    if (!own->has_joined) {
        return GROUP_FAILED;
    }
    if (!own->is_gathering) {
        own->is_gathering = true;
        own->kinds[++own->calls % 2] = call.kind;
        memcpy(own->sent[own->calls % 2], call.own, call.size);
    }
    size_t side = own->calls % 2;
    for (const member_state *each = self->members; each < self->members + self->size; each++) {
        bool has_come = each->calls >= own->calls;
        if (!has_come && !self->is_broken && !gives_up) {
            return GROUP_WAITING;
        }
        if (!has_come || each->kinds[side] != call.kind) {
            simulated_group_leave(self, rank);
            return GROUP_FAILED;
        }
    }
    for (size_t i = 0; i < self->size; i++) {
        memcpy((char *)call.all + i * call.size, self->members[i].sent[side], call.size);
    }
    own->is_gathering = false;
    return GROUP_DONE;
}
