/* weightsync demo: shows that this machine can sync a model, and how fast. */
#include <inttypes.h>

#include "cli/output.h"
#include "cli/trial/trial.h"
#include "common/base/size_label.h"

enum {
    VERSIONS = 4
};

static const command_flag flags[] = {
    {"json", NULL, "print one JSON object for each version", false},
    {0},
};

static wsync_status print_update(const trial *run, int64_t version, const peer_answer *update,
                                 bool json, wsync_error *error) {
    double seconds = update->times.seconds;
    if (json) {
        return output_json(json_pack("{sI sI sI ss sf sb}", "version", (json_int_t)version, "bytes",
                                     (json_int_t)update->bytes, "consumers",
                                     (json_int_t)run->consumers, "transport", update->transport,
                                     "seconds", seconds, "verified", true),
                           error);
    }
    output_line("version %" PRId64 ": %7.2f ms, %6.1f GB/s over %s; every element verified on %zu "
                "of %zu%s",
                version, seconds * 1e3, (double)update->bytes / seconds / 1e9, update->transport,
                run->consumers, run->consumers, version == 1 ? " (with connecting)" : "");
    if (version == VERSIONS && update->passed_over[0]) {
        output_line("`weightsync doctor` shows which other transports work here.");
    }
    return WSYNC_OK;
}

static wsync_status show(trial *run, const options *given, wsync_error *error) {
    model_shape shape;
    TRY(model_shape_find("small", &shape, error));
    TRY(trial_configure(run, given, error));
    if (!options_has(given, "consumers")) {
        TRY(wsync_settings_set(run->producer_settings, "consumers", "2", error));
    }
    TRY(trial_start(run, error));
    const model_storage source = {.dtype = WSYNC_BFLOAT16};
    TRY(trial_load(run, &shape, &source, NULL, error));
    bool json = options_has(given, "json");
    if (!json) {
        output_line("Syncing %zu tensors (%s) on %s from a producer to %zu consumer process%s.",
                    run->tensors, size_label_of((double)run->bytes).text,
                    trial_describe_end(&run->producer).text, run->consumers,
                    run->consumers == 1 ? "" : "es");
    }
    for (int64_t version = 1; version <= VERSIONS; version++) {
        peer_answer update;
        TRY(trial_update(run, version, &update, error));
        TRY(print_update(run, version, &update, json, error));
    }
    return WSYNC_OK;
}

static wsync_status run_demo(const options *given, wsync_error *error) {
    /* Each process would log the transport that the results name. */
    if (!options_has(given, "verbose") && !options_has(given, "quiet")) {
        output_start_log(WSYNC_LOG_WARNING);
    }
    trial run = {0};
    wsync_status status = show(&run, given, error);
    trial_close(&run);
    return status;
}

const command demo_command = {
    .name = "demo",
    .summary = "Sync a few versions of a small model to two consumers, and verify them",
    .flags = flags,
    .takes_settings = true,
    .run = run_demo,
};
