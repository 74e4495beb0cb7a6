/* Receives each version once, and serves it to consumers of its own. A thread does all the work.
 * After relay_start, any thread may make any call but the close. */
#ifndef RELAY_RELAY_H
#define RELAY_RELAY_H

#include <weightsync/weightsync.h>

typedef struct relay relay;

/* It does nothing until it is started. */
WSYNC_MUST_USE wsync_status relay_create(relay **self, wsync_error *error);
/* Binds the downstream endpoint, and connects upstream in the background. It changes the settings
 * that a relay cannot follow, and the observers. After a failure it can only be closed. */
WSYNC_MUST_USE wsync_status relay_start(relay *self, wsync_settings *upstream,
                                        wsync_settings *downstream, wsync_error *error);
/* Aborts the updates under way, and tells both sides. Takes NULL. */
void relay_close(relay *self);

/* Makes it stop, without waiting for that. */
void relay_cancel(relay *self);
/* Fails once it has stopped: after a cancel, or for a reason that waiting cannot mend. */
WSYNC_MUST_USE wsync_status relay_check(relay *self, wsync_error *error);

/* Only to be asked for its endpoint and its survey. */
wsync_producer *relay_downstream(relay *self);
/* Whether it holds a whole version, and which. */
bool relay_version(relay *self, int64_t *version);
/* The oldest report that has not been taken, for the caller to destroy; or NULL. It keeps the last
 * RELAY_KEPT_REPORTS. */
enum {
    RELAY_KEPT_REPORTS = 256
};
wsync_report *relay_take_report(relay *self);

#endif
