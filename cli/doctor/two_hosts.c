#include "cli/doctor/two_hosts.h"

#include <stdio.h>

#include "cli/interrupt.h"
#include "cli/output.h"
#include "cli/trial/local_job.h"
#include "common/base/clock.h"
#include "common/control/channel_address.h"
#include "common/transport/rdma/ucx.h"

static wsync_status find_next_port(const char *endpoint, char next[SETTINGS_TEXT_BYTES],
                                   wsync_error *error) {
    channel_address address;
    TRY(channel_address_parse(endpoint, "group", &address, error));
    if (!address.is_tcp || address.port == 0 || address.port == UINT16_MAX) {
        return error_usage(error,
                           "two doctors meet at tcp://HOST:PORT, with a port from 1 to 65534, not "
                           "at \"%s\"",
                           endpoint);
    }
    snprintf(next, SETTINGS_TEXT_BYTES, "%.*s:%d", (int)(strrchr(endpoint, ':') - endpoint),
             endpoint, address.port + 1);
    return WSYNC_OK;
}

/* Connecting would wait for either in vain. */
static wsync_status check_listener(const char *endpoint, wsync_error *error) {
    channel_address address;
    socket_address resolved;
    TRY(channel_address_parse(endpoint, "group", &address, error));
    return strcmp(address.host, "*") == 0
               ? error_usage(error, "--connect needs the address of the host that listens, not *")
               : channel_address_resolve(&address, &resolved, error);
}

/* The timeout outlasts a worker's, since a doctor says nothing while it waits for that. */
static wsync_status open_group(wsync_settings *configured, const char *endpoint, int rank,
                               wsync_group **group, wsync_error *error) {
    wsync_settings_set_observer(configured, interrupt_observer, NULL);
    TRY(local_job_place(configured, (size_t)rank, 2, error));
    TRY(wsync_settings_set(configured, "endpoint", endpoint, error));
    TRY(wsync_settings_set(configured, "timeout", "90s", error));
    output_status("waiting for the other host's doctor");
    wsync_status status = wsync_group_open(configured, group, error);
    output_status("");
    if (status == WSYNC_ERR_TIMEOUT) {
        error_write(
            error, status,
            "nothing came on %s within %g s (see --accept-timeout); run `weightsync doctor "
            "--%s` there meanwhile, with the same key, and check the address and the firewall",
            endpoint, clock_seconds(settings_values(configured)->accept_timeout),
            rank == 0 ? "connect" : "listen");
    }
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot meet the other host's doctor");
    }
    return status;
}

static wsync_status meet(const options *given, const char *endpoint, int rank, pair *self,
                         host_facts facts[2], wsync_error *error) {
    wsync_settings *configured = NULL;
    TRY(options_settings(given, WSYNC_ROLE_GROUP, &configured, error));
    /* A job's own is long enough for a model to load, and so to hide a wrong address. */
    wsync_status status = options_has(given, "accept_timeout")
                              ? WSYNC_OK
                              : wsync_settings_set(configured, "accept_timeout", "1min", error);
    status =
        status == WSYNC_OK ? open_group(configured, endpoint, rank, &self->hosts, error) : status;
    wsync_settings_destroy(configured);
    TRY(status);
    for (int end = 0; end < 2; end++) {
        TRY(pair_share(self, end, &facts[end], sizeof facts[end], error));
        self->ends[end].device = facts[end].device;
    }
    self->bytes = facts[0].bytes;
    self->seed = facts[0].seed;
    return WSYNC_OK;
}

host_facts host_facts_of(const settings *values) {
    return (host_facts){.host = identity_of_host(),
                        .trust = trust_of(values),
                        .has_ucx_over_tcp = ucx_may_use_tcp(values),
                        .seed = identity_random()};
}

static wsync_status describe_host(const options *given, wsync_role role, wsync_device device,
                                  host_facts *own, wsync_error *error) {
    wsync_settings *configured = NULL;
    TRY(options_settings(given, role, &configured, error));
    *own = host_facts_of(settings_values(configured));
    own->device = device;
    wsync_settings_destroy(configured);
    return WSYNC_OK;
}

wsync_status two_hosts_try(const options *given, const char *endpoint, bool listens,
                           wsync_device device, pair *found, host_facts facts[2],
                           wsync_error *error) {
    int rank = listens ? 0 : 1;
    char next[SETTINGS_TEXT_BYTES];
    TRY(find_next_port(endpoint, next, error));
    TRY(listens ? WSYNC_OK : check_listener(endpoint, error));
    TRY(describe_host(given, listens ? WSYNC_ROLE_PRODUCER : WSYNC_ROLE_CONSUMER, device,
                      &facts[rank], error));
    facts[rank].bytes = found->bytes;
    worker own = {.given = given, .only_card = WORKER_SEES_ALL};
    *found = (pair){.endpoint = next};
    found->ends[rank].runner = &own;
    /* This starts its process, which then inherits none of the group's connections. */
    worker_order(&own, &(probe_order){.step = PROBE_CLOSE});
    worker_wait(&own, &found->ends[rank].answer);
    wsync_status status = meet(given, endpoint, rank, found, facts, error);
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT && status == WSYNC_OK; kind++) {
        status = pairs_try(found, 1, kind, error);
    }
    workers_stop(&own, 1);
    wsync_group_close(found->hosts);
    found->hosts = NULL;
    found->endpoint = NULL;
    found->ends[rank].runner = NULL;
    return status;
}
