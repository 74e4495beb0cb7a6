/* The doctor's tries between two hosts, each of which runs it. */
#ifndef CLI_DOCTOR_TWO_HOSTS_H
#define CLI_DOCTOR_TWO_HOSTS_H

#include "cli/doctor/pair.h"
#include "common/control/trust.h"

/* What a doctor tells the other of its host. */
typedef struct host_facts {
    uint64_t host; /* its identity_of_host */
    trust trust;
    bool has_ucx_over_tcp; /* which `auto` never takes */
    wsync_device device;
    uint64_t bytes; /* the producer's host decides these two */
    uint64_t seed;
} host_facts;

/* All but `device` and `bytes`. */
host_facts host_facts_of(const settings *values);

/* The doctor that `listens` has the producer. The two meet at `endpoint`, and the producers take
 * the next port. Both get the same findings, and `facts` of the producer's host and then the other.
 * Of `found`, the caller sets `bytes`. */
WSYNC_MUST_USE wsync_status two_hosts_try(const options *given, const char *endpoint, bool listens,
                                          wsync_device device, pair *found, host_facts facts[2],
                                          wsync_error *error);

#endif
