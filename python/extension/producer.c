/* The producer's calls, one for one. All here but `endpoint`, `revision`, `note_failure`,
 * `allow_unused_patterns` and `invite_to_snapshots` need the handle held. */
#include "python/extension/producer.h"

#include "python/extension/handle.h"
#include "python/extension/tensors/table.h"

#include "producer/language_binding.h"

typedef struct producer {
    handle base;
    PyObject *before_offer; /* of the open update; its caller keeps it alive */
    PyObject *read_check;   /* likewise */
} producer;

static wsync_status open_producer(const wsync_settings *settings, void **pointer,
                                  wsync_error *error) {
    wsync_producer *opened = NULL;
    wsync_status status = wsync_producer_open(settings, &opened, error);
    *pointer = opened;
    return status;
}

static void close_producer(void *pointer) {
    wsync_producer_close(pointer);
}

static void cancel_producer(void *pointer) {
    wsync_producer_cancel(pointer);
}

static PyObject *producer_new(PyTypeObject *type, PyObject *arguments,
                              PyObject *Py_UNUSED(keywords)) {
    static const handle_kind kind = {"producer", WSYNC_ROLE_PRODUCER, open_producer, close_producer,
                                     cancel_producer};
    return handle_open(type, &kind, arguments);
}

static PyObject *producer_endpoint(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    return handle_check(self) ? module_text(wsync_producer_endpoint(self->pointer)) : NULL;
}

/* Takes the owners of the memory too, and lets the old ones go only once the library has. */
static PyObject *producer_register(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    table *tensors = NULL;
    PyObject *owners = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O", table_type(), &tensors, &owners) ||
        !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status =
        wsync_producer_register(self->pointer, tensors->views, tensors->count, &error);
    PyObject *result = handle_end_call(self, status, &error);
    if (status == WSYNC_OK) {
        handle_keep(self, owners);
    }
    return result;
}

static PyObject *producer_unregister(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_producer_unregister(self->pointer, &error);
    PyObject *result = handle_end_call(self, status, &error);
    if (status == WSYNC_OK) {
        handle_keep(self, Py_None);
    }
    return result;
}

static PyObject *describe_consumer(const wsync_consumer_report *consumer) {
    return Py_BuildValue("NiNNNKNKN", module_text(consumer->name), (int)consumer->outcome,
                         module_text(consumer->reason), module_text(consumer->transport),
                         module_text(consumer->passed_over), (unsigned long long)consumer->bytes,
                         module_text(consumer->why_full),
                         (unsigned long long)consumer->loader_tensors,
                         module_text(consumer->why_loader));
}

PyObject *producer_describe_report(const wsync_report *report) {
    PyObject *consumers = PyList_New((Py_ssize_t)report->consumer_count);
    for (size_t i = 0; consumers && i < report->consumer_count; i++) {
        PyObject *consumer = describe_consumer(report->consumers[i]);
        if (!consumer || PyList_SetItem(consumers, (Py_ssize_t)i, consumer) < 0) {
            Py_CLEAR(consumers);
        }
    }
    return Py_BuildValue("LKKKdddN", (long long)report->version,
                         (unsigned long long)report->tensors, (unsigned long long)report->bytes,
                         (unsigned long long)report->wire_bytes, report->waiting_seconds,
                         report->planning_seconds, report->copying_seconds, consumers);
}

/* A failed update has a report too, so this gives (status, message, report or None), and raises
 * only what a signal handler raised. */
static PyObject *end_update(handle *self, wsync_status status, const wsync_error *error,
                            wsync_report *report) {
    PyObject *result = handle_end_call(self, WSYNC_OK, error);
    if (result) {
        Py_DECREF(result);
        result = Py_BuildValue("iNN", (int)status, module_text(error->message),
                               report ? producer_describe_report(report) : Py_NewRef(Py_None));
    }
    if (report) {
        wsync_report_destroy(report);
    }
    return result;
}

/* For the format "O&": reads (version, partial, consumers, stream). */
static int read_options(PyObject *tuple, void *result) {
    wsync_publish_options *options = result;
    long long version = 0;
    int partial = 0;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(tuple, "LpIK", &version, &partial, &options->consumers, &stream)) {
        return 0;
    }
    options->version = version;
    options->partial = partial;
    options->stream = as_pointer(stream);
    return 1;
}

/* Its exception stays set until the library's call returns. */
static wsync_status call_before_offer(void *context, uint64_t listing, wsync_error *error) {
    producer *self = context;
    handle_begin_callback(&self->base);
    PyObject *result = PyErr_Occurred() ? NULL
                                        : PyObject_CallFunction(self->before_offer, "K",
                                                                (unsigned long long)listing);
    wsync_status status = result ? WSYNC_OK : module_describe_exception(error);
    Py_XDECREF(result);
    handle_end_callback(&self->base);
    return status;
}

static void set_before_offer(PyObject *object, PyObject *hook, wsync_publish_options *options) {
    ((producer *)object)->before_offer = hook;
    options->before_offer = hook != Py_None ? call_before_offer : NULL;
    options->context = object;
}

static wsync_status call_read_check(void *context, wsync_error *error) {
    producer *self = context;
    return handle_call_back(&self->base, self->read_check, error);
}

static void set_read_check(PyObject *object, PyObject *check) {
    producer *self = (producer *)object;
    self->read_check = check;
    producer_set_read_check(self->base.pointer,
                            (read_check){check != Py_None ? call_read_check : NULL, self});
}

static PyObject *give_revision(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    return PyLong_FromUnsignedLongLong(handle_is_usable(self) ? producer_revision(self->pointer)
                                                              : 0);
}

/* Takes a revision, and a list of names or None. Names that cannot be read are not known. */
static PyObject *note_failure(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    unsigned long long revision = 0;
    PyObject *list = NULL;
    if (!PyArg_ParseTuple(arguments, "KO", &revision, &list)) {
        return NULL;
    }
    size_t count = PyList_Check(list) ? (size_t)PyList_Size(list) : 0;
    const char **names = (const char **)calloc(count + 1, sizeof *names);
    bool is_known = names && PyList_Check(list);
    for (size_t i = 0; is_known && i < count; i++) {
        names[i] = module_utf8(PyList_GetItem(list, (Py_ssize_t)i), "a tensor's name");
        is_known = names[i] != NULL;
    }
    PyErr_Clear();
    if (handle_is_usable(self)) {
        producer_note_failure(self->pointer, revision, is_known ? names : NULL, count);
    }
    free((void *)names);
    return Py_NewRef(Py_None);
}

static PyObject *producer_alert(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_producer_alert(self->pointer);
    return Py_NewRef(Py_None);
}

/* With None for the table it sends the registered tensors. */
static PyObject *producer_publish(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    PyObject *given = NULL;
    PyObject *hook = NULL;
    PyObject *check = NULL;
    if (!PyArg_ParseTuple(arguments, "O&OOO", read_options, &options, &given, &hook, &check) ||
        !handle_check(self)) {
        return NULL;
    }
    set_before_offer(object, hook, &options);
    set_read_check(object, check);
    const table *tensors = PyObject_TypeCheck(given, table_type()) ? (table *)given : NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_report *report = NULL;
    handle_begin_call(self);
    wsync_status status =
        tensors ? wsync_producer_publish_views(self->pointer, tensors->views, tensors->count,
                                               &options, &report, &error)
                : wsync_producer_publish(self->pointer, &options, &report, &error);
    producer_set_read_check(self->pointer, (read_check){0});
    return end_update(self, status, &error, report);
}

static PyObject *end_snapshot(handle *self, wsync_status status, const wsync_error *error,
                              wsync_delivery *made) {
    PyObject *result = handle_end_call(self, status, error);
    if (!result) {
        wsync_delivery_destroy(made);
        return NULL;
    }
    Py_DECREF(result);
    return delivery_wrap(made);
}

/* With None for the table it copies the registered tensors. */
static PyObject *producer_snapshot(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    PyObject *given = NULL;
    PyObject *check = NULL;
    if (!PyArg_ParseTuple(arguments, "O&OO", read_options, &options, &given, &check) ||
        !handle_check(self)) {
        return NULL;
    }
    set_read_check(object, check);
    const table *tensors = PyObject_TypeCheck(given, table_type()) ? (table *)given : NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_delivery *made = NULL;
    handle_begin_call(self);
    wsync_status status =
        tensors ? wsync_producer_snapshot_views(self->pointer, tensors->views, tensors->count,
                                                &options, &made, &error)
                : wsync_producer_snapshot(self->pointer, &options, &made, &error);
    producer_set_read_check(self->pointer, (read_check){0});
    return end_snapshot(self, status, &error, made);
}

static PyObject *producer_finish_snapshot(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_delivery *made = NULL;
    handle_begin_call(self);
    wsync_status status = wsync_producer_finish_snapshot(self->pointer, &made, &error);
    return end_snapshot(self, status, &error, made);
}

static PyObject *producer_begin_snapshot(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "O&", read_options, &options) || !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_producer_begin_snapshot(self->pointer, &options, &error);
    return handle_end_call(self, status, &error);
}

/* The table has whole tensors. If this rank has only parts of them, `parts` has the shape and then
 * the offset of each, as 64-bit integers. Gives NULL if memory runs out. */
static wsync_view *place_views(const table *whole, const char *parts, wsync_device device) {
    wsync_view *views = calloc(whole->count + 1, sizeof *views);
    const int64_t *next = (const void *)parts;
    for (size_t i = 0; views && i < whole->count; i++) {
        views[i] = whole->views[i];
        views[i].device = device;
        if (next) {
            views[i].global_shape = views[i].shape;
            views[i].shape = next;
            views[i].offset = next + views[i].ndim;
            next = views[i].offset + views[i].ndim;
        }
    }
    return views;
}

/* Takes the options, the hook, and then what will be added, unless that is not known: a table,
 * its parts or None, and the number of its GPU or -1. */
static PyObject *producer_begin(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    PyObject *hook = NULL;
    const table *tensors = NULL;
    const char *parts = NULL;
    Py_ssize_t size = 0;
    int gpu = -1;
    if (!PyArg_ParseTuple(arguments, "O&O|O!z#i", read_options, &options, &hook, table_type(),
                          &tensors, &parts, &size, &gpu) ||
        !handle_check(self)) {
        return NULL;
    }
    wsync_view *placed = NULL;
    if ((parts || gpu >= 0) &&
        !(placed = place_views(tensors, parts, gpu >= 0 ? WSYNC_CUDA(gpu) : WSYNC_CPU))) {
        return PyErr_NoMemory();
    }
    set_before_offer(object, hook, &options);
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status =
        tensors ? wsync_producer_begin_listed(self->pointer, placed ? placed : tensors->views,
                                              tensors->count, &options, &error)
                : wsync_producer_begin(self->pointer, &options, &error);
    free(placed);
    return handle_end_call(self, status, &error);
}

/* Gives whether the update goes on. If it does not, finish tells why. */
static PyObject *add(handle *self, PyObject *tensor, const wsync_view *view, wsync_stream stream,
                     bool may_change) {
    /* The first add waits for the consumers, and other threads run meanwhile. */
    PyObject *owner = !handle_check(self) ? NULL
                      : may_change        ? tensor_owner(tensor)
                                          : Py_NewRef(tensor);
    if (!owner) {
        return NULL;
    }
    bool is_counted = may_change && tensor_counts_changes(tensor);
    int64_t changes = is_counted ? tensor_change_count(tensor) : 0;
    handle_begin_call(self);
    wsync_status status = wsync_producer_add(self->pointer, view, stream, NULL);
    PyObject *result = handle_end_call(self, WSYNC_OK, NULL);
    Py_XDECREF(result);
    Py_DECREF(owner);
    if (result && status == WSYNC_OK && is_counted && tensor_change_count(tensor) != changes) {
        return tensor_refuse_change(view->name);
    }
    return result ? PyBool_FromLong(status == WSYNC_OK) : NULL;
}

/* For a shard, the whole shape and the offset follow the stream. */
static PyObject *producer_add(PyObject *object, PyObject *arguments) {
    PyObject *name = NULL;
    PyObject *tensor = NULL;
    unsigned long long stream = 0;
    PyObject *whole = NULL;
    PyObject *start = NULL;
    tensor_layout layout;
    wsync_view view;
    if (!PyArg_ParseTuple(arguments, "OOK|O!O!", &name, &tensor, &stream, &PyTuple_Type, &whole,
                          &PyTuple_Type, &start) ||
        !tensor_view(name, tensor, false, &layout, &view)) {
        return NULL;
    }
    int64_t global_shape[WSYNC_MAX_DIMS] = {0};
    int64_t offset[WSYNC_MAX_DIMS] = {0};
    if (start) {
        int32_t ndim = 0;
        if (!tensor_read_sizes(start, offset, &ndim) ||
            !tensor_read_sizes(whole, global_shape, &ndim)) {
            return NULL;
        }
        if (ndim != view.ndim) {
            return module_raise(
                WSYNC_ERR_INVALID,
                "a shard of tensor %R has %d dimensions, but its global_shape is %R", name,
                (int)view.ndim, whole);
        }
        view.global_shape = global_shape;
        view.offset = offset;
    }
    return add((handle *)object, tensor, &view, as_pointer(stream), true);
}

/* Gives True, or the name that `addresses` already has for the view's. */
static PyObject *note_address(PyObject *addresses, PyObject *name, const wsync_view *view) {
    PyObject *address = PyLong_FromVoidPtr(view->data);
    PyObject *first = address ? PyDict_GetItemWithError(addresses, address) : NULL;
    bool ok = first || (!PyErr_Occurred() && PyDict_SetItem(addresses, address, name) == 0);
    Py_XDECREF(address);
    return ok ? Py_NewRef(first ? first : Py_True) : NULL;
}

/* Takes what an iterator gave, this end's GPU, anything if another thread may change the tensor,
 * and a dict of names by address; each of the last three may be None. Gives None, and does nothing,
 * unless the first is a name and an ordinary tensor. Otherwise gives False as `add` does, or what
 * `note_address` gives. */
static PyObject *producer_add_ordinary(PyObject *object, PyObject *arguments) {
    PyObject *pair = NULL;
    PyObject *number = NULL;
    PyObject *may_change = NULL;
    PyObject *addresses = NULL;
    if (!PyArg_UnpackTuple(arguments, "add_ordinary", 4, 4, &pair, &number, &may_change,
                           &addresses)) {
        return NULL;
    }
    wsync_device gpu = number == Py_None ? WSYNC_CPU : WSYNC_CUDA((int)PyLong_AsLong(number));
    tensor_layout layout;
    wsync_view view;
    wsync_stream stream = NULL;
    if (!PyTuple_CheckExact(pair) || PyTuple_Size(pair) != 2 ||
        !tensor_is_ordinary(PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1), gpu, &layout, &view,
                            &stream)) {
        return Py_NewRef(Py_None);
    }
    PyObject *goes_on =
        add((handle *)object, PyTuple_GetItem(pair, 1), &view, stream, may_change != Py_None);
    if (goes_on != Py_True || addresses == Py_None || !view.data) {
        return goes_on;
    }
    Py_DECREF(goes_on);
    return note_address(addresses, PyTuple_GetItem(pair, 0), &view);
}

static PyObject *producer_finish(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_report *report = NULL;
    handle_begin_call(self);
    wsync_status status = wsync_producer_finish(self->pointer, &report, &error);
    return end_update(self, status, &error, report);
}

static PyObject *give_up(PyObject *object, PyObject *arguments,
                         void (*function)(wsync_producer *, const char *)) {
    handle *self = (handle *)object;
    const char *reason = NULL;
    if (!PyArg_ParseTuple(arguments, "y", &reason)) {
        return NULL;
    }
    bool usable = handle_is_usable(self);
    handle_begin_call(self);
    if (usable) {
        function(self->pointer, reason);
    }
    return handle_end_call(self, WSYNC_OK, NULL);
}

static PyObject *producer_abort(PyObject *object, PyObject *arguments) {
    return give_up(object, arguments, wsync_producer_abort);
}

static PyObject *producer_decline(PyObject *object, PyObject *arguments) {
    return give_up(object, arguments, wsync_producer_decline);
}

static PyObject *meet_ranks(PyObject *object, PyObject *partial) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = producer_meet_ranks(self->pointer, partial == Py_True, &error);
    return handle_end_call(self, status, &error);
}

static PyObject *allow_unused_patterns(PyObject *object, PyObject *allows) {
    handle *self = (handle *)object;
    if (handle_is_usable(self)) {
        producer_allow_unused_patterns(self->pointer, allows == Py_True);
    }
    return Py_NewRef(Py_None);
}

static PyObject *invite_to_snapshots(PyObject *object, PyObject *invites) {
    handle *self = (handle *)object;
    if (handle_is_usable(self)) {
        producer_invite_to_snapshots(self->pointer, invites == Py_True);
    }
    return Py_NewRef(Py_None);
}

static PyObject *producer_release(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_producer_release(self->pointer, &error);
    return handle_end_call(self, status, &error);
}

bool producer_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"endpoint", producer_endpoint, METH_NOARGS, NULL},
        {"register", producer_register, METH_VARARGS, NULL},
        {"unregister", producer_unregister, METH_NOARGS, NULL},
        {"revision", give_revision, METH_NOARGS, NULL},
        {"note_failure", note_failure, METH_VARARGS, NULL},
        {"allow_unused_patterns", allow_unused_patterns, METH_O, NULL},
        {"meet_ranks", meet_ranks, METH_O, NULL},
        {"alert", producer_alert, METH_NOARGS, NULL},
        {"publish", producer_publish, METH_VARARGS, NULL},
        {"decline", producer_decline, METH_VARARGS, NULL},
        {"begin", producer_begin, METH_VARARGS, NULL},
        {"snapshot", producer_snapshot, METH_VARARGS, NULL},
        {"begin_snapshot", producer_begin_snapshot, METH_VARARGS, NULL},
        {"finish_snapshot", producer_finish_snapshot, METH_NOARGS, NULL},
        {"add", producer_add, METH_VARARGS, NULL},
        {"add_ordinary", producer_add_ordinary, METH_VARARGS, NULL},
        {"finish", producer_finish, METH_NOARGS, NULL},
        {"abort", producer_abort, METH_VARARGS, NULL},
        {"release", producer_release, METH_NOARGS, NULL},
        {"survey", producer_survey, METH_NOARGS, NULL},
        {"overview", producer_overview, METH_NOARGS, NULL},
        {"mark_paused", producer_mark_paused, METH_VARARGS, NULL},
        {"invite", producer_invite, METH_VARARGS, NULL},
        {"invite_to_snapshots", invite_to_snapshots, METH_O, NULL},
        {"offer_again", producer_offer_snapshot_again, METH_O, NULL},
        {"offered_tensors", producer_list_offered, METH_NOARGS, NULL},
        {"drop", producer_drop, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_new, producer_new}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"weightsync._native.Producer", sizeof(producer), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    return module_add_type(module, &spec, handle_type()) != NULL;
}
