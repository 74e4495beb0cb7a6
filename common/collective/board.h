/* Rounds in shared memory.
 *
 * Each rank has two slots and uses them in turn. It fills one, posts the round's number beside it,
 * and waits for everyone's. Passing a round shows that all have finished with the slots of the one
 * before, so those can be filled again. Every kind of call shares the one count of rounds. */
#ifndef COMMON_COLLECTIVE_BOARD_H
#define COMMON_COLLECTIVE_BOARD_H

#include "common/collective/call.h"
#include "common/collective/link.h"
#include "common/collective/shared_buffer.h"

enum {
    BOARD_LINE_BYTES = 64,
    BOARD_SLOT_BYTES = 256 << 10
};

/* Starts zeroed. */
typedef struct board {
    shared_buffer memory;
    group_link *link;
    uint32_t round; /* the last that this rank posted */
    bool crowded;   /* the ranks outnumber the processors that they may use */
} board;

/* Rank 0 creates it, and the others open its ticket. Once all have, each starts it. */
WSYNC_MUST_USE wsync_status board_create(board *self, group_link *link, blob *ticket,
                                         wsync_error *error);
WSYNC_MUST_USE wsync_status board_open(board *self, group_link *link, span ticket,
                                       wsync_error *error);
void board_start(board *self);
void board_close(board *self);

char *board_outgoing(const board *self);

/* Sets slots[rank] for every rank. */
WSYNC_MUST_USE wsync_status board_meet(board *self, const group_call *call, char **slots,
                                       wsync_error *error);

#endif
