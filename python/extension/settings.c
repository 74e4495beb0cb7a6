#include "python/extension/settings.h"

#include "common/settings/settings_table.h"
#include "common/transport/resources.h"

bool settings_read(wsync_role role, PyObject *file, PyObject *values, wsync_settings **made) {
    const char *path = NULL;
    if (file != Py_None && !PyArg_Parse(file, "y", &path)) {
        return false;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = wsync_settings_create(role, made, &error);
    if (status == WSYNC_OK && path) {
        status = wsync_settings_load(*made, path, &error);
    }
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t at = 0; status == WSYNC_OK && PyDict_Next(values, &at, &key, &value);) {
        const char *key_text = module_utf8(key, "a setting's name");
        const char *value_text = key_text ? module_utf8(value, key_text) : NULL;
        if (!value_text) {
            return false;
        }
        status = wsync_settings_set(*made, key_text, value_text, &error);
    }
    if (status != WSYNC_OK) {
        module_raise(status, "%s", error.message);
    }
    return status == WSYNC_OK;
}

static PyObject *list_values(wsync_settings *chosen) {
    wsync_error error = WSYNC_ERROR_INIT;
    settings values = *settings_values(chosen);
    if (resources_resolve_rank(&values, &error) != WSYNC_OK ||
        (values.role == WSYNC_ROLE_CONSUMER &&
         resources_check_replica(&values, &error) != WSYNC_OK)) {
        return module_raise(error.status, "%s", error.message);
    }
    PyObject *texts = PyDict_New();
    for (size_t i = 0; texts && wsync_settings_key(i); i++) {
        const char *value = NULL;
        PyObject *text =
            wsync_settings_get(chosen, wsync_settings_key(i), &value, NULL, &error) == WSYNC_OK
                ? module_text(value)
                : module_raise(error.status, "%s", error.message);
        if (!text || PyDict_SetItemString(texts, wsync_settings_key(i), text) < 0) {
            Py_CLEAR(texts);
        }
        Py_XDECREF(text);
    }
    return texts;
}

/* Takes whether they are a producer's, the file and the dict. */
static PyObject *settings_in_effect(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int is_producer = 0;
    PyObject *file = NULL;
    PyObject *values = NULL;
    if (!PyArg_ParseTuple(arguments, "pOO!", &is_producer, &file, &PyDict_Type, &values)) {
        return NULL;
    }
    wsync_settings *chosen = NULL;
    wsync_role role = is_producer ? WSYNC_ROLE_PRODUCER : WSYNC_ROLE_CONSUMER;
    PyObject *texts = settings_read(role, file, values, &chosen) ? list_values(chosen) : NULL;
    wsync_settings_destroy(chosen);
    return texts;
}

static PyObject *seconds_of(PyObject *Py_UNUSED(module), PyObject *duration) {
    const char *text = module_utf8(duration, "a duration");
    if (!text) {
        return NULL;
    }
    /* The text is parsed as accept_timeout, since that setting allows durations down to 0. */
    settings parsed = {0};
    wsync_error error = WSYNC_ERROR_INIT;
    if (setting_parse(settings_find("accept_timeout"), text, &parsed, &error) != WSYNC_OK) {
        return module_raise(error.status, "%R is not a duration, such as 30s or 10min", duration);
    }
    return PyFloat_FromDouble(clock_seconds(parsed.accept_timeout));
}

bool settings_install(PyObject *module) {
    static PyMethodDef functions[] = {
        {"settings_in_effect", settings_in_effect, METH_VARARGS, NULL},
        {"seconds_of", seconds_of, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
