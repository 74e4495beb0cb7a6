/* The sink runs on the library's threads with its locks held, where waiting for the GIL could
 * deadlock. So it only queues, without a lock, and Python's own threads deliver. */
#include "python/extension/log.h"

#include <pthread.h>
#include <stdatomic.h>

enum {
    MOST_QUEUED = 4096,
    PYTHON_WARNING = 30
};

typedef struct record {
    struct record *next;
    int level;
    char message[];
} record;

static _Atomic(record *) newest;
static atomic_size_t offered; /* since the last flush, whether or not there was room */
static atomic_long lowest_level = PYTHON_WARNING;
static PyObject *logger;

static void sink(void *context, wsync_log_level level, const char *message) {
    (void)context;
    int python_level = 10 * ((int)level + 1);
    if (python_level < atomic_load(&lowest_level) || atomic_fetch_add(&offered, 1) >= MOST_QUEUED) {
        return;
    }
    size_t size = strlen(message) + 1;
    record *entry = malloc(sizeof *entry + size);
    if (!entry) {
        return;
    }
    entry->level = python_level;
    memcpy(entry->message, message, size);
    entry->next = atomic_load(&newest);
    while (!atomic_compare_exchange_weak(&newest, &entry->next, entry)) {
    }
}

static record *take_oldest_first(void) {
    record *oldest = NULL;
    for (record *entry = atomic_exchange(&newest, NULL), *next; entry; entry = next) {
        next = entry->next;
        entry->next = oldest;
        oldest = entry;
    }
    return oldest;
}

static bool deliver(int level, PyObject *message) {
    PyObject *result = message ? PyObject_CallMethod(logger, "log", "iN", level, message) : NULL;
    Py_XDECREF(result);
    return result != NULL;
}

bool log_flush(void) {
    size_t count = atomic_exchange(&offered, 0);
    bool ok = true;
    for (record *entry = take_oldest_first(), *next; entry; entry = next) {
        ok = ok && deliver(entry->level, module_text(entry->message));
        next = entry->next;
        free(entry);
    }
    if (ok && count > MOST_QUEUED) {
        ok = deliver(PYTHON_WARNING,
                     PyUnicode_FromFormat("%zu more messages were dropped", count - MOST_QUEUED));
    }
    return ok;
}

bool log_follow_level(void) {
    PyObject *level = PyObject_CallMethod(logger, "getEffectiveLevel", NULL);
    if (level) {
        atomic_store(&lowest_level, PyLong_AsLong(level));
        Py_DECREF(level);
    }
    return !PyErr_Occurred();
}

/* The parent delivers what was queued before a fork. */
static void forget_in_child(void) {
    atomic_store(&newest, NULL);
    atomic_store(&offered, 0);
}

bool log_install(void) {
    PyObject *logging = PyImport_ImportModule("logging");
    logger = logging ? PyObject_CallMethod(logging, "getLogger", "s", "weightsync") : NULL;
    Py_XDECREF(logging);
    if (!logger) {
        return false;
    }
    pthread_atfork(NULL, NULL, forget_in_child);
    wsync_set_log_sink(sink, NULL, WSYNC_LOG_DEBUG);
    return true;
}
