/* The child processes of a trial: the producer's ranks, and then the consumers.
 *
 * They are forked, so the parent must have no threads and must never initialise CUDA. */
#ifndef CLI_TRIAL_TRIAL_TEAM_H
#define CLI_TRIAL_TRIAL_TEAM_H

#include <sys/types.h>

#include "cli/trial/trial_peer.h"

enum {
    TEAM_MOST_PRODUCERS = 64,
    TEAM_MOST_CONSUMERS = 64
};

typedef struct team_member {
    char name[32];
    pid_t process;
    int socket;
    bool working;
    peer_answer answer; /* to its last order */
} team_member;

typedef struct team_plan {
    size_t producers;
    size_t consumers;
    bool is_replica; /* the consumers are the ranks of one */
} team_plan;

/* Starts zeroed. */
typedef struct team {
    team_plan plan;
    team_member *members;
    size_t count;
} team;

/* Stop the team on failure too. */
WSYNC_MUST_USE wsync_status team_start(team *self, wsync_settings *producer,
                                       wsync_settings *consumer, team_plan plan,
                                       wsync_error *error);
/* Asks the children to end, and kills those that do not. */
void team_stop(team *self);

/* Gives the order to the members from `first` up to, but not including, `end`. */
void team_order(team *self, size_t first, size_t end, const peer_order *order);

/* Sleeps until every order is answered, or until the first failure, whose message names the
 * peer. */
WSYNC_MUST_USE wsync_status team_wait(team *self, wsync_error *error);

#endif
