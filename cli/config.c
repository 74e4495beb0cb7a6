/* weightsync config: the settings in effect. */
#include "cli/options.h"
#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/settings/settings_table.h"

/* Sizes are in bytes and durations in seconds, as a bare number is when it is read back. */
static json_t *json_of_setting(const setting_row *row, const settings *values) {
    int64_t number = 0;
    if (!setting_number(row, values, &number)) {
        char text[SETTINGS_TEXT_BYTES];
        setting_format(row, values, text);
        return output_json_text(text);
    }
    if (row->type->kind == SETTING_BOOLEAN) {
        return json_boolean(number);
    }
    if (row->type->kind == SETTING_DURATION) {
        return json_real(clock_seconds(number));
    }
    return json_integer(number);
}

static wsync_status print_json(const settings *values, wsync_error *error) {
    json_t *object = json_object();
    for (const setting_row *row = settings_table; row < settings_table + SETTINGS_COUNT; row++) {
        if (json_object_set_new(object, row->key, json_of_setting(row, values)) != 0) {
            json_decref(object);
            return error_no_memory(error);
        }
    }
    return output_json(object, error);
}

static wsync_status print_origins(wsync_settings *source, wsync_error *error) {
    for (const setting_row *row = settings_table; row < settings_table + SETTINGS_COUNT; row++) {
        const char *value = NULL;
        const char *origin = NULL;
        TRY(wsync_settings_get(source, row->key, &value, &origin, error));
        output_line("%-15s %-24s (%s)", row->key, *value ? value : "\"\"", origin);
    }
    return WSYNC_OK;
}

static wsync_status run_config(const options *given, wsync_error *error) {
    static const char *const names[] = {"producer", "consumer", NULL};
    static const wsync_role roles[] = {WSYNC_ROLE_PRODUCER, WSYNC_ROLE_CONSUMER};
    int chosen = -1;
    TRY(options_word(given, "role", names, &chosen, error));
    wsync_role role = chosen < 0 ? WSYNC_ROLE_NONE : roles[chosen];
    wsync_settings *source = NULL;
    TRY(options_settings(given, role, &source, error));
    wsync_status status = WSYNC_OK;
    if (options_has(given, "json")) {
        status = print_json(settings_values(source), error);
    } else {
        status = print_origins(source, error);
        if (chosen < 0 && options_has(given, "config")) {
            log_write(WSYNC_LOG_INFO, "add --role to apply the producer or consumer section too");
        }
    }
    wsync_settings_destroy(source);
    return status;
}

const command config_command = {
    .name = "config",
    .summary = "Print the settings in effect, and where each came from",
    .flags =
        (const command_flag[]){
            {"role", "ROLE", "apply the file's section for producer or consumer too", false},
            {"json", NULL, "print one flat JSON object, in bytes and seconds", false},
            {0},
        },
    .takes_settings = true,
    .run = run_config,
};
