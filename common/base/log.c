#include "common/base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/text.h"

static pthread_rwlock_t sink_lock = PTHREAD_RWLOCK_INITIALIZER;
static wsync_log_sink current_sink;
static void *sink_context;
static wsync_log_level sink_level;

void wsync_set_log_sink(wsync_log_sink sink, void *context, wsync_log_level level) {
    pthread_rwlock_wrlock(&sink_lock);
    current_sink = sink;
    sink_context = context;
    sink_level = level;
    pthread_rwlock_unlock(&sink_lock);
}

void log_write(wsync_log_level level, const char *format, ...) {
    pthread_rwlock_rdlock(&sink_lock);
    if (current_sink && level >= sink_level) {
        char line[2048];
        char unescaped[sizeof line + 8];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(unescaped, sizeof unescaped, format, arguments);
        va_end(arguments);
        text_printable(line, sizeof line, unescaped, strlen(unescaped));
        current_sink(sink_context, level, line);
    }
    pthread_rwlock_unlock(&sink_lock);
}
