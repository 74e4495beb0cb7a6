/* When tensors may travel unencrypted: where the user has said so, or if they stay on one host. */
#ifndef COMMON_CONTROL_TRUST_H
#define COMMON_CONTROL_TRUST_H

#include "common/base/identity.h"
#include "common/settings/settings.h"

/* What one end brings to that question. Zeroed, it allows nothing. */
typedef struct trust {
    bool names_transport;
    bool trusts_network;
    uint64_t network; /* its identity_of_network */
} trust;

static inline trust trust_of(const settings *values) {
    return (trust){values->transport != TRANSPORT_AUTO, values->security != SECURITY_CURVE,
                   identity_of_network()};
}

/* One end can name a transport for both, but it cannot trust the network for the other. */
static inline bool trust_allows_cleartext(trust a, trust b) {
    return a.names_transport || b.names_transport || (a.trusts_network && b.trusts_network);
}

#endif
