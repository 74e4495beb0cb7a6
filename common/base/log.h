#ifndef COMMON_BASE_LOG_H
#define COMMON_BASE_LOG_H

#include "common/base/error.h"

/* Hands one printable line to the process's sink, if it has one. Any thread. */
PRINTF_LIKE(2) void log_write(wsync_log_level level, const char *format, ...);

#endif
