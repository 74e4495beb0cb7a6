#include "common/collective/rendezvous.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <weightsync/collective.h>

#include "common/base/memory.h"
#include "common/control/channel_address.h"

enum {
    /* A group's port is one of this many after MASTER_PORT, or before it if those would not
     * exist. */
    PORT_CHOICES = 997
};

static const char *variable(const char *name) {
    const char *text = getenv(name);
    return text && text[0] != '\0' ? text : NULL;
}

/* Leaves *value alone if the variable is not set. */
static wsync_status read_number(const char *name, long least, long most, int32_t *value,
                                wsync_error *error) {
    const char *text = variable(name);
    if (!text) {
        return WSYNC_OK;
    }
    char *end = NULL;
    long number = strtol(text, &end, 10);
    if (*end != '\0' || number < least || number > most) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "the variable %s must be a whole number from %ld to %ld, not \"%s\"", name,
                         least, most, text);
    }
    *value = (int32_t)number;
    return WSYNC_OK;
}

/* `otherwise` is added to the error for a missing rank. */
static wsync_status check_rank(settings *values, const char *otherwise, wsync_error *error) {
    if (values->world_size > WSYNC_MAX_RANKS) {
        return error_set(error, WSYNC_ERR_SETTINGS, "a group has at most %d ranks, not %d",
                         WSYNC_MAX_RANKS, (int)values->world_size);
    }
    if (values->rank < 0 && values->world_size > 1) {
        return error_set(error, WSYNC_ERR_SETTINGS, "a group of %d ranks needs `rank`%s",
                         (int)values->world_size, otherwise);
    }
    values->rank = LARGER(values->rank, 0);
    if (values->rank >= values->world_size) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "rank is %d, but world_size is only %d; set world_size to the number of "
                         "ranks, and count them from 0",
                         (int)values->rank, (int)values->world_size);
    }
    return WSYNC_OK;
}

static wsync_status find_rank(settings *values, wsync_error *error) {
    if (values->world_size < 0) {
        values->world_size = 1;
        TRY(read_number("WORLD_SIZE", 1, INT32_MAX, &values->world_size, error));
    }
    if (values->rank < 0) {
        TRY(read_number("RANK", 0, INT32_MAX, &values->rank, error));
    }
    return check_rank(values, ", or the variable RANK", error);
}

static bool is_loopback(const char *host) {
    return strcmp(host, "localhost") == 0 || strcmp(host, "::1") == 0 ||
           strncmp(host, "127.", 4) == 0;
}

static bool can_listen_on(const socket_address *address) {
    int probe = socket(address->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_own = probe >= 0 && bind(probe, &address->any, address->size) == 0;
    if (probe >= 0) {
        close(probe);
    }
    return is_own;
}

static bool has_one_address(const char *host, int family) {
    struct addrinfo wanted = {.ai_family = family, .ai_socktype = SOCK_DGRAM};
    struct addrinfo *found = NULL;
    if (getaddrinfo(host, NULL, &wanted, &found) != 0) {
        return false;
    }
    bool is_alone = found->ai_next == NULL;
    freeaddrinfo(found);
    return is_alone;
}

/* Whether other hosts will dial the address that `host` stands for here. On its own host a name
 * often stands for a loopback address, or for all of the host's; and an address may only be
 * forwarded. */
static bool is_own_address(const char *host) {
    channel_address named = {.is_tcp = true};
    (void)snprintf(named.host, sizeof named.host, "%s", host);
    socket_address resolved;
    return channel_address_resolve(&named, &resolved, NULL) == WSYNC_OK &&
           !channel_address_is_loopback(&resolved) && can_listen_on(&resolved) &&
           has_one_address(host, resolved.any.sa_family);
}

/* Only a group of the whole job is known to have its rank 0 at MASTER_ADDR. */
static wsync_status may_span_hosts(const settings *values, const char *master, bool *spans,
                                   wsync_error *error) {
    int32_t whole = values->world_size;
    TRY(read_number("WORLD_SIZE", 1, INT32_MAX, &whole, error));
    int32_t local = is_loopback(master) ? whole : 0;
    TRY(read_number("LOCAL_WORLD_SIZE", 1, INT32_MAX, &local, error));
    *spans = values->world_size == whole && local != whole;
    return WSYNC_OK;
}

static wsync_status place_in_job(rendezvous *self, const char *master, wsync_error *error) {
    settings *values = &self->values;
    int32_t master_port = 0;
    bool spans = false;
    TRY(read_number("MASTER_PORT", 0, UINT16_MAX, &master_port, error));
    TRY(may_span_hosts(values, master, &spans, error));
    int length = 0;
    if (spans) {
        uint64_t hash = span_hash(span_of_text(self->name));
        int step = 1 + (int)(hash % PORT_CHOICES);
        int port = master_port + (master_port + PORT_CHOICES > UINT16_MAX ? -step : step);
        bool is_sure = values->rank > 0 || is_loopback(master) || is_own_address(master);
        const char *host = is_sure ? master : "*";
        bool bracket = host[0] != '[' && strchr(host, ':') != NULL;
        self->identity = (hash + (uint64_t)master_port) | UINT64_C(1) << 63;
        length = snprintf(values->endpoint, sizeof values->endpoint, "tcp://%s%s%s:%d",
                          bracket ? "[" : "", host, bracket ? "]" : "", port);
    } else {
        length = snprintf(values->endpoint, sizeof values->endpoint, "%s@%s-%d", self->name, master,
                          (int)master_port);
    }
    if (length >= (int)sizeof values->endpoint) {
        return error_set(error, WSYNC_ERR_SETTINGS, "the endpoint and MASTER_ADDR are too long");
    }
    return WSYNC_OK;
}

wsync_status rendezvous_find(rendezvous *self, const settings *given, wsync_error *error) {
    *self = (rendezvous){.values = *given};
    memcpy(self->name, given->endpoint, sizeof self->name);
    TRY(find_rank(&self->values, error));
    const char *master = variable("MASTER_ADDR");
    bool in_job = master && variable("MASTER_PORT") && !strstr(self->name, "://");
    return in_job && self->values.world_size > 1 ? place_in_job(self, master, error) : WSYNC_OK;
}

wsync_status rendezvous_find_standalone(rendezvous *self, const settings *given,
                                        wsync_error *error) {
    *self = (rendezvous){.values = *given};
    memcpy(self->name, given->endpoint, sizeof self->name);
    self->values.world_size = LARGER(given->world_size, 1);
    return check_rank(&self->values, "", error);
}
