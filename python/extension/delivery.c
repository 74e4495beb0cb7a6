/* The outcome of a snapshot. It needs no hold on its producer, and may outlive it. */
#include "python/extension/producer.h"

#include "producer/snapshot/delivery.h"
#include "python/extension/log.h"

typedef struct delivery {
    PyObject ob_base;
    wsync_delivery *pointer;
} delivery;

static PyTypeObject *delivery_type;

PyObject *delivery_wrap(wsync_delivery *made) {
    delivery *self = (delivery *)PyType_GenericAlloc(delivery_type, 0);
    if (!self) {
        wsync_delivery_destroy(made);
        return NULL;
    }
    self->pointer = made;
    return (PyObject *)self;
}

static void delivery_dealloc(PyObject *object) {
    wsync_delivery_destroy(((delivery *)object)->pointer);
    module_free_object(object);
}

/* Gives (status, message, report or None). Signal handlers run only once it has returned. */
static PyObject *delivery_wait(PyObject *object, PyObject *arguments) {
    double seconds = 0;
    if (!PyArg_ParseTuple(arguments, "d", &seconds)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    const wsync_report *report = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    wsync_status status =
        wsync_delivery_wait(((delivery *)object)->pointer, seconds, &report, &error);
    PyEval_RestoreThread(thread);
    if (!log_flush()) {
        return NULL;
    }
    return Py_BuildValue("iNN", (int)status, module_text(error.message),
                         report ? producer_describe_report(report) : Py_NewRef(Py_None));
}

static PyObject *delivery_done(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    bool is_done = wsync_delivery_is_done(((delivery *)object)->pointer);
    return log_flush() ? PyBool_FromLong(is_done) : NULL;
}

/* Gives the listing, or None once the delivery is done. No signal ends it. */
static PyObject *await_offer(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    uint64_t listing = 0;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_open = delivery_await_offer(((delivery *)object)->pointer, &listing);
    PyEval_RestoreThread(thread);
    return is_open ? PyLong_FromUnsignedLongLong(listing) : Py_NewRef(Py_None);
}

/* Gives the delivery of the next offer if one `follows`, and otherwise None. */
static PyObject *end_inviting(PyObject *object, PyObject *follows) {
    wsync_delivery *next = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    if (delivery_end_inviting(((delivery *)object)->pointer, follows == Py_True ? &next : NULL,
                              &error) != WSYNC_OK) {
        return module_raise(error.status, "%s", error.message);
    }
    return next ? delivery_wrap(next) : Py_NewRef(Py_None);
}

bool delivery_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"wait", delivery_wait, METH_VARARGS, NULL},
        {"done", delivery_done, METH_NOARGS, NULL},
        {"await_offer", await_offer, METH_NOARGS, NULL},
        {"end_inviting", end_inviting, METH_O, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_dealloc, delivery_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"weightsync._native.Delivery", sizeof(delivery), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    delivery_type = module_add_type(module, &spec, NULL);
    return delivery_type != NULL;
}
