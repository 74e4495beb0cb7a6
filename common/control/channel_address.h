/* What the `endpoint` setting means. */
#ifndef COMMON_CONTROL_CHANNEL_ADDRESS_H
#define COMMON_CONTROL_CHANNEL_ADDRESS_H

#include <net/if.h>
#include <netdb.h>
#include <sys/un.h>

#include "common/base/error.h"
#include "common/settings/settings.h"

typedef struct channel_address {
    bool is_tcp;
    char path[sizeof((struct sockaddr_un){0}).sun_path]; /* absolute */
    char host[256];                                      /* without brackets; "*" for all */
    uint16_t port;
} channel_address;

/* For a bare name, this also makes and checks the user's private folder. */
WSYNC_MUST_USE wsync_status channel_address_parse(const char *endpoint, const char *scope,
                                                  channel_address *address, wsync_error *error);

typedef struct socket_address {
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_in ipv4;
        struct sockaddr_in6 ipv6;
    };
    socklen_t size;
} socket_address;

/* A name with addresses of both families means its IPv4 one, so that both ends choose alike. */
WSYNC_MUST_USE wsync_status channel_address_resolve(const channel_address *address,
                                                    socket_address *resolved, wsync_error *error);

bool channel_address_is_loopback(const socket_address *address);

/* The address from which this host reaches `target`, as the HOST of an endpoint. Nothing is sent.
 */
typedef struct host_label {
    char text[INET6_ADDRSTRLEN + IF_NAMESIZE + 2];
} host_label;
WSYNC_MUST_USE wsync_status channel_address_towards(const socket_address *target, host_label *own,
                                                    wsync_error *error);

/* The endpoint with its host's address in place of the name. Any other endpoint, and one whose host
 * cannot be found, stays as it is. It may wait long for a name server, so hold no lock. */
void channel_address_look_up(const char *endpoint, char found[SETTINGS_TEXT_BYTES]);

#endif
