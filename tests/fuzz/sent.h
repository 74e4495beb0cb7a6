/* The channel of a state machine that is being fuzzed. */
#ifndef TESTS_FUZZ_SENT_H
#define TESTS_FUZZ_SENT_H

#include "common/control/channel_types.h"
#include "common/protocol/message.h"
#include "tests/fuzz/target.h"

/* Whatever a machine says must itself be a message. */
static inline channel_result check_sent(void *context, channel_peer to, const message *sent) {
    (void)context, (void)to;
    blob encoded = {0};
    message decoded;
    REQUIRE(message_encode(sent, &encoded, NULL) == WSYNC_OK);
    REQUIRE(message_decode(&decoded, blob_span(&encoded), NULL) == WSYNC_OK);
    blob_destroy(&encoded);
    return CHANNEL_SENT;
}

#endif
