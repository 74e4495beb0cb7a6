#include "tests/support/real_ucx.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/isolation.h"
#include "tests/support/suite.h"

bool real_ucx_has_card(void) {
    return suite_number("TEST_RDMA_CARD", 0) != 0;
}

static const char *library(void) {
    const char *named = getenv("WEIGHTSYNC_UCX_LIBRARY");
    return named != NULL ? named : SOURCE_DIR "/.ucx/wheel/libucx/lib/libucp.so.0";
}

bool real_ucx_is_installed(void) {
    static bool has_told;
    bool is_installed = access(library(), R_OK) == 0;
    if (!is_installed && !has_told) {
        printf("skipped: rdma needs UCX, which scripts/test-ucx.sh installs\n");
        has_told = true;
    }
    return is_installed;
}

void real_ucx_enter(void) {
    setenv("WEIGHTSYNC_UCX_LIBRARY", library(), 0);
    if (real_ucx_has_card()) {
        return;
    }
    /* Where namespaces are not allowed, UCX still listens only on loopback. */
    (void)isolation_enter_network("127.0.0.2");
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("WEIGHTSYNC_UCX_TRANSPORTS", "tcp", 0);
}
