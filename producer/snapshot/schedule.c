#include "producer/snapshot/schedule.h"

snapshot_key schedule_next_key(snapshot_key last, int64_t version) {
    return version > last.highest ? (snapshot_key){version, 0, version}
                                  : (snapshot_key){last.highest, last.since + 1, version};
}

static int compare_keys(const snapshot_key *a, const snapshot_key *b) {
    if (a->highest != b->highest) {
        return a->highest < b->highest ? -1 : 1;
    }
    if (a->since != b->since) {
        return a->since < b->since ? -1 : 1;
    }
    return (a->version > b->version) - (a->version < b->version);
}

schedule_step schedule_decide(const snapshot_state *states, int32_t ranks, int32_t rank) {
    bool all_serve = true;
    bool is_passed = false;
    int32_t lacking = -1;
    for (int32_t other = 0; other < ranks; other++) {
        int order =
            states[other].has_job ? compare_keys(&states[other].key, &states[rank].key) : -1;
        all_serve = all_serve && states[other].serves;
        is_passed = is_passed || order > 0;
        lacking = order < 0 ? other : lacking;
    }
    schedule_action action = is_passed      ? SCHEDULE_SKIP
                             : lacking >= 0 ? SCHEDULE_WAIT
                                            : SCHEDULE_SEND;
    if (!states[rank].has_job) {
        action = all_serve && states[0].sees_consumer_behind ? SCHEDULE_CATCH_UP : SCHEDULE_IDLE;
    }
    /* After sending, the ranks must learn whether all can serve what they have sent. */
    bool sends = action == SCHEDULE_SEND || action == SCHEDULE_CATCH_UP;
    return (schedule_step){action, lacking, all_serve || sends, sends};
}
