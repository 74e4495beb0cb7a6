/* weightsync doctor: tries each transport between two real processes, and says how it went. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/interrupt.h"
#include "cli/output.h"
#include "cli/trial/trial.h"
#include "common/device/device.h"
#include "common/transport/transport.h"

static const command_flag flags[] = {
    {"json", NULL, "print the findings as one JSON object", false},
    {0},
};

static wsync_status force(wsync_settings *configured, transport_kind kind, wsync_error *error) {
    if (transport_ops_of(kind)->needs_gpus && settings_values(configured)->device == DEVICE_AUTO) {
        TRY(wsync_settings_set(configured, "device", "cuda", error));
    }
    if (settings_values(configured)->chunk_size == 0) {
        TRY(wsync_settings_set(configured, "chunk_size", "1MiB", error));
    }
    TRY(wsync_settings_set(configured, "consumers", "1", error));
    TRY(wsync_settings_set(configured, "dtype", "auto", error));
    return wsync_settings_set(configured, "transport", transport_name(kind), error);
}

/* In a child, because a process that has used CUDA cannot fork others that use it. */
static int count_gpus(void) {
    pid_t child = fork();
    if (child == 0) {
        int count = 0;
        _exit(device_gpus()->count(&count, NULL) == WSYNC_OK ? SMALLER(count, UINT8_MAX) : 0);
    }
    int status = 0;
    bool ended = child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status);
    return ended ? WEXITSTATUS(status) : 0;
}

static wsync_device device_of(const wsync_settings *configured) {
    int32_t device = settings_values(configured)->device;
    return device == DEVICE_ANY_GPU ? WSYNC_CUDA(0) : device;
}

/* NCCL refuses two ranks on one GPU, so give the consumer another. With only one GPU, the doctor
 * reports that refusal. */
static wsync_status separate_gpus(trial *run, wsync_error *error) {
    wsync_device taken = device_of(run->producer_settings);
    bool is_shared = taken != WSYNC_CPU && taken == device_of(run->consumer_settings);
    if (!is_shared || count_gpus() < 2) {
        return WSYNC_OK;
    }
    wsync_device other = WSYNC_CUDA(taken == WSYNC_CUDA(0) ? 1 : 0);
    return wsync_settings_set(run->consumer_settings, "device", device_name(other).text, error);
}

static wsync_status send_sample(trial *run, const options *given, transport_kind kind,
                                wsync_error *error) {
    model_shape shape;
    TRY(model_shape_find("small", &shape, error));
    shape.layers = 1;
    shape.vocabulary = 256;
    TRY(trial_configure(run, given, error));
    TRY(force(run->producer_settings, kind, error));
    TRY(force(run->consumer_settings, kind, error));
    TRY(transport_ops_of(kind)->needs_own_gpu ? separate_gpus(run, error) : WSYNC_OK);
    /* Over a local socket it would try neither the network nor the key. */
    if (transport_has_receiver(kind) && !transport_ops_of(kind)->needs_gpus &&
        !options_has(given, "endpoint")) {
        TRY(wsync_settings_set(run->producer_settings, "endpoint", "tcp://127.0.0.1:0", error));
    }
    TRY(trial_start(run, error));
    const model_storage source = {.dtype = WSYNC_BFLOAT16};
    TRY(trial_load(run, &shape, &source, NULL, error));
    peer_answer update;
    return trial_update(run, 1, &update, error);
}

/* `result` is the first failure, if any. */
static json_t *try_transport(const options *given, transport_kind kind, wsync_error *result) {
    trial run = {0};
    *result = (wsync_error)WSYNC_ERROR_INIT;
    result->status = send_sample(&run, given, kind, result);
    trial_close(&run);
    return json_pack("{sb ss}", "works", result->status == WSYNC_OK, "reason",
                     result->status == WSYNC_OK ? "" : result->message);
}

/* After the trials, since it uses CUDA in this process. */
static json_t *list_gpus(void) {
    json_t *list = json_array();
    int count = 0;
    if (device_gpus()->count(&count, NULL) != WSYNC_OK) {
        return list;
    }
    for (int i = 0; i < count; i++) {
        gpu_uuid uuid;
        char name[256];
        if (device_gpus()->describe(WSYNC_CUDA(i), &uuid, name, sizeof name, NULL) == WSYNC_OK) {
            json_array_append_new(list,
                                  json_pack("{ss ss ss}", "device", device_name(WSYNC_CUDA(i)).text,
                                            "name", name, "uuid", device_uuid_text(&uuid).text));
        }
    }
    return list;
}

static const char *text_at(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static void print_text(json_t *gpus, json_t *transports, const char *choice) {
    output_line("weightsync %s", wsync_version());
    size_t index = 0;
    const char *name = NULL;
    json_t *each = NULL;
    json_array_foreach(gpus, index, each) {
        output_line("%-13s%s, %s", text_at(each, "device"), text_at(each, "name"),
                    text_at(each, "uuid"));
    }
    json_object_foreach(transports, name, each) {
        bool works = json_is_true(json_object_get(each, "works"));
        output_line("%-13s%s%s", name,
                    works ? "works" : "does not work: ", text_at(each, "reason"));
    }
    if (choice) {
        output_line("%-13stakes %s here", "auto", choice);
    }
}

static wsync_status run_doctor(const options *given, wsync_error *error) {
    wsync_settings *configured = NULL;
    TRY(options_settings(given, WSYNC_ROLE_PRODUCER, &configured, error));
    transport_kind named = settings_values(configured)->transport;
    wsync_settings_destroy(configured);
    if (!options_has(given, "verbose")) {
        output_start_log(WSYNC_LOG_ERROR);
    }

    json_t *transports = json_object();
    const char *choice = NULL;
    wsync_error results[TRANSPORT_COUNT];
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        json_object_set_new(transports, transport_name(kind),
                            try_transport(given, kind, &results[kind]));
        choice = !choice && results[kind].status == WSYNC_OK ? transport_name(kind) : choice;
    }
    json_t *gpus = list_gpus();
    wsync_status status = interrupt_check(error);
    if (status == WSYNC_OK && options_has(given, "json")) {
        status = output_json(json_pack("{ss sO sO ss?}", "release", wsync_version(), "gpus", gpus,
                                       "transports", transports, "auto", choice),
                             error);
    } else if (status == WSYNC_OK) {
        print_text(gpus, transports, choice);
    }
    json_decref(gpus);
    json_decref(transports);
    TRY(status);
    if (named != TRANSPORT_AUTO && results[named].status != WSYNC_OK) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the settings name %s, which does not work here", transport_name(named));
    }
    return choice ? WSYNC_OK : error_set(error, WSYNC_ERR_TRANSPORT, "no transport works here");
}

const command doctor_command = {
    .name = "doctor",
    .summary = "Say which transports work on this machine, and why the others do not",
    .flags = flags,
    .takes_settings = true,
    .run = run_doctor,
};
