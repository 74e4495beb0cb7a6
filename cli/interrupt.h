/* Ctrl-C, SIGTERM and SIGHUP ask the command to stop; it does, at its next wait. Another signal, a
 * second or more later, ends the process at once. A forked child inherits all this. */
#ifndef CLI_INTERRUPT_H
#define CLI_INTERRUPT_H

#include <weightsync/types.h>

/* main calls this. */
void interrupt_install(void);

bool interrupt_requested(void);

/* Gives WSYNC_ERR_CANCELLED once a stop was asked for. */
WSYNC_MUST_USE wsync_status interrupt_check(wsync_error *error);

/* For wsync_settings_set_observer: cancels the waits of every handle opened with the settings. */
bool interrupt_observer(void *context, const wsync_progress *progress);

#endif
