/* weightsync relay: receives each version once, and serves it to consumers of its own. */
#include "relay/relay.h"

#include "cli/interrupt.h"
#include "cli/options.h"
#include "cli/report_formats.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"

#define PRINT_INTERVAL (20 * MILLISECOND)

static const command_flag flags[] = {
    {"from", "ENDPOINT", "the endpoint of the trainer, or of another relay", true},
    {"from-key-file", "PATH", "the key for that side, in place of --key-file", false},
    {"from-security", "KIND", "for that side, in place of --security", false},
    {"from-transport", "NAME", "for that side, in place of --transport", false},
    {"json", NULL, "print one JSON object for each update that is sent", false},
    {0},
};

static wsync_status read_upstream(const options *given, wsync_settings **upstream,
                                  wsync_error *error) {
    static const char *const keys[][2] = {{"from", "endpoint"},
                                          {"from-key-file", "key_file"},
                                          {"from-security", "security"},
                                          {"from-transport", "transport"}};
    TRY(options_settings(given, WSYNC_ROLE_CONSUMER, upstream, error));
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const char *value = options_text(given, keys[i][0]);
        TRY(value != NULL ? wsync_settings_set(*upstream, keys[i][1], value, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

static wsync_status print_reports(relay *running, bool as_json, wsync_error *error) {
    for (wsync_report *report; (report = relay_take_report(running)) != NULL;) {
        wsync_status status = WSYNC_OK;
        if (as_json) {
            status = report_print_json(
                report, json_pack("{sI}", "version", (json_int_t)report->version), error);
        } else {
            report_print_text(report);
        }
        wsync_report_destroy(report);
        TRY(status);
    }
    return output_flush(error);
}

static wsync_status serve(relay *running, const options *given, wsync_error *error) {
    log_write(WSYNC_LOG_INFO, "relaying from %s on endpoint %s", options_text(given, "from"),
              wsync_producer_endpoint(relay_downstream(running)));
    while (!interrupt_requested()) {
        clock_sleep(PRINT_INTERVAL);
        TRY(print_reports(running, options_has(given, "json"), error));
        TRY(relay_check(running, error));
    }
    return WSYNC_OK;
}

static wsync_status start(relay *made, const options *given, wsync_error *error) {
    wsync_settings *upstream = NULL;
    wsync_settings *downstream = NULL;
    wsync_status status = read_upstream(given, &upstream, error);
    if (status == WSYNC_OK) {
        status = options_settings(given, WSYNC_ROLE_PRODUCER, &downstream, error);
    }
    if (status == WSYNC_OK) {
        status = relay_start(made, upstream, downstream, error);
    }
    wsync_settings_destroy(upstream);
    wsync_settings_destroy(downstream);
    return status;
}

static wsync_status run_relay(const options *given, wsync_error *error) {
    relay *running = NULL;
    TRY(relay_create(&running, error));
    wsync_status status = start(running, given, error);
    if (status == WSYNC_OK) {
        status = serve(running, given, error);
    }
    relay_close(running);
    return status;
}

const command relay_command = {
    .name = "relay",
    .summary = "Receive each version once, and serve it to the consumers of a site or a host",
    .flags = flags,
    .takes_settings = true,
    .run = run_relay,
};
