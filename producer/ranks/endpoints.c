#include "producer/ranks/endpoints.h"

#include <stdio.h>

#include "common/collective/rendezvous.h"
#include "common/control/channel_address.h"

static int before_port(const char *endpoint) {
    return (int)(strrchr(endpoint, ':') - endpoint);
}

static wsync_status check_length(int length, const settings *values, wsync_error *error) {
    if (length >= SETTINGS_TEXT_BYTES) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "the endpoint %.100s... is too long for a producer with several ranks",
                         values->endpoint);
    }
    return WSYNC_OK;
}

/* A path is made absolute, since whoever is told it may be in another folder. */
static wsync_status derive_local(const settings *values, const channel_address *first,
                                 const char *suffix, char *endpoint, wsync_error *error) {
    bool is_path = strstr(values->endpoint, "://") != NULL;
    int length = is_path
                     ? snprintf(endpoint, SETTINGS_TEXT_BYTES, "ipc://%s.%s", first->path, suffix)
                     : snprintf(endpoint, SETTINGS_TEXT_BYTES, "%s@%s", values->endpoint, suffix);
    return check_length(length, values, error);
}

static wsync_status with_port(const settings *values, const char *port, char *endpoint,
                              wsync_error *error) {
    return check_length(snprintf(endpoint, SETTINGS_TEXT_BYTES, "%.*s:%s",
                                 before_port(values->endpoint), values->endpoint, port),
                        values, error);
}

typedef struct port_label {
    char text[16];
} port_label;

/* Where rank 0 meets the others, and where each of those serves consumers. */
static port_label further_port(const settings *values) {
    port_label label;
    uint32_t port = values->base_port != 0 ? values->base_port + (uint32_t)values->rank : 0;
    (void)snprintf(label.text, sizeof(label.text), "%u", port);
    return label;
}

/* Every rank checks the ports of all, so that none waits for a rank that could not open. */
static wsync_status check_ports(const settings *values, wsync_error *error) {
    if (values->base_port == 0 || values->world_size <= 1) {
        return WSYNC_OK;
    }
    channel_address first;
    TRY(channel_address_parse(values->endpoint, "sync", &first, error));
    uint32_t last = values->base_port + (uint32_t)values->world_size - 1;
    bool has_clash = first.port >= values->base_port && first.port <= last;
    if (first.is_tcp && (has_clash || last > UINT16_MAX)) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "with base_port %u, %d ranks take the ports up to %u, %s",
                         values->base_port, (int)values->world_size, last,
                         has_clash ? "and the endpoint's is among them" : "but the last is 65535");
    }
    return WSYNC_OK;
}

static bool is_wildcard(const char *host) {
    return strcmp(host, "*") == 0 || strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
}

/* A rank above 0 listens only on the address from which it reaches rank 0. */
static wsync_status find_own_tcp(const settings *values, const channel_address *first,
                                 char *endpoint, wsync_error *error) {
    socket_address resolved;
    TRY(channel_address_resolve(first, &resolved, error));
    if (is_wildcard(first->host) || channel_address_is_loopback(&resolved)) {
        return with_port(values, further_port(values).text, endpoint, error);
    }
    host_label own;
    wsync_status status = channel_address_towards(&resolved, &own, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot reach rank 0 at %s", first->host);
        return status;
    }
    (void)snprintf(endpoint, SETTINGS_TEXT_BYTES, "tcp://%s:%s", own.text,
                   further_port(values).text);
    return WSYNC_OK;
}

wsync_status rank_endpoint_listen(const settings *values, channel **listener, wsync_error *error) {
    rendezvous place;
    TRY(rendezvous_find_standalone(&place, values, error));
    values = &place.values;
    TRY(check_ports(values, error));
    if (values->rank == 0) {
        return channel_listen(values, "sync", listener, error);
    }
    channel_address first;
    TRY(channel_address_parse(values->endpoint, "sync", &first, error));
    settings own = *values;
    if (!first.is_tcp) {
        char suffix[24];
        (void)snprintf(suffix, sizeof(suffix), "rank%d", (int)values->rank);
        TRY(derive_local(values, &first, suffix, own.endpoint, error));
    } else if (find_own_tcp(values, &first, own.endpoint, NULL) != WSYNC_OK) {
        return channel_listen_later(values, "sync", listener, error);
    }
    return channel_listen(&own, "sync", listener, error);
}

wsync_status rank_endpoint_collective(const settings *values, char endpoint[SETTINGS_TEXT_BYTES],
                                      wsync_error *error) {
    channel_address first;
    TRY(channel_address_parse(values->endpoint, "sync", &first, error));
    return first.is_tcp ? with_port(values, further_port(values).text, endpoint, error)
                        : derive_local(values, &first, "ranks", endpoint, error);
}

wsync_status rank_endpoint_joining(const settings *values, span location,
                                   char endpoint[SETTINGS_TEXT_BYTES], wsync_error *error) {
    channel_address first;
    TRY(channel_address_parse(values->endpoint, "sync", &first, error));
    if (!first.is_tcp) {
        return rank_endpoint_collective(values, endpoint, error);
    }
    /* Only the port counts: rank 0's name for its own host may mean nothing here. */
    char told[SETTINGS_TEXT_BYTES];
    (void)snprintf(told, sizeof(told), "%.*s", (int)SMALLER(location.size, sizeof(told)),
                   location.data);
    channel_address group;
    if (strncasecmp(told, "tcp://", strlen("tcp://")) != 0 ||
        channel_address_parse(told, "group", &group, NULL) != WSYNC_OK) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "rank 0 says that the ranks meet at %s", told);
    }
    return with_port(values, told + before_port(told) + 1, endpoint, error);
}

static wsync_status start_listening(resources *self, wsync_error *error) {
    channel_address first;
    char endpoint[SETTINGS_TEXT_BYTES];
    TRY(channel_address_parse(self->values.endpoint, "sync", &first, error));
    TRY(find_own_tcp(&self->values, &first, endpoint, error));
    event_loop_lock(&self->event_loop);
    wsync_status status = channel_start_listening(self->event_loop.channel, endpoint, error);
    event_loop_unlock(&self->event_loop);
    return status;
}

wsync_status rank_endpoint_advertised(resources *self, char endpoint[SETTINGS_TEXT_BYTES],
                                      wsync_error *error) {
    const channel *listener = self->event_loop.channel;
    TRY(channel_is_listening(listener) ? WSYNC_OK : start_listening(self, error));
    channel_address bound;
    TRY(channel_address_parse(channel_endpoint(listener), "sync", &bound, error));
    if (self->values.rank > 0 && bound.is_tcp && is_wildcard(bound.host)) {
        /* This is rank 0's host, and only a consumer knows by which address it gets here. */
        (void)snprintf(endpoint, SETTINGS_TEXT_BYTES, "tcp://*:%u", bound.port);
        return WSYNC_OK;
    }
    return check_length(snprintf(endpoint, SETTINGS_TEXT_BYTES, "%s", channel_endpoint(listener)),
                        &self->values, error);
}
