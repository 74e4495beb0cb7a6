/* The relay's calls. Only `start` needs the handle held. The others keep the GIL, so that no other
 * thread can close the handle meanwhile, and take only locks whose holders never need the GIL. */
#include "python/extension/handle.h"
#include "python/extension/log.h"
#include "python/extension/producer.h"
#include "python/extension/settings.h"

#include "relay/relay.h"

static wsync_status open_relay(const wsync_settings *settings, void **pointer, wsync_error *error) {
    (void)settings;
    relay *made = NULL;
    wsync_status status = relay_create(&made, error);
    *pointer = made;
    return status;
}

static void close_relay(void *pointer) {
    relay_close(pointer);
}

static void cancel_relay(void *pointer) {
    relay_cancel(pointer);
}

static PyObject *relay_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    static const handle_kind kind = {"relay", WSYNC_ROLE_PRODUCER, open_relay, close_relay,
                                     cancel_relay};
    return handle_open(type, &kind, arguments);
}

/* Takes the upstream side's file and dict, and gives the downstream endpoint. */
static PyObject *start(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    PyObject *file = NULL;
    PyObject *values = NULL;
    if (!PyArg_ParseTuple(arguments, "OO!", &file, &PyDict_Type, &values) || !handle_check(self)) {
        return NULL;
    }
    wsync_settings *upstream = NULL;
    PyObject *result = NULL;
    if (settings_read(WSYNC_ROLE_CONSUMER, file, values, &upstream)) {
        wsync_error error = WSYNC_ERROR_INIT;
        handle_begin_call(self);
        wsync_status status = relay_start(self->pointer, upstream, self->settings, &error);
        result = handle_end_call(self, status, &error);
    }
    wsync_settings_destroy(upstream);
    if (!result) {
        return NULL;
    }
    Py_DECREF(result);
    return module_text(wsync_producer_endpoint(relay_downstream(self->pointer)));
}

/* Gives False once it is closed, and raises if it has stopped. */
static PyObject *is_serving(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!log_follow_level() || !log_flush()) {
        return NULL;
    }
    if (self->closing) {
        return Py_NewRef(Py_False);
    }
    wsync_error error = WSYNC_ERROR_INIT;
    if (!handle_check(self)) {
        return NULL;
    }
    return relay_check(self->pointer, &error) == WSYNC_OK
               ? Py_NewRef(Py_True)
               : module_raise(error.status, "%s", error.message);
}

static PyObject *survey(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    return handle_check(self) ? producer_describe_consumers(relay_downstream(self->pointer)) : NULL;
}

/* Gives None once it is closed or has stopped. */
static PyObject *overview(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    wsync_error error = WSYNC_ERROR_INIT;
    return handle_is_usable(self) && relay_check(self->pointer, &error) == WSYNC_OK
               ? producer_describe_overview(relay_downstream(self->pointer))
               : Py_NewRef(Py_None);
}

static PyObject *give_version(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    int64_t version = 0;
    if (!handle_check(self)) {
        return NULL;
    }
    return relay_version(self->pointer, &version) ? PyLong_FromLongLong(version)
                                                  : Py_NewRef(Py_None);
}

static PyObject *take_report(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_report *report = relay_take_report(self->pointer);
    PyObject *described = report ? producer_describe_report(report) : Py_NewRef(Py_None);
    wsync_report_destroy(report);
    return described;
}

bool relay_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"start", start, METH_VARARGS, NULL},
        {"is_serving", is_serving, METH_NOARGS, NULL},
        {"survey", survey, METH_NOARGS, NULL},
        {"overview", overview, METH_NOARGS, NULL},
        {"version", give_version, METH_NOARGS, NULL},
        {"take_report", take_report, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_new, relay_new}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"weightsync._native.Relay", sizeof(handle), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return module_add_type(module, &spec, handle_type()) != NULL;
}
