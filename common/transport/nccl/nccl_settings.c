#include "common/transport/nccl/nccl_settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/memory.h"
#include "common/collective/gpu/nccl_variables.h"

/* Between which ranks a variable matters. */
typedef enum scope {
    ANYWHERE,
    WITHIN_A_HOST,
    BETWEEN_HOSTS
} scope;

typedef struct variable {
    char name[32];
    scope matters;
    const char *usual; /* the value that means the same as none, if there is one */
} variable;

/* Those that NCCL reconciles itself are left out, such as NCCL_NVLS_ENABLE, which SGLang sets. */
static const variable variables[] = {
    /* How a call is cut into channels and steps. */
    {"NCCL_PROTO", ANYWHERE, NULL},
    {"NCCL_ALGO", ANYWHERE, NULL},
    {"NCCL_MIN_NCHANNELS", ANYWHERE, NULL},
    {"NCCL_MAX_NCHANNELS", ANYWHERE, NULL},
    {"NCCL_MIN_NRINGS", ANYWHERE, NULL},
    {"NCCL_MAX_NRINGS", ANYWHERE, NULL},
    {"NCCL_MIN_CTAS", ANYWHERE, NULL},
    {"NCCL_MAX_CTAS", ANYWHERE, NULL},
    {"NCCL_MIN_P2P_NCHANNELS", ANYWHERE, "1"},
    {"NCCL_MAX_P2P_NCHANNELS", ANYWHERE, NULL},
    {"NCCL_NTHREADS", ANYWHERE, NULL},
    {"NCCL_LL128_NTHREADS", ANYWHERE, NULL},
    {"NCCL_THREAD_THRESHOLDS", ANYWHERE, NULL},
    {"NCCL_BUFFSIZE", ANYWHERE, "4194304"},
    {"NCCL_LL_BUFFSIZE", ANYWHERE, NULL},
    {"NCCL_LL128_BUFFSIZE", ANYWHERE, NULL},
    {"NCCL_P2P_LL_THRESHOLD", ANYWHERE, NULL},
    {"NCCL_RUNTIME_CONNECT", ANYWHERE, "1"},
    /* How two GPUs of a host reach each other. */
    {"NCCL_CUMEM_ENABLE", WITHIN_A_HOST, "1"},
    {"NCCL_CUMEM_HOST_ENABLE", WITHIN_A_HOST, "1"},
    {"NCCL_P2P_DISABLE", WITHIN_A_HOST, "0"},
    {"NCCL_P2P_LEVEL", WITHIN_A_HOST, NULL},
    {"NCCL_P2P_READ_ENABLE", WITHIN_A_HOST, NULL},
    {"NCCL_P2P_USE_CUDA_MEMCPY", WITHIN_A_HOST, "0"},
    {"NCCL_P2P_NVL_CHUNKSIZE", WITHIN_A_HOST, "524288"},
    {"NCCL_P2P_PCI_CHUNKSIZE", WITHIN_A_HOST, "131072"},
    {"NCCL_SHM_DISABLE", WITHIN_A_HOST, "0"},
    /* How two hosts do. */
    {"NCCL_NET", BETWEEN_HOSTS, NULL},
    {"NCCL_IB_DISABLE", BETWEEN_HOSTS, "0"},
    {"NCCL_NCHANNELS_PER_NET_PEER", BETWEEN_HOSTS, NULL},
    {"NCCL_P2P_NET_CHUNKSIZE", BETWEEN_HOSTS, "131072"},
    {"NCCL_ALLOC_P2P_NET_LL_BUFFERS", BETWEEN_HOSTS, "0"},
};

typedef struct value_label {
    char text[40];
} value_label;

_Static_assert(COUNT_OF(variables) * (sizeof(variables->name) + sizeof(value_label)) <
                   sizeof(nccl_settings),
               "a line for every variable fits");

/* One spelling for each number, and a bounded one for a long text. */
static value_label normalise(const char *given) {
    value_label label;
    char *end = NULL;
    long long number = strtoll(given, &end, 0);
    if (end != given && end[strspn(end, " \t\r")] == '\0') {
        (void)snprintf(label.text, sizeof(label.text), "%lld", number);
    } else if (strlen(given) < sizeof(label.text)) {
        (void)snprintf(label.text, sizeof(label.text), "%s", given);
    } else {
        (void)snprintf(label.text, sizeof(label.text), "%.20s...%016" PRIx64, given,
                       span_hash(span_of_text(given)));
    }
    return label;
}

void nccl_settings_read(nccl_settings *self) {
    size_t size = 0;
    self->text[0] = '\0';
    for (const variable *next = variables; next < variables + COUNT_OF(variables); next++) {
        const char *given = nccl_variable(next->name);
        if (given == NULL || given[0] == '\0') {
            continue;
        }
        value_label value = normalise(given);
        if (next->usual == NULL || strcmp(value.text, next->usual) != 0) {
            size += (size_t)snprintf(self->text + size, sizeof(self->text) - size, "%s=%s\n",
                                     next->name, value.text);
        }
    }
}

/* Empty if it is at its default. */
static value_label value_in(const nccl_settings *self, const char *name) {
    value_label label = {""};
    size_t length = strlen(name);
    for (const char *line = self->text; *line != '\0'; line += strspn(line, "\n")) {
        size_t size = strcspn(line, "\n");
        if (strncmp(line, name, length) == 0 && line[length] == '=') {
            (void)snprintf(label.text, sizeof(label.text), "%.*s", (int)(size - length - 1),
                           line + length + 1);
        }
        line += size;
    }
    return label;
}

wsync_status nccl_settings_compare(const nccl_settings *consumer, const nccl_settings *other,
                                   const char *who, bool share_host, wsync_error *error) {
    if (strcmp(consumer->text, other->text) == 0) {
        return WSYNC_OK;
    }
    wsync_error found = WSYNC_ERROR_INIT;
    for (const variable *next = variables; next < variables + COUNT_OF(variables); next++) {
        value_label own = value_in(consumer, next->name);
        value_label theirs = value_in(other, next->name);
        if (next->matters != (share_host ? BETWEEN_HOSTS : WITHIN_A_HOST) &&
            strcasecmp(own.text, theirs.text) != 0) {
            error_write(&found, WSYNC_ERR_TRANSPORT, "%s%s%s (%s against %s)", found.message,
                        found.status != WSYNC_OK ? ", " : "", next->name,
                        own.text[0] != '\0' ? own.text : "the default",
                        theirs.text[0] != '\0' ? theirs.text : "the default");
        }
    }
    return found.status == WSYNC_OK
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_TRANSPORT,
                           "the consumer and %s differ in %.500s; give both processes the same",
                           who, found.message);
}
