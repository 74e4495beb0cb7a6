/* weightsync doctor: moves and verifies bytes by each transport between real processes, and says
 * how it went. */
#include <stdlib.h>

#include "cli/doctor/engine.h"
#include "cli/doctor/findings.h"
#include "cli/doctor/two_hosts.h"
#include "cli/output.h"
#include "common/transport/transport.h"

static const command_flag flags[] = {
    {"listen", "ENDPOINT",
     "test the way to another host, which runs --connect; also uses the next port", false},
    {"connect", "ENDPOINT", "test the way from the host that runs --listen at this tcp://HOST:PORT",
     false},
    {"bytes", "N", "how many to move in each update (128 MiB between GPUs, and otherwise 16 MiB)",
     false},
    {"engine", "URLS", "instead, check these comma-separated servers of vLLM or SGLang", false},
    {"api-key-file", "FILE", "with --engine: a file that holds the servers' key", false},
    {"model", "PATH", "with --engine: check that this checkpoint's names would load", false},
    {"ignore", "PATTERNS", "with --model: the engine's weights that are not sent", false},
    {"spare", "PATTERNS", "with --model: the tensors that the engine may do without", false},
    {"unpack-experts", NULL, "with --model: as Sglang's unpack_experts", false},
    {"json", NULL, "print the findings as one JSON object", false},
    {0},
};

/* What `auto` would take between two such ends. One consumer on another host prefers to read. */
static transport_kind choose(const finding *all, host_facts producer, host_facts consumer) {
    transport_kind order[TRANSPORT_COUNT];
    transport_order(producer.host != consumer.host, order);
    producer.trust.names_transport = consumer.trust.names_transport = false;
    for (size_t i = 0; i < TRANSPORT_COUNT; i++) {
        bool is_refused =
            order[i] == TRANSPORT_RDMA && (producer.has_ucx_over_tcp || consumer.has_ucx_over_tcp);
        if (all[order[i]].failure.status == WSYNC_OK && !is_refused &&
            transport_check_trust(order[i], producer.trust, consumer.trust, NULL) == WSYNC_OK) {
            return order[i];
        }
    }
    return TRANSPORT_AUTO;
}

static int by_cards(const void *left, const void *right) {
    const card_pair *a = left;
    const card_pair *b = right;
    return a->producer != b->producer ? a->producer - b->producer : a->consumer - b->consumer;
}

static wsync_status try_cards(const options *given, int gpus, findings *found, wsync_error *error) {
    size_t count = (size_t)gpus * (size_t)(gpus - 1);
    found->cards = calloc(count, sizeof *found->cards);
    if (found->cards == NULL) {
        return error_no_memory(error);
    }
    TRY(this_host_try_cards(given, gpus, found->first.bytes, found->cards, error));
    qsort(found->cards, count, sizeof *found->cards, by_cards);
    found->card_pair_count = count;
    return WSYNC_OK;
}

static wsync_status examine(const options *given, const settings *values, findings *found,
                            wsync_error *error) {
    const char *listen = options_text(given, "listen");
    const char *connect = options_text(given, "connect");
    if (listen != NULL && connect != NULL) {
        return error_usage(error, "give --listen on one host, and --connect on the other");
    }
    int64_t bytes = 0;
    TRY(options_integer(given, "bytes", 4096, INT64_C(1) << 40, &bytes, error));
    int gpus = worker_count_gpus();
    found->first.bytes = (uint64_t)bytes;
    wsync_device device = values->device >= WSYNC_CPU                  ? values->device
                          : values->device == DEVICE_AUTO && gpus == 0 ? WSYNC_CPU
                                                                       : WSYNC_CUDA(0);
    host_facts facts[2] = {host_facts_of(values), host_facts_of(values)};
    found->is_between_hosts = listen != NULL || connect != NULL;
    if (found->is_between_hosts) {
        TRY(two_hosts_try(given, listen != NULL ? listen : connect, listen != NULL, device,
                          &found->first, facts, error));
    } else {
        TRY(this_host_try(given, device, gpus, &found->first, error));
        TRY(gpus > 1 && device != WSYNC_CPU ? try_cards(given, gpus, found, error) : WSYNC_OK);
    }
    found->choice = choose(found->first.findings, facts[0], facts[1]);
    facts[0].trust.trusts_network = facts[1].trust.trusts_network = true;
    found->trusted = choose(found->first.findings, facts[0], facts[1]);
    return WSYNC_OK;
}

static wsync_status judge_pair(const finding *all, transport_kind named, wsync_error *error) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (all[kind].failure.status == WSYNC_ERR_CORRUPT) {
            return error_set(error, WSYNC_ERR_CORRUPT, "%s delivered wrong bytes",
                             transport_name(kind));
        }
        if (kind == named && all[kind].failure.status != WSYNC_OK) {
            return error_set(error, WSYNC_ERR_TRANSPORT,
                             "the settings name %s, which does not work here; set transport = "
                             "auto, or one that works",
                             transport_name(named));
        }
    }
    return WSYNC_OK;
}

static wsync_status judge(const findings *found, transport_kind named, wsync_error *error) {
    TRY(judge_pair(found->first.findings, named, error));
    for (size_t i = 0; i < found->card_pair_count; i++) {
        TRY(judge_pair(found->cards[i].findings, named, error));
    }
    return found->choice != TRANSPORT_AUTO || named != TRANSPORT_AUTO
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_TRANSPORT,
                           "no transport that auto may take works here");
}

static wsync_status run_doctor(const options *given, wsync_error *error) {
    TRY(engine_check_flags(given, error));
    wsync_settings *configured = NULL;
    TRY(options_settings(given, WSYNC_ROLE_PRODUCER, &configured, error));
    const settings *values = settings_values(configured);
    if (!options_has(given, "verbose")) {
        output_start_log(WSYNC_LOG_ERROR);
    }
    findings found = {0};
    wsync_status status = options_has(given, "engine") ? engine_examine(given, values, error)
                                                       : examine(given, values, &found, error);
    status =
        status == WSYNC_OK ? findings_print(&found, options_has(given, "json"), error) : status;
    status = status == WSYNC_OK ? judge(&found, values->transport, error) : status;
    free(found.cards);
    wsync_settings_destroy(configured);
    return status;
}

const command doctor_command = {
    .name = "doctor",
    .summary = "Test each transport on this machine or between two, or check an engine's server",
    .flags = flags,
    .takes_settings = true,
    .run = run_doctor,
};
