/* The doctor's tries within this host. */
#ifndef CLI_DOCTOR_THIS_HOST_H
#define CLI_DOCTOR_THIS_HOST_H

#include "cli/doctor/pair.h"

/* Tries every transport between two processes on `device`. Of `found`, the caller sets `bytes`. */
WSYNC_MUST_USE wsync_status this_host_try(const options *given, wsync_device device, int gpus,
                                          pair *found, wsync_error *error);

/* Two cards. In a masked pair, each process sees only its own, as under Ray. */
typedef struct card_pair {
    int producer;
    int consumer;
    bool is_masked;
    finding findings[TRANSPORT_COUNT];
} card_pair;

/* Tries the transports that can use GPU memory between every two cards: one way with masks, and the
 * other way without. `found` has room for gpus * (gpus - 1). */
WSYNC_MUST_USE wsync_status this_host_try_cards(const options *given, int gpus, uint64_t bytes,
                                                card_pair *found, wsync_error *error);

#endif
