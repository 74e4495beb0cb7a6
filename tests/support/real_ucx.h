/* UCX for tests. It runs over TCP, in a network namespace of the test's own, unless
 * TEST_RDMA_CARD=1 says that the machine has a card, as the guest of `make test-rdma` has.
 * The library is the one that scripts/test-ucx.sh installs, unless WEIGHTSYNC_UCX_LIBRARY names
 * another. WEIGHTSYNC_UCX_TRANSPORTS applies too. */
#ifndef TESTS_SUPPORT_REAL_UCX_H
#define TESTS_SUPPORT_REAL_UCX_H

#include <stdbool.h>

bool real_ucx_has_card(void);
/* If not, it says that tests are skipped. */
bool real_ucx_is_installed(void);
/* In a test's own process, before it starts threads. */
void real_ucx_enter(void);

#endif
