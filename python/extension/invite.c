/* The producer's calls that any thread may make, without holding the handle.
 *
 * They keep the GIL, so that no other thread can close the handle meanwhile. They only take a lock
 * whose holders never need the GIL. */
#include "python/extension/producer.h"

#include "python/extension/handle.h"

static PyObject *describe_status(const wsync_consumer_status *consumer) {
    return Py_BuildValue("KNiiLiN", (unsigned long long)consumer->id, module_text(consumer->name),
                         (int)consumer->connection, (int)consumer->state,
                         (long long)consumer->version, (int)consumer->step,
                         module_text(consumer->error));
}

PyObject *producer_survey(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_survey *survey = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    if (wsync_producer_survey(self->pointer, &survey, &error) != WSYNC_OK) {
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
