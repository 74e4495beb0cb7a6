#include "python/extension/handle.h"

#include <pthread.h>

#include "python/extension/log.h"
#include "python/extension/settings.h"

static PyTypeObject *base_type;
static unsigned fork_count;

PyTypeObject *handle_type(void) {
    return base_type;
}

static bool is_inherited(const handle *self) {
    return self->forks != fork_count;
}

bool handle_is_usable(const handle *self) {
    return self->pointer && !self->closing && !is_inherited(self);
}

bool handle_check(const handle *self) {
    if (handle_is_usable(self)) {
        return true;
    }
    bool interrupts = (self->held || (self->pointer && self->borrower)) && !is_inherited(self);
    module_raise(interrupts ? WSYNC_ERR_CANCELLED : WSYNC_ERR_INVALID,
                 is_inherited(self) ? "this %s was opened before a fork; open one in this process"
                                    : "this %s is closed",
                 self->kind->noun);
    return false;
}

void handle_keep(handle *self, PyObject *object) {
    PyObject *old = self->kept;
    self->kept = Py_NewRef(object);
    Py_XDECREF(old);
}

void handle_begin_call(handle *self) {
    self->thread = PyEval_SaveThread();
}

void handle_begin_callback(handle *self) {
    PyThreadState *thread = self->thread;
    self->thread = NULL;
    PyEval_RestoreThread(thread);
}

void handle_end_callback(handle *self) {
    handle_begin_call(self);
}

wsync_status handle_call_back(handle *self, PyObject *function, wsync_error *error) {
    handle_begin_callback(self);
    PyObject *result = PyErr_Occurred() ? NULL : PyObject_CallNoArgs(function);
    wsync_status status = result ? WSYNC_OK : module_describe_exception(error);
    Py_XDECREF(result);
    handle_end_callback(self);
    return status;
}

PyObject *handle_end_call(handle *self, wsync_status status, const wsync_error *error) {
    handle_begin_callback(self);
    if (status != WSYNC_OK && !PyErr_Occurred()) {
        module_raise(status, "%s", error->message);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

bool handle_observe(void *context, const wsync_progress *progress) {
    (void)progress;
    handle *self = context;
    if (!self->thread) {
        return true; /* closing, where no exception can be raised */
    }
    handle_begin_callback(self);
    bool go_on = !PyErr_Occurred() && PyErr_CheckSignals() == 0 && log_flush() &&
                 (!self->closing || !self->pointer);
    handle_end_callback(self);
    return go_on;
}

PyObject *handle_open(PyTypeObject *type, const handle_kind *kind, PyObject *arguments) {
    PyObject *file = NULL;
    PyObject *values = NULL;
    if (!PyArg_ParseTuple(arguments, "OO!", &file, &PyDict_Type, &values) || !log_follow_level()) {
        return NULL;
    }
    handle *self = (handle *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->kind = kind;
    self->forks = fork_count;
    if (settings_read(kind->role, file, values, &self->settings)) {
        wsync_settings_set_observer(self->settings, handle_observe, self);
        wsync_error error = WSYNC_ERROR_INIT;
        handle_begin_call(self);
        wsync_status status = kind->open(self->settings, &self->pointer, &error);
        Py_XDECREF(handle_end_call(self, status, &error));
        if (!PyErr_Occurred() && log_flush()) {
            return (PyObject *)self;
        }
    }
    Py_DECREF(self);
    return NULL;
}

/* If it `may_raise`, Ctrl-C ends the wait for a producer's last delivery. */
static void close_now(handle *self, bool may_raise) {
    void *pointer = self->pointer;
    self->pointer = NULL;
    if (is_inherited(self)) {
        return; /* its threads, sockets and files are the parent's */
    }
    if (pointer) {
        PyThreadState *thread = PyEval_SaveThread();
        self->thread = may_raise ? thread : NULL;
        self->kind->close(pointer);
        self->thread = NULL;
        PyEval_RestoreThread(thread);
        Py_CLEAR(self->kept);
    }
}

void handle_lend(handle *self, bool is_lent) {
    self->borrower = is_lent ? PyThread_get_thread_ident() : 0;
    if (self->closing && !self->held && !is_lent) {
        close_now(self, false);
    }
}

static void handle_dealloc(PyObject *object) {
    handle *self = (handle *)object;
    close_now(self, false);
    if (self->settings) {
        wsync_settings_destroy(self->settings);
    }
    module_free_object(object);
}

static PyObject *handle_enter(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!log_follow_level() || !handle_check(self)) {
        return NULL;
    }
    if (self->held) {
        return module_raise(WSYNC_ERR_INVALID,
                            "this %s is in the middle of another call; one thread at a time may "
                            "use it, and not from inside its own callback",
                            self->kind->noun);
    }
    self->held = true;
    return Py_NewRef(object);
}

static PyObject *handle_exit(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    self->held = false;
    if (self->closing && !self->borrower) {
        close_now(self, false);
    }
    return log_flush() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_cancel(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (handle_is_usable(self)) {
        self->kind->cancel(self->pointer);
    }
    return Py_NewRef(Py_None);
}

static PyObject *handle_close(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (self->held && handle_is_usable(self)) {
        self->kind->cancel(self->pointer);
    }
    self->closing = true;
    if (!self->held && !self->borrower) {
        close_now(self, self->kind->role == WSYNC_ROLE_PRODUCER);
    }
    return !PyErr_Occurred() && log_flush() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_setting(PyObject *object, PyObject *key) {
    const char *name = module_utf8(key, "a setting's name");
    const char *value = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    if (!name) {
        return NULL;
    }
    if (wsync_settings_get(((handle *)object)->settings, name, &value, NULL, &error) != WSYNC_OK) {
        return module_raise(error.status, "%s", error.message);
    }
    return module_text(value);
}

static void count_fork(void) {
    fork_count++;
}

bool handle_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"__enter__", handle_enter, METH_NOARGS, NULL},
        {"__exit__", handle_exit, METH_VARARGS, NULL},
        {"cancel", handle_cancel, METH_NOARGS, NULL},
        {"close", handle_close, METH_NOARGS, NULL},
        {"setting", handle_setting, METH_O, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_dealloc, handle_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {
        "weightsync._native.Handle", sizeof(handle), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    pthread_atfork(NULL, NULL, count_fork);
    base_type = module_add_type(module, &spec, NULL);
    return base_type != NULL;
}
