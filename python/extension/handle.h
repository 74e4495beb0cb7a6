/* What a producer, a consumer and a group share: opening, closing, and waiting without the GIL.
 *
 * Python holds a handle, by `with handle:`, for the whole of an operation, which may be many calls.
 * A second thread that tries gets an error. Closing a held handle cancels its wait, and the real
 * close happens when the hold ends. A close is put off likewise while any thread reads memory that
 * the handle has lent it. In a forked child every use is an error, and closing touches nothing. */
#ifndef PYTHON_EXTENSION_HANDLE_H
#define PYTHON_EXTENSION_HANDLE_H

#include "python/extension/module.h"

/* The three functions are called without regard to the GIL. */
typedef struct handle_kind {
    const char *noun;
    wsync_role role;
    wsync_status (*open)(const wsync_settings *settings, void **pointer, wsync_error *error);
    void (*close)(void *pointer);
    void (*cancel)(void *pointer);
} handle_kind;

typedef struct handle {
    PyObject ob_base;
    const handle_kind *kind;
    void *pointer; /* the library's handle; NULL once closed */
    wsync_settings *settings;
    unsigned forks; /* the count of forks when it was opened; it differs in a child */
    bool held;
    bool closing;
    unsigned long borrower; /* the thread that reads the library's memory between calls, or 0 */
    PyThreadState *thread;  /* the caller's, while it is in the library without the GIL */
    PyObject *kept;         /* whatever must live until the library's handle is closed */
} handle;

bool handle_install(PyObject *module);
PyTypeObject *handle_type(void);

/* Subtypes that no other file uses, so they have no header. */
bool consumer_install(PyObject *module);
bool group_install(PyObject *module);

/* A subtype's constructor. `arguments` is a settings file or None, and a dict of str to str. */
PyObject *handle_open(PyTypeObject *type, const handle_kind *kind, PyObject *arguments);

/* For calls that any thread may make: true if the handle is open in this process. */
bool handle_is_usable(const handle *self);
/* The same, but raises. */
bool handle_check(const handle *self);

/* Says whether this thread goes on reading the library's memory while it does not hold the handle.
 * The end of a loan completes a close that waited for it. */
void handle_lend(handle *self, bool is_lent);

/* Replaces `kept`. */
void handle_keep(handle *self, PyObject *object);

/* Around a call of the library: the first releases the GIL, and the second takes it back. */
void handle_begin_call(handle *self);
/* Gives None, or raises if the call failed or a signal handler or a callback raised during it. */
PyObject *handle_end_call(handle *self, wsync_status status, const wsync_error *error);

/* The observer of a handle, without the GIL. It runs signal handlers, so that Ctrl-C ends a wait.
 * Their exception stays set until the call returns. */
bool handle_observe(void *context, const wsync_progress *progress);

/* Around Python code in a callback from the library. */
void handle_begin_callback(handle *self);
void handle_end_callback(handle *self);
/* Without the GIL: calls `function` with no arguments, unless an exception is already set. That or
 * its own stays set until the library's call returns, and is described in `error`. */
wsync_status handle_call_back(handle *self, PyObject *function, wsync_error *error);

#endif
