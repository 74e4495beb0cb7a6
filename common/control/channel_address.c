#include "common/control/channel_address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define PLAIN_CHARACTERS LETTERS DIGITS "._-"

enum {
    LONGEST_PLAIN_NAME = 48
};

static wsync_status bad_endpoint(wsync_error *error, const char *endpoint, const char *reason) {
    return error_set(error, WSYNC_ERR_SETTINGS, "%s, but the endpoint is \"%s\"", reason, endpoint);
}

static bool consists_of(const char *text, const char *characters) {
    return text[0] != '\0' && text[strspn(text, characters)] == '\0';
}

static bool is_tcp(const char *endpoint) {
    return strncasecmp(endpoint, "tcp://", strlen("tcp://")) == 0;
}

static wsync_status parse_tcp(const char *endpoint, channel_address *address, wsync_error *error) {
    const char *host = endpoint + strlen("tcp://");
    const char *colon = strrchr(host, ':');
    unsigned long port = colon ? strtoul(colon + 1, NULL, 10) : 0;
    if (!colon || !consists_of(colon + 1, DIGITS) || port > UINT16_MAX) {
        return bad_endpoint(error, endpoint, "tcp://HOST:PORT needs a port from 0 to 65535");
    }
    size_t length = (size_t)(colon - host);
    bool bracketed = length >= 2 && host[0] == '[' && colon[-1] == ']';
    if (bracketed) {
        host++;
        length -= 2;
    }
    snprintf(address->host, sizeof address->host, "%.*s", (int)length, host);
    bool valid = strcmp(address->host, "*") == 0 ||
                 consists_of(address->host, bracketed ? PLAIN_CHARACTERS ":%" : PLAIN_CHARACTERS);
    if (!valid || length >= sizeof address->host) {
        return bad_endpoint(error, endpoint,
                            "tcp://HOST:PORT needs a host's name, an IPv4 address, an IPv6 address "
                            "in brackets, or *");
    }
    address->is_tcp = true;
    address->port = (uint16_t)port;
    return WSYNC_OK;
}

static wsync_status parse_ipc(const char *endpoint, channel_address *address, wsync_error *error) {
    const char *path = endpoint + strlen("ipc://");
    if (path[0] == '\0' || path[0] == '@') {
        return bad_endpoint(error, endpoint,
                            "ipc://PATH needs a file's path, whose permissions keep others out");
    }
    /* The process may change its folder before it reconnects or cleans up. */
    char folder[PATH_MAX] = "";
    if (path[0] != '/' && !getcwd(folder, sizeof folder)) {
        return error_from_errno(error, "cannot find the current folder for %s", endpoint);
    }
    int length =
        snprintf(address->path, sizeof address->path, "%s%s%s", folder, folder[0] ? "/" : "", path);
    if (length >= (int)sizeof address->path) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "a socket's full path may have %zu bytes, but that of %s has %d; use a "
                         "shorter one or a bare name",
                         sizeof address->path - 1, endpoint, length);
    }
    return WSYNC_OK;
}

/* Not under $TMPDIR or $XDG_RUNTIME_DIR, which differ between the jobs of one user. */
static wsync_status make_private_folder(char *folder, size_t capacity, wsync_error *error) {
    snprintf(folder, capacity, "/tmp/weightsync-%u", (unsigned)geteuid());
    struct stat about;
    if ((mkdir(folder, 0700) != 0 && errno != EEXIST) || lstat(folder, &about) != 0) {
        return error_from_errno(error, "cannot make the folder %s", folder);
    }
    if (!S_ISDIR(about.st_mode) || about.st_uid != geteuid() || (about.st_mode & 077)) {
        return error_set(error, WSYNC_ERR_RESOURCE,
                         "%s must be a folder, not a link, that this user owns with mode 0700; "
                         "remove it, or use an ipc:// endpoint",
                         folder);
    }
    return WSYNC_OK;
}

static wsync_status parse_name(const char *name, const char *scope, channel_address *address,
                               wsync_error *error) {
    const char *colon = strrchr(name, ':');
    if (name[0] == '\0' || strstr(name, ":/")) {
        return bad_endpoint(error, name, "an endpoint is a name, ipc://PATH or tcp://HOST:PORT");
    }
    if (name[0] == '/' || (colon && consists_of(colon + 1, DIGITS))) {
        return bad_endpoint(error, name, "a path needs ipc:// before it, and HOST:PORT tcp://");
    }
    char folder[32];
    TRY(make_private_folder(folder, sizeof folder, error));
    /* A name that is long or has unusual characters keeps its plain beginning, so that people can
     * recognise the file, and gains a hash of the whole name. */
    size_t kept = SMALLER(strspn(name, PLAIN_CHARACTERS), LONGEST_PLAIN_NAME);
    char hash[18] = "";
    if (name[kept] != '\0') {
        snprintf(hash, sizeof hash, "+%016" PRIx64, span_hash(span_of_text(name)));
    }
    if (snprintf(address->path, sizeof address->path, "%s/%s-%.*s%s.sock", folder, scope, (int)kept,
                 name, hash) >= (int)sizeof address->path) {
        return error_set(error, WSYNC_ERR_INVALID, "the scope \"%s\" is too long", scope);
    }
    return WSYNC_OK;
}

wsync_status channel_address_parse(const char *endpoint, const char *scope,
                                   channel_address *address, wsync_error *error) {
    *address = (channel_address){0};
    if (is_tcp(endpoint)) {
        return parse_tcp(endpoint, address, error);
    }
    if (strncasecmp(endpoint, "ipc://", strlen("ipc://")) == 0) {
        return parse_ipc(endpoint, address, error);
    }
    return parse_name(endpoint, scope, address, error);
}

wsync_status channel_address_resolve(const channel_address *address, socket_address *resolved,
                                     wsync_error *error) {
    memset(resolved, 0, sizeof *resolved);
    if (!address->is_tcp) {
        resolved->local.sun_family = AF_UNIX;
        memcpy(resolved->local.sun_path, address->path, sizeof address->path);
        resolved->size = sizeof resolved->local;
        return WSYNC_OK;
    }
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    const char *host = strcmp(address->host, "*") == 0 ? "0.0.0.0" : address->host;
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int result = getaddrinfo(host, port, &wanted, &found);
    if (result != 0 || !found) {
        return error_set(error, WSYNC_ERR_RESOURCE, "cannot find the host %s: %s", host,
                         gai_strerror(result));
    }
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *next = found; next && chosen->ai_family != AF_INET;
         next = next->ai_next) {
        chosen = next->ai_family == AF_INET ? next : chosen;
    }
    memcpy(resolved, chosen->ai_addr, chosen->ai_addrlen);
    resolved->size = chosen->ai_addrlen;
    freeaddrinfo(found);
    return WSYNC_OK;
}

bool channel_address_is_loopback(const socket_address *address) {
    return address->any.sa_family == AF_INET6
               ? IN6_IS_ADDR_LOOPBACK(&address->ipv6.sin6_addr)
               : ntohl(address->ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool label_host(const socket_address *address, host_label *label) {
    char host[INET6_ADDRSTRLEN + IF_NAMESIZE];
    if (getnameinfo(&address->any, address->size, host, sizeof host, NULL, 0, NI_NUMERICHOST) !=
        0) {
        return false;
    }
    snprintf(label->text, sizeof label->text, address->any.sa_family == AF_INET6 ? "[%s]" : "%s",
             host);
    return true;
}

wsync_status channel_address_towards(const socket_address *target, host_label *own,
                                     wsync_error *error) {
    socket_address found = {.size = sizeof found.ipv6};
    int probe = socket(target->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    wsync_status status = WSYNC_OK;
    if (probe < 0 || connect(probe, &target->any, target->size) != 0 ||
        getsockname(probe, &found.any, &found.size) != 0 || !label_host(&found, own)) {
        status = error_from_errno(error, "this host has no address that leads there");
    }
    if (probe >= 0) {
        close(probe);
    }
    return status;
}

void channel_address_look_up(const char *endpoint, char found[SETTINGS_TEXT_BYTES]) {
    channel_address address = {0};
    socket_address resolved;
    host_label host;
    if (is_tcp(endpoint) && parse_tcp(endpoint, &address, NULL) == WSYNC_OK &&
        strcmp(address.host, "*") != 0 &&
        channel_address_resolve(&address, &resolved, NULL) == WSYNC_OK &&
        label_host(&resolved, &host)) {
        snprintf(found, SETTINGS_TEXT_BYTES, "tcp://%s:%u", host.text, address.port);
    } else {
        snprintf(found, SETTINGS_TEXT_BYTES, "%s", endpoint);
    }
}
