/* A model of the collective group that a producer's ranks form, and an atomic replica's. A call
 * that gives GROUP_WAITING must be repeated, with the same arguments, at each later step. */
#ifndef TESTS_SIMULATION_GROUP_H
#define TESTS_SIMULATION_GROUP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MOST_MEMBERS = 3,
    MOST_GATHERED_BYTES = 512
};

typedef enum group_result {
    GROUP_WAITING,
    GROUP_DONE,
    GROUP_FAILED
} group_result;

/* One member's part in an all-gather. Members whose kinds differ fail. */
typedef struct gather {
    int kind;
    const void *own;
    size_t size;
    void *all;
} gather;

typedef struct member_state {
    bool has_joined; /* and has not seen the group fail */
    bool is_forming;
    bool is_gathering;
    uint64_t calls;
    /* Of its last two calls, since it can be one call ahead of another member. */
    int kinds[2];
    char sent[2][MOST_GATHERED_BYTES];
} member_state;

/* Starts zeroed but for its size. */
typedef struct simulated_group {
    size_t size;
    bool is_broken;
    member_state members[MOST_MEMBERS];
} simulated_group;

/* Joins a new group, unless the member is in one. With `gives_up` it fails in place of waiting. */
group_result simulated_group_form(simulated_group *self, size_t rank, bool gives_up);
/* As in the real group, a late member can finish one call that the others have given up on. */
group_result simulated_group_gather(simulated_group *self, size_t rank, gather call, bool gives_up);
/* The member fails or dies, and so breaks the group. */
void simulated_group_leave(simulated_group *self, size_t rank);

#endif
