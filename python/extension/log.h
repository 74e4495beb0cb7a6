/* Carries the library's log to `logging`. */
#ifndef PYTHON_EXTENSION_LOG_H
#define PYTHON_EXTENSION_LOG_H

#include "python/extension/module.h"

bool log_install(void);

/* Hands the queued log messages to `logging`. */
bool log_flush(void);
/* Queues only what the "weightsync" logger would now accept. */
bool log_follow_level(void);

#endif
