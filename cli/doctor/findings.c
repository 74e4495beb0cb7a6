#include "cli/doctor/findings.h"

#include <stdio.h>

#include "cli/output.h"
#include "common/base/memory.h"
#include "common/device/device.h"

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

/* ---- JSON ---- */

static json_t *list_transports(const finding *all) {
    json_t *list = json_object();
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        bool works = all[kind].failure.status == WSYNC_OK;
        if (all[kind].was_tried) {
            json_object_set_new(list, transport_name(kind),
                                json_pack("{sb ss sf}", "works", works, "reason",
                                          works ? "" : all[kind].failure.message,
                                          "bytes_per_second", all[kind].bytes_per_second));
        }
    }
    return list;
}

static const char *name_or_null(transport_kind kind) {
    return kind != TRANSPORT_AUTO ? transport_name(kind) : NULL;
}

static wsync_status print_json(const findings *self, json_t *gpus, wsync_error *error) {
    json_t *pairs = json_array();
    for (const card_pair *next = self->cards; next < self->cards + self->card_pair_count; next++) {
        json_array_append_new(
            pairs,
            json_pack("{ss ss sb so}", "producer", device_name(WSYNC_CUDA(next->producer)).text,
                      "consumer", device_name(WSYNC_CUDA(next->consumer)).text, "masked",
                      next->is_masked, "transports", list_transports(next->findings)));
    }
    return output_json(json_pack("{ss sO so ss? ss? so}", "release", wsync_version(), "gpus", gpus,
                                 "transports", list_transports(self->first.findings), "auto",
                                 name_or_null(self->choice), "auto_if_trusted",
                                 name_or_null(self->trusted), "pairs", pairs),
                       error);
}

/* ---- Text ---- */

static void print_first(const findings *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        const finding *found = &self->first.findings[kind];
        if (found->failure.status == WSYNC_OK) {
            output_line("%-13sworks, %.2f GB/s", transport_name(kind),
                        found->bytes_per_second / 1e9);
        } else {
            output_line("%-13sdoes not work: %s", transport_name(kind), found->failure.message);
        }
    }
    if (self->choice != TRANSPORT_AUTO) {
        output_line("%-13stakes %s %s", "auto", transport_name(self->choice),
                    self->is_between_hosts ? "between these hosts" : "here");
    }
    if (self->trusted != self->choice) {
        output_line("%-13swould take %s with security = trusted-network at both ends", "auto",
                    transport_name(self->trusted));
    }
}

/* Gives the reason's number among the distinct ones, from 1. */
static size_t number_reason(json_t *reasons, const char *reason) {
    size_t index = 0;
    while (index < json_array_size(reasons) &&
           strcmp(json_string_value(json_array_get(reasons, index)), reason) != 0) {
        index++;
    }
    if (index == json_array_size(reasons)) {
        json_array_append_new(reasons, json_string(reason));
    }
    return index + 1;
}

enum {
    COLUMN = 13
};

static bool has_column(const findings *self, transport_kind kind) {
    bool was_tried = false;
    for (size_t i = 0; i < self->card_pair_count; i++) {
        was_tried |= self->cards[i].findings[kind].was_tried;
    }
    return was_tried;
}

/* With no `row`, the heading. */
static void print_row(const findings *self, const card_pair *row, json_t *reasons) {
    char line[COLUMN * (TRANSPORT_COUNT + 3)] = "GB/s";
    if (row != NULL) {
        snprintf(line, sizeof line, "cuda:%d to cuda:%d%s", row->producer, row->consumer,
                 row->is_masked ? ", masked" : "");
    }
    size_t column = 2;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        const finding *found = row != NULL ? &row->findings[kind] : NULL;
        char cell[32] = "not tried";
        if (!has_column(self, kind)) {
            continue;
        }
        if (found == NULL) {
            snprintf(cell, sizeof cell, "%s", transport_name(kind));
        } else if (found->was_tried && found->failure.status == WSYNC_OK) {
            snprintf(cell, sizeof cell, "%.2f", found->bytes_per_second / 1e9);
        } else if (found->was_tried) {
            snprintf(cell, sizeof cell, "see (%zu)",
                     number_reason(reasons, found->failure.message));
        }
        size_t used = strlen(line);
        snprintf(line + used, sizeof line - used, "%*s", (int)(++column * COLUMN - used), cell);
    }
    output_line("%s", line);
}

static void print_cards(const findings *self) {
    json_t *reasons = json_array();
    output_line("%s", "");
    print_row(self, NULL, reasons);
    for (size_t i = 0; i < self->card_pair_count; i++) {
        print_row(self, &self->cards[i], reasons);
    }
    for (size_t i = 0; i < json_array_size(reasons); i++) {
        output_line("(%zu) %s", i + 1, json_string_value(json_array_get(reasons, i)));
    }
    json_decref(reasons);
}

static void print_text(const findings *self, json_t *gpus) {
    output_line("weightsync %s", wsync_version());
    size_t index = 0;
    json_t *each = NULL;
    json_array_foreach(gpus, index, each) {
        output_line("%-13s%s, %s", text_at(each, "device"), text_at(each, "name"),
                    text_at(each, "uuid"));
    }
    print_first(self);
    if (self->card_pair_count > 0) {
        print_cards(self);
    }
}

wsync_status findings_print(const findings *self, bool as_json, wsync_error *error) {
    json_t *gpus = list_gpus();
    wsync_status status = WSYNC_OK;
    if (as_json) {
        status = print_json(self, gpus, error);
    } else {
        print_text(self, gpus);
    }
    json_decref(gpus);
    return status;
}
