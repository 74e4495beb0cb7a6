/* What runs count, so that a test can tell that each path is reached. */
#ifndef TESTS_SIMULATION_PATHS_H
#define TESTS_SIMULATION_PATHS_H

#include <stdint.h>

#define FOR_PATHS(PATH)                                                                            \
    PATH(FAULTS)                                                                                   \
    PATH(PUBLISHES)                                                                                \
    PATH(COMMITS)                                                                                  \
    PATH(FAILED_UPDATES)                                                                           \
    PATH(COMMITS_AFTER_A_FALLBACK)                                                                 \
    PATH(FURTHER_ROUNDS)                                                                           \
    PATH(CATCH_UPS)                                                                                \
    PATH(CATCH_UPS_FROM_SEVERAL_RANKS)                                                             \
    PATH(CATCH_UPS_OVERTAKEN)                                                                      \
    PATH(CONSUMERS_CAUGHT_UP)                                                                      \
    PATH(REPLICA_RANKS_CAUGHT_UP)                                                                  \
    PATH(LATE_JOINERS_AFTER_THE_LAST_PUBLISH)                                                      \
    PATH(WITHDRAWALS)                                                                              \
    PATH(OFFERS_GIVEN_BACK)                                                                        \
    PATH(COMMITS_OF_WITHDRAWN_OFFERS)                                                              \
    PATH(SNAPSHOTS_SENT)                                                                           \
    PATH(SNAPSHOTS_SENT_FROM_SEVERAL_RANKS)                                                        \
    PATH(SNAPSHOTS_COPIED_TO_FRONT)                                                                \
    PATH(SNAPSHOT_COPIES_STOPPED)                                                                  \
    PATH(SNAPSHOTS_SUPERSEDED)                                                                     \
    PATH(SNAPSHOTS_SKIPPED)                                                                        \
    PATH(SNAPSHOT_WAITS_FOR_A_RANK)                                                                \
    PATH(SNAPSHOT_EXCHANGES_FAILED)                                                                \
    PATH(SPARES_FILLED)                                                                            \
    PATH(SPARES_LEFT_DIRTY)                                                                        \
    PATH(SPARE_WAITS_FOR_THE_ENGINE)                                                               \
    PATH(SPARE_WAITS_FOR_A_POLL)                                                                   \
    PATH(POLLS_REPEATED)                                                                           \
    PATH(POLLS_FAILED)                                                                             \
    PATH(ATOMIC_COMMITS_ALONE)                                                                     \
    PATH(ATOMIC_COMMITS_IN_REPLICAS)                                                               \
    PATH(ATOMIC_COMMITS_OF_PARTIAL_UPDATES)                                                        \
    PATH(ATOMIC_UPDATES_DECLINED)                                                                  \
    PATH(ATOMIC_ENGINES_LEFT_DIRTY)                                                                \
    PATH(ATOMIC_ENGINES_REPAIRED)

#define PATH_CONSTANT(name) name,
typedef enum counted_path {
    FOR_PATHS(PATH_CONSTANT) PATH_COUNT
} counted_path;

typedef struct tally {
    uint64_t reached[PATH_COUNT];
} tally;

#endif
