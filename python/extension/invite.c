/* The producer's calls that any thread may make, without holding the handle.
 *
 * They keep the GIL, so that no other thread can close the handle meanwhile. They only take a lock
 * whose holders never need the GIL. */
#include "python/extension/producer.h"

#include "common/base/clock.h"
#include "common/protocol/status.h"
#include "producer/language_binding.h"
#include "python/extension/handle.h"
#include "python/extension/tensors/tensor.h"

static PyObject *describe_status(const wsync_consumer_status *consumer) {
    return Py_BuildValue("KNiiLiN", (unsigned long long)consumer->id, module_text(consumer->name),
                         (int)consumer->connection, (int)consumer->state,
                         (long long)consumer->version, (int)consumer->step,
                         module_text(consumer->error));
}

PyObject *producer_describe_consumers(wsync_producer *asked) {
    wsync_survey *survey = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    if (wsync_producer_survey(asked, &survey, &error) != WSYNC_OK) {
        return module_raise(error.status, "%s", error.message);
    }
    PyObject *rows = PyList_New((Py_ssize_t)survey->consumer_count);
    for (size_t i = 0; rows && i < survey->consumer_count; i++) {
        PyObject *row = describe_status(survey->consumers[i]);
        if (!row || PyList_SetItem(rows, (Py_ssize_t)i, row) < 0) {
            Py_CLEAR(rows);
        }
    }
    wsync_survey_destroy(survey);
    return rows;
}

PyObject *producer_survey(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    return handle_check(self) ? producer_describe_consumers(self->pointer) : NULL;
}

static PyObject *text_of(span text) {
    return PyUnicode_DecodeUTF8(text.data, (Py_ssize_t)text.size, "backslashreplace");
}

static PyObject *list_rows(span rest) {
    PyObject *rows = PyList_New(0);
    wsync_error error = WSYNC_ERROR_INIT;
    while (rows && rest.size > 0) {
        status_row row;
        PyObject *made =
            codec_decode_next(&status_row_schema, &rest, &row, &error) != WSYNC_OK
                ? module_raise(error.status, "%s", error.message)
                : Py_BuildValue("NNNNNNLKd", text_of(row.name), text_of(row.relay),
                                text_of(row.replica), text_of(row.connection), text_of(row.state),
                                text_of(row.transport), (long long)row.version,
                                (unsigned long long)row.lag, clock_seconds(row.lag_time));
        if (!made || PyList_Append(rows, made) < 0) {
            Py_CLEAR(rows);
        }
        Py_XDECREF(made);
    }
    return rows;
}

static PyObject *describe_totals(const status_totals *totals) {
    typedef unsigned long long count;
    return Py_BuildValue(
        "{sKsKsKsK}{sKsKsK}{sdsdsd}KKNd", "ok", (count)totals->ok, "degraded",
        (count)totals->degraded, "failed", (count)totals->failed, "superseded",
        (count)totals->superseded, "trainer", (count)totals->trainer_failures, "accept",
        (count)totals->accept_failures, "transfer", (count)totals->transfer_failures, "waiting",
        clock_seconds(totals->waiting_time), "planning", clock_seconds(totals->planning_time),
        "copying", clock_seconds(totals->copying_time), (count)totals->tensor_bytes,
        (count)totals->wire_bytes,
        PyBytes_FromStringAndSize(totals->syncs.data, (Py_ssize_t)totals->syncs.size),
        clock_seconds(totals->since_update));
}

PyObject *producer_describe_overview(wsync_producer *producer) {
    blob encoded = {0};
    status_head head;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = producer_describe(producer, &encoded, &error);
    span rest = blob_span(&encoded);
    if (status == WSYNC_OK) {
        status = codec_decode_next(&status_head_schema, &rest, &head, &error);
    }
    PyObject *result =
        status != WSYNC_OK
            ? module_raise(status, "%s", error.message)
            : Py_BuildValue("KLKNN", (unsigned long long)head.versions, (long long)head.version,
                            (unsigned long long)head.consumers, list_rows(rest),
                            describe_totals(&head.totals));
    blob_destroy(&encoded);
    return result;
}

PyObject *producer_overview(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    return handle_is_usable(self) ? producer_describe_overview(self->pointer) : Py_NewRef(Py_None);
}

static PyObject *result_of(wsync_status status, const wsync_error *error) {
    return status == WSYNC_OK ? Py_NewRef(Py_None) : module_raise(status, "%s", error->message);
}

PyObject *producer_invite(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    PyObject *tuple = NULL;
    int awaited = 0;
    if (!PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &tuple, &awaited) ||
        !handle_check(self)) {
        return NULL;
    }
    size_t count = 0;
    uint64_t *ids = module_numbers(tuple, &count);
    if (!ids) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = wsync_producer_invite(self->pointer, ids, count, awaited, &error);
    free(ids);
    return result_of(status, &error);
}

PyObject *producer_drop(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    PyObject *tuple = NULL;
    const char *reason = NULL;
    if (!PyArg_ParseTuple(arguments, "O!y", &PyTuple_Type, &tuple, &reason) ||
        !handle_check(self)) {
        return NULL;
    }
    size_t count = 0;
    uint64_t *ids = module_numbers(tuple, &count);
    if (!ids) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = wsync_producer_drop(self->pointer, ids, count, reason, &error);
    free(ids);
    return result_of(status, &error);
}

/* Gives a list of descriptions, or None. */
PyObject *producer_list_offered(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    const manifest *tensors = producer_offered_tensors(self->pointer);
    if (!tensors) {
        return Py_NewRef(Py_None);
    }
    PyObject *list = PyList_New((Py_ssize_t)tensors->count);
    for (size_t i = 0; list && i < tensors->count; i++) {
        wsync_view view = manifest_view(tensors, i);
        PyObject *item = tensor_describe(&view);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

PyObject *producer_offer_snapshot_again(PyObject *object, PyObject *version) {
    handle *self = (handle *)object;
    long long number = PyLong_AsLongLong(version);
    if (PyErr_Occurred() || !handle_check(self)) {
        return NULL;
    }
    wsync_delivery *made = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = producer_offer_again(self->pointer, number, &made, &error);
    return status == WSYNC_OK ? delivery_wrap(made) : result_of(status, &error);
}

PyObject *producer_mark_paused(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    const char *engine = NULL;
    int is_paused = 0;
    if (!PyArg_ParseTuple(arguments, "sp", &engine, &is_paused)) {
        return NULL;
    }
    /* A driver whose producer has been closed still goes on to resume its engines. */
    if (!handle_is_usable(self)) {
        return Py_NewRef(Py_None);
    }
    wsync_error error = WSYNC_ERROR_INIT;
    return result_of(producer_note_pause(self->pointer, engine, is_paused, &error), &error);
}
