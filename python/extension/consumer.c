/* The calls of a consumer and of its current update. All but `state` and `lend` need the handle
 * held. */
#include "python/extension/handle.h"
#include "python/extension/tensors/table.h"

#include "consumer/language_binding.h"

typedef struct consumer {
    handle base;
    wsync_update *update;   /* from the last poll */
    PyObject *allocator;    /* during next_batch */
    PyObject *after_writes; /* during apply */
    bool has_lent;          /* the library knows of a batch that a loop has borrowed */
} consumer;

static wsync_status open_consumer(const wsync_settings *settings, void **pointer,
                                  wsync_error *error) {
    wsync_consumer *opened = NULL;
    wsync_status status = wsync_consumer_open(settings, &opened, error);
    *pointer = opened;
    return status;
}

static void close_consumer(void *pointer) {
    wsync_consumer_close(pointer);
}

static void cancel_consumer(void *pointer) {
    wsync_consumer_cancel(pointer);
}

static PyObject *consumer_new(PyTypeObject *type, PyObject *arguments,
                              PyObject *Py_UNUSED(keywords)) {
    static const handle_kind kind = {"consumer", WSYNC_ROLE_CONSUMER, open_consumer, close_consumer,
                                     cancel_consumer};
    return handle_open(type, &kind, arguments);
}

static PyObject *consumer_state(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    int64_t version = 0;
    wsync_state state = wsync_consumer_state(self->pointer, &version);
    return Py_BuildValue("iL", (int)state, (long long)version);
}

static PyObject *consumer_transport(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    return handle_check(self) ? module_text(wsync_consumer_transport(self->pointer)) : NULL;
}

static PyObject *consumer_bind(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    table *tensors = NULL;
    int missing = 0;
    int unexpected = 0;
    int cast = 0;
    if (!PyArg_ParseTuple(arguments, "O!ppp", table_type(), &tensors, &missing, &unexpected,
                          &cast) ||
        !handle_check(self)) {
        return NULL;
    }
    uint32_t flags = (missing ? WSYNC_ALLOW_MISSING : 0) |
                     (unexpected ? WSYNC_ALLOW_UNEXPECTED : 0) | (cast ? WSYNC_CAST : 0);
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status =
        wsync_consumer_bind(self->pointer, tensors->views, tensors->count, flags, &error);
    return handle_end_call(self, status, &error);
}

static PyObject *consumer_select(PyObject *object, PyObject *tuple) {
    handle *self = (handle *)object;
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0 || !handle_check(self)) {
        return NULL;
    }
    const char **patterns = (const char **)calloc((size_t)count + 1, sizeof *patterns);
    if (!patterns) {
        return PyErr_NoMemory();
    }
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        patterns[i] = module_utf8(PyTuple_GetItem(tuple, i), "a name or pattern");
        ok = patterns[i] != NULL;
    }
    PyObject *result = NULL;
    if (ok) {
        wsync_error error = WSYNC_ERROR_INIT;
        handle_begin_call(self);
        wsync_status status = wsync_consumer_select(self->pointer, patterns, (size_t)count, &error);
        result = handle_end_call(self, status, &error);
    }
    free((void *)patterns);
    return result;
}

static void tell_loan(consumer *self, bool is_lent) {
    if (self->has_lent != is_lent && handle_is_usable(&self->base)) {
        self->has_lent = is_lent;
        consumer_lend(self->base.pointer, is_lent);
    }
}

/* Gives (version, partial), or None if nothing is offered. */
static PyObject *consumer_poll(PyObject *object, PyObject *arguments) {
    consumer *self = (consumer *)object;
    double seconds = 0;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !handle_check(&self->base)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    self->update = NULL;
    tell_loan(self, false);
    handle_lend(&self->base, false);
    handle_begin_call(&self->base);
    wsync_status status = wsync_consumer_poll(self->base.pointer, seconds, &self->update, &error);
    PyObject *result = handle_end_call(&self->base, status, &error);
    if (!result || !self->update) {
        return result;
    }
    Py_DECREF(result);
    return Py_BuildValue("LN", (long long)wsync_update_version(self->update),
                         PyBool_FromLong(wsync_update_is_partial(self->update)));
}

typedef struct differences {
    handle *caller;
    PyObject *names;
} differences;

static void note_difference(void *context, const char *name) {
    const differences *found = context;
    handle_begin_callback(found->caller);
    PyObject *text = PyErr_Occurred() ? NULL : module_text(name);
    if (text) {
        PyList_Append(found->names, text);
        Py_DECREF(text);
    }
    handle_end_callback(found->caller);
}

/* Appends the names of the tensors that differ to a list, and raises if there are any. */
static PyObject *consumer_verify(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    differences found = {self, NULL};
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(arguments, "KO!", &stream, &PyList_Type, &found.names) ||
        !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status =
        wsync_consumer_verify(self->pointer, as_pointer(stream), note_difference, &found, &error);
    return handle_end_call(self, status, &error);
}

static PyObject *consumer_release(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    if (self->borrower) {
        return module_raise(WSYNC_ERR_INVALID, "a batch is borrowed; leave its loop first");
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_consumer_release(self->pointer, &error);
    return handle_end_call(self, status, &error);
}

static bool check_update(const consumer *self) {
    if (!handle_check(&self->base)) {
        return false;
    }
    if (!self->update) {
        module_raise(WSYNC_ERR_INVALID, "there is no update: poll for one first");
    }
    return self->update != NULL;
}

static PyObject *update_listing(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    const consumer *self = (consumer *)object;
    return check_update(self) ? PyLong_FromUnsignedLongLong(wsync_update_listing(self->update))
                              : NULL;
}

static PyObject *update_has_manifest(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    const consumer *self = (consumer *)object;
    return check_update(self) ? PyBool_FromLong(wsync_update_has_manifest(self->update)) : NULL;
}

/* A list of descriptions, of the tensors that are known so far. */
static PyObject *update_tensors(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    const consumer *self = (consumer *)object;
    if (!check_update(self)) {
        return NULL;
    }
    size_t count = wsync_update_tensor_count(self->update);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        wsync_error error = WSYNC_ERROR_INIT;
        wsync_view view = WSYNC_VIEW_INIT;
        wsync_status status = wsync_update_tensor(self->update, i, &view, &error);
        PyObject *item =
            status == WSYNC_OK ? tensor_describe(&view) : module_raise(status, "%s", error.message);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static wsync_status call_after_writes(void *context, wsync_error *error) {
    consumer *self = context;
    return handle_call_back(&self->base, self->after_writes, error);
}

static PyObject *update_apply(PyObject *object, PyObject *arguments) {
    consumer *self = (consumer *)object;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(arguments, "KO", &stream, &self->after_writes) || !check_update(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(&self->base);
    wsync_status status = update_apply_with(self->update, as_pointer(stream),
                                            (write_hook){call_after_writes, self}, &error);
    return handle_end_call(&self->base, status, &error);
}

static PyObject *name_of(const wsync_view *view) {
    return module_text(view->name);
}

static PyObject *list_views(const wsync_view *views, size_t count,
                            PyObject *(*convert)(const wsync_view *view)) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = convert(&views[i]);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

/* The allocator takes a list of descriptions, and gives a list of tensors, which it also keeps. */
static bool run_allocator(PyObject *allocator, wsync_view *views, size_t count) {
    PyObject *wanted = list_views(views, count, tensor_describe);
    PyObject *tensors = wanted ? PyObject_CallFunctionObjArgs(allocator, wanted, NULL) : NULL;
    bool ok = tensors != NULL;
    for (size_t i = 0; ok && i < count; i++) {
        PyObject *name = PyTuple_GetItem(PyList_GetItem(wanted, (Py_ssize_t)i), 0);
        PyObject *tensor = PyList_GetItem(tensors, (Py_ssize_t)i);
        tensor_layout layout;
        ok = tensor && tensor_read(name, tensor, tensor_kind_of(tensor), &layout);
        views[i].data = ok ? layout.data : NULL;
    }
    Py_XDECREF(wanted);
    Py_XDECREF(tensors);
    return ok;
}

/* Puts the text of the exception, which stays set, where the producer will see it. */
static wsync_status report_exception(wsync_error *error) {
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *text = PyUnicode_FromFormat("could not allocate a tensor: %.800A", value);
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    if (error) {
        error->status = WSYNC_ERR_ABORTED;
        snprintf(error->message, sizeof error->message, "%s", message ? message : "out of memory");
    }
    Py_XDECREF(text);
    PyErr_Restore(type, value, traceback);
    return WSYNC_ERR_ABORTED;
}

static wsync_status allocate(void *context, wsync_view *views, size_t count, wsync_error *error) {
    consumer *self = context;
    handle_begin_callback(&self->base);
    bool ok = !PyErr_Occurred() && run_allocator(self->allocator, views, count);
    wsync_status status = ok ? WSYNC_OK : report_exception(error);
    handle_end_callback(&self->base);
    return status;
}

/* Gives None at the end. Otherwise, with an allocator, the names of its tensors that are now
 * complete; and without, the descriptions of borrowed tensors. */
static PyObject *update_next_batch(PyObject *object, PyObject *arguments) {
    consumer *self = (consumer *)object;
    unsigned long long stream = 0;
    int cpu_only = 0;
    self->allocator = NULL;
    if (!PyArg_ParseTuple(arguments, "Kp|O", &stream, &cpu_only, &self->allocator) ||
        !check_update(self)) {
        return NULL;
    }
    wsync_load_options options = WSYNC_LOAD_OPTIONS_INIT;
    options.stream = as_pointer(stream);
    options.cpu_only = cpu_only;
    options.allocate = self->allocator ? allocate : NULL;
    options.context = self;
    const wsync_batch *batch = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    tell_loan(self, false);
    handle_begin_call(&self->base);
    wsync_status status = wsync_update_next_batch(self->update, &options, &batch, &error);
    PyObject *result = handle_end_call(&self->base, status, &error);
    tell_loan(self, batch && self->base.borrower);
    self->allocator = NULL;
    if (!result || !batch) {
        return result;
    }
    Py_DECREF(result);
    return list_views(batch->views, batch->count, options.allocate ? name_of : tensor_describe);
}

static PyObject *update_lend(PyObject *object, PyObject *is_lent) {
    tell_loan((consumer *)object, false);
    handle_lend((handle *)object, is_lent == Py_True);
    return Py_NewRef(Py_None);
}

static PyObject *call_on_update(PyObject *object,
                                wsync_status (*function)(wsync_update *, wsync_error *)) {
    consumer *self = (consumer *)object;
    if (!check_update(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(&self->base);
    wsync_status status = function(self->update, &error);
    return handle_end_call(&self->base, status, &error);
}

static PyObject *update_begin(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    return call_on_update(object, wsync_update_begin);
}

static PyObject *update_hold(PyObject *object, PyObject *arguments) {
    consumer *self = (consumer *)object;
    double seconds = 0;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !check_update(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(&self->base);
    wsync_status status = wsync_update_hold(self->update, seconds, &error);
    return handle_end_call(&self->base, status, &error);
}

static PyObject *list_indices(const size_t *indices, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = PyLong_FromSize_t(indices[i]);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *update_find_unused(PyObject *object, PyObject *arguments) {
    consumer *self = (consumer *)object;
    PyObject *tuple = NULL;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &tuple) || !check_update(self)) {
        return NULL;
    }
    size_t count = 0;
    size_t *indices = module_numbers(tuple, &count);
    if (!indices) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(&self->base);
    wsync_status status = wsync_update_find_unused(self->update, indices, &count, &error);
    PyObject *result = handle_end_call(&self->base, status, &error);
    if (result) {
        Py_DECREF(result);
        result = list_indices(indices, count);
    }
    free(indices);
    return result;
}

static PyObject *update_report_loader(PyObject *object, PyObject *arguments) {
    consumer *self = (consumer *)object;
    unsigned long long count = 0;
    const char *why = NULL;
    if (!PyArg_ParseTuple(arguments, "Ky", &count, &why) || !check_update(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(&self->base);
    wsync_status status = wsync_update_report_loader(self->update, count, why, &error);
    return handle_end_call(&self->base, status, &error);
}

static PyObject *update_commit(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    return call_on_update(object, wsync_update_commit);
}

static PyObject *update_abort(PyObject *object, PyObject *arguments) {
    consumer *self = (consumer *)object;
    const char *reason = NULL;
    if (!PyArg_ParseTuple(arguments, "y", &reason)) {
        return NULL;
    }
    bool usable = handle_is_usable(&self->base) && self->update;
    handle_begin_call(&self->base);
    if (usable) {
        wsync_update_abort(self->update, reason);
    }
    return handle_end_call(&self->base, WSYNC_OK, NULL);
}

bool consumer_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"state", consumer_state, METH_NOARGS, NULL},
        {"transport", consumer_transport, METH_NOARGS, NULL},
        {"bind", consumer_bind, METH_VARARGS, NULL},
        {"select", consumer_select, METH_O, NULL},
        {"poll", consumer_poll, METH_VARARGS, NULL},
        {"verify", consumer_verify, METH_VARARGS, NULL},
        {"release", consumer_release, METH_NOARGS, NULL},
        {"has_manifest", update_has_manifest, METH_NOARGS, NULL},
        {"listing", update_listing, METH_NOARGS, NULL},
        {"tensors", update_tensors, METH_NOARGS, NULL},
        {"hold", update_hold, METH_VARARGS, NULL},
        {"find_unused", update_find_unused, METH_VARARGS, NULL},
        {"report_loader", update_report_loader, METH_VARARGS, NULL},
        {"apply", update_apply, METH_VARARGS, NULL},
        {"next_owned", update_next_batch, METH_VARARGS, NULL},
        {"next_borrowed", update_next_batch, METH_VARARGS, NULL},
        {"lend", update_lend, METH_O, NULL},
        {"begin", update_begin, METH_NOARGS, NULL},
        {"commit", update_commit, METH_NOARGS, NULL},
        {"abort", update_abort, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_new, consumer_new}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"weightsync._native.Consumer", sizeof(consumer), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    return module_add_type(module, &spec, handle_type()) != NULL;
}
