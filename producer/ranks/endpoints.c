#include "producer/ranks/endpoints.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <unistd.h>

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

static bool is_loopback(const socket_address *address) {
    return address->any.sa_family == AF_INET6
               ? IN6_IS_ADDR_LOOPBACK(&address->ipv6.sin6_addr)
               : ntohl(address->ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool is_wildcard(const char *host) {
    return strcmp(host, "*") == 0 || strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
}

wsync_status rank_endpoint_own(const settings *values, char endpoint[SETTINGS_TEXT_BYTES],
                               wsync_error *error) {
    rendezvous place;
    TRY(rendezvous_find_standalone(&place, values, error));
    TRY(check_ports(&place.values, error));
    if (place.values.rank == 0) {
        memcpy(endpoint, place.name, SETTINGS_TEXT_BYTES);
        return WSYNC_OK;
    }
    /* A copy, since `endpoint` may be the setting itself. */
    values = &place.values;
    channel_address first;
    TRY(channel_address_parse(values->endpoint, "sync", &first, error));
    if (!first.is_tcp) {
        char suffix[24];
        (void)snprintf(suffix, sizeof(suffix), "rank%d", (int)values->rank);
        return derive_local(values, &first, suffix, endpoint, error);
    }
    socket_address resolved;
    bool found = channel_address_resolve(&first, &resolved, NULL) == WSYNC_OK;
    if (found && is_loopback(&resolved)) {
        return with_port(values, further_port(values).text, endpoint, error);
    }
    (void)snprintf(endpoint, SETTINGS_TEXT_BYTES, "tcp://%s:%s",
                   found && resolved.any.sa_family == AF_INET6 ? "[::]" : "*",
                   further_port(values).text);
    return WSYNC_OK;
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

/* The address from which this host reaches `first`. Connecting a datagram socket sends nothing. */
static wsync_status find_own_address(const channel_address *first, socket_address *own,
                                     wsync_error *error) {
    socket_address target;
    TRY(channel_address_resolve(first, &target, error));
    int probe = socket(target.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    own->size = sizeof(own->ipv6);
    wsync_status status = WSYNC_OK;
    if (probe < 0 || connect(probe, &target.any, target.size) != 0 ||
        getsockname(probe, &own->any, &own->size) != 0) {
        status = error_from_errno(error, "cannot find this host's address towards %s", first->host);
    }
    if (probe >= 0) {
        close(probe);
    }
    return status;
}

wsync_status rank_endpoint_advertised(const resources *self, char endpoint[SETTINGS_TEXT_BYTES],
                                      wsync_error *error) {
    const settings *values = &self->values;
    const char *listening = channel_endpoint(self->event_loop.channel);
    channel_address bound;
    TRY(channel_address_parse(listening, "sync", &bound, error));
    if (values->rank == 0 || !bound.is_tcp || !is_wildcard(bound.host)) {
        return check_length(snprintf(endpoint, SETTINGS_TEXT_BYTES, "%s", listening), values,
                            error);
    }
    channel_address first;
    TRY(channel_address_parse(values->endpoint, "sync", &first, error));
    if (is_wildcard(first.host)) {
        /* This is rank 0's host, and only a consumer knows by which address it gets here. */
        (void)snprintf(endpoint, SETTINGS_TEXT_BYTES, "tcp://*:%u", bound.port);
        return WSYNC_OK;
    }
    socket_address own = {0};
    TRY(find_own_address(&first, &own, error));
    bool is_ipv6 = own.any.sa_family == AF_INET6;
    if (is_ipv6 != (strchr(bound.host, ':') != NULL)) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "%s has no address of the IP version that this rank listens on; put an "
                         "address in the endpoint, or open the producer once the name resolves",
                         first.host);
    }
    char host[INET6_ADDRSTRLEN] = "";
    (void)inet_ntop(own.any.sa_family,
                    is_ipv6 ? (const void *)&own.ipv6.sin6_addr : &own.ipv4.sin_addr, host,
                    sizeof(host));
    (void)snprintf(endpoint, SETTINGS_TEXT_BYTES, "tcp://%s%s%s:%u", is_ipv6 ? "[" : "", host,
                   is_ipv6 ? "]" : "", bound.port);
    return WSYNC_OK;
}
