/* What the doctor has found, as JSON and as text. */
#ifndef CLI_DOCTOR_FINDINGS_H
#define CLI_DOCTOR_FINDINGS_H

#include "cli/doctor/this_host.h"

typedef struct findings {
    pair first; /* between two processes of this host, or between the hosts */
    bool is_between_hosts;
    transport_kind choice;  /* of `auto` for that pair; TRANSPORT_AUTO if nothing works */
    transport_kind trusted; /* the same with security = trusted-network */
    card_pair *cards;
    size_t card_pair_count;
} findings;

/* It initialises CUDA, to name the GPUs. */
WSYNC_MUST_USE wsync_status findings_print(const findings *self, bool as_json, wsync_error *error);

#endif
