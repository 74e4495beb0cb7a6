#include "cli/doctor/engine.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"
#include "cli/output.h"
#include "common/base/clock.h"
#include "producer/send/tensor_list.h"

/* It must not find a folder called weightsync in the working directory. */
#define SCRIPT                                                                                     \
    "import sys\n"                                                                                 \
    "sys.path[:] = filter(None, sys.path)\n"                                                       \
    "try:\n"                                                                                       \
    "    from weightsync.integrations._doctor import main\n"                                       \
    "except ImportError as error:\n"                                                               \
    "    sys.exit(f'weightsync: error: --engine needs the Python package in {sys.executable} '\n"  \
    "             f'({error}); pip install it there, or set WEIGHTSYNC_PYTHON')\n"                 \
    "sys.exit(main())\n"

wsync_status engine_check_flags(const options *given, wsync_error *error) {
    static const char *const needs[][2] = {{"model", "engine"},
                                           {"api-key-file", "engine"},
                                           {"ignore", "model"},
                                           {"spare", "model"},
                                           {"unpack-experts", "model"}};
    static const char *const of_transports[] = {"listen", "connect", "bytes"};
    for (size_t i = 0; i < COUNT_OF(needs); i++) {
        if (options_has(given, needs[i][0]) && !options_has(given, needs[i][1])) {
            return error_usage(error, "--%s needs --%s", needs[i][0], needs[i][1]);
        }
    }
    for (size_t i = 0; i < COUNT_OF(of_transports); i++) {
        if (options_has(given, "engine") && options_has(given, of_transports[i])) {
            return error_usage(error, "--%s tests transports; give it in a run without --engine",
                               of_transports[i]);
        }
    }
    return WSYNC_OK;
}

static wsync_status add_rows(const manifest *sent, json_t *rows, wsync_error *error) {
    for (size_t i = 0; i < sent->count; i++) {
        json_t *shape = json_array();
        for (int dim = 0; dim < sent->entries[i].ndim; dim++) {
            json_array_append_new(shape, json_integer(manifest_shape(sent, i)[dim]));
        }
        json_t *row = json_pack("[sso]", manifest_name(sent, i),
                                wsync_dtype_name(sent->entries[i].dtype), shape);
        if (json_array_append_new(rows, row) != 0) {
            return error_no_memory(error);
        }
    }
    return WSYNC_OK;
}

/* As a producer with these settings would offer them, so with its casts and FP8's scales. */
static wsync_status list_tensors(const char *path, const settings *values, json_t *rows,
                                 wsync_error *error) {
    checkpoint *model = NULL;
    TRY(checkpoint_open(path, &model, error));
    dtype_rules rules = {0};
    tensor_list listed = {0};
    wsync_status status = dtype_rules_init(&rules, values, error);
    if (status == WSYNC_OK) {
        status = tensor_list_create(&listed, model->views, model->count, false, &rules, error);
    }
    status = status == WSYNC_OK ? dtype_rules_check_full(&rules, &listed.sent, error) : status;
    status = status == WSYNC_OK ? add_rows(&listed.sent, rows, error) : status;
    tensor_list_destroy(&listed);
    dtype_rules_destroy(&rules);
    checkpoint_close(model);
    return status;
}

static json_t *text_of(const options *given, const char *flag) {
    return options_has(given, flag) ? output_json_text(options_text(given, flag)) : json_null();
}

/* The order goes in a file, since a model's names are too many for a command line. */
static wsync_status run_python(const json_t *order, wsync_error *error) {
    FILE *file = tmpfile();
    if (file == NULL) {
        return error_from_errno(error, "cannot make a temporary file");
    }
    if (json_dumpf(order, file, JSON_COMPACT) != 0 || fflush(file) != 0 ||
        fseek(file, 0, SEEK_SET) != 0) {
        error_write_errno(error, "cannot write a temporary file");
        (void)fclose(file);
        return WSYNC_ERR_RESOURCE;
    }
    char descriptor[16];
    (void)snprintf(descriptor, sizeof descriptor, "%d", fileno(file));
    const char *python = getenv("WEIGHTSYNC_PYTHON");
    python = python != NULL && *python != '\0' ? python : "python3";
    execlp(python, python, "-c", SCRIPT, descriptor, (char *)NULL);
    error_write(error, WSYNC_ERR_RESOURCE,
                "--engine needs Python, and %s does not run (%s); set WEIGHTSYNC_PYTHON to one "
                "that has the weightsync package",
                python, strerror(errno));
    (void)fclose(file);
    return WSYNC_ERR_RESOURCE;
}

wsync_status engine_examine(const options *given, const settings *values, wsync_error *error) {
    json_t *order = json_pack(
        "{so so so so sb sb so s[]}", "urls", text_of(given, "engine"), "api_key_file",
        text_of(given, "api-key-file"), "ignore", text_of(given, "ignore"), "spare",
        text_of(given, "spare"), "unpack_experts", options_has(given, "unpack-experts"), "json",
        options_has(given, "json"), "timeout",
        options_has(given, "timeout") ? json_real(clock_seconds(values->timeout)) : json_null(),
        "tensors");
    wsync_status status = order != NULL ? WSYNC_OK : error_no_memory(error);
    if (status == WSYNC_OK && options_has(given, "model")) {
        status = list_tensors(options_text(given, "model"), values,
                              json_object_get(order, "tensors"), error);
    }
    status = status == WSYNC_OK ? run_python(order, error) : status;
    json_decref(order);
    return status;
}
