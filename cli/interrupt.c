#include "cli/interrupt.h"

#include <signal.h>
#include <stdatomic.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"

static _Atomic int64_t first_request; /* when it came; 0 for never */

/* Launchers often signal both a process and its group, so a prompt repeat is the same request. */
static void on_signal(int number) {
    int64_t now = clock_now();
    int64_t first = 0;
    if (!atomic_compare_exchange_strong(&first_request, &first, now) && now - first >= SECOND) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

void interrupt_install(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction inherited;
        sigaction(numbers[i], NULL, &inherited);
        bool under_nohup = numbers[i] == SIGHUP && inherited.sa_handler == SIG_IGN;
        if (!under_nohup) {
            sigaction(numbers[i], &action, NULL);
        }
    }
    /* These become failed writes, which are reported and cleaned up after. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

bool interrupt_requested(void) {
    return atomic_load(&first_request) != 0;
}

wsync_status interrupt_check(wsync_error *error) {
    return interrupt_requested() ? error_set(error, WSYNC_ERR_CANCELLED, "interrupted") : WSYNC_OK;
}

bool interrupt_observer(void *context, const wsync_progress *progress) {
    (void)context;
    (void)progress;
    return !interrupt_requested();
}
