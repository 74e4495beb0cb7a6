#include "common/transport/nccl/nccl_peer_info.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/collective/gpu/nccl.h"
#include "common/collective/gpu/nccl_variables.h"
#include "common/control/codec.h"

/* Earlier releases tell GPUs apart only by their places on the bus. */
#define FIRST_VERSION_FOR_MIG 23007

typedef struct wire_peer_info {
    uint64_t version;
    uint64_t host;
    span gpu;
    uint64_t generation;
    uint64_t card;
    span settings;
} wire_peer_info;

static const codec_field fields[] = {
    CODEC_FIELD(wire_peer_info, version, CODEC_UINT),
    CODEC_FIELD(wire_peer_info, host, CODEC_UINT),
    CODEC_FIELD(wire_peer_info, gpu, CODEC_BYTES),
    CODEC_FIELD(wire_peer_info, generation, CODEC_UINT),
    CODEC_FIELD(wire_peer_info, card, CODEC_UINT),
    CODEC_FIELD(wire_peer_info, settings, CODEC_BYTES),
};
static const codec_schema schema = {fields, COUNT_OF(fields)};

static uint64_t identify_host(void) {
    const char *chosen = nccl_variable("NCCL_HOSTID");
    if (chosen != NULL) {
        return span_hash(span_of_text(chosen));
    }
    char text[512] = "";
    (void)gethostname(text, sizeof(text) / 2);
    size_t size = strlen(text);
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (boot != NULL) {
        size += fread(text + size, 1, 36, boot);
        (void)fclose(boot);
    }
    return span_hash((span){text, size});
}

/* NCCL lets these override what a caller asks for, and they are the whole process's to change. */
static wsync_status check_environment(wsync_error *error) {
    const char *blocking = nccl_variable("NCCL_COMM_BLOCKING");
    if (blocking != NULL && strtol(blocking, NULL, 0) == 1) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "with NCCL_COMM_BLOCKING=1 a dead peer would hang this process; unset it");
    }
    if (nccl_variable("NCCL_COMM_ID") != NULL) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "with NCCL_COMM_ID every communicator meets at one address; unset it");
    }
    return WSYNC_OK;
}

wsync_status nccl_peer_info_own(nccl_peer_info *self, wsync_device gpu, wsync_error *error) {
    if (gpu == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "NCCL needs a GPU at both ends");
    }
    int version = 0;
    TRY(check_environment(error));
    TRY(nccl_load(&version, error));
    *self = (nccl_peer_info){.version = (uint64_t)version, .host = identify_host()};
    nccl_settings_read(&self->settings);
    TRY(nccl_identify_card(gpu, &self->card, error));
    return device_gpus()->describe(gpu, &self->gpu, NULL, 0, error);
}

wsync_status nccl_peer_info_encode(const nccl_peer_info *self, blob *out, wsync_error *error) {
    wire_peer_info sent = {
        self->version,    self->host, {(const char *)self->gpu.bytes, sizeof(self->gpu)},
        self->generation, self->card, span_of_text(self->settings.text)};
    return codec_encode(&schema, &sent, out, error);
}

wsync_status nccl_peer_info_decode(nccl_peer_info *self, span bytes, wsync_error *error) {
    wire_peer_info received;
    if (codec_decode(&schema, bytes, &received, NULL) != WSYNC_OK ||
        received.gpu.size != sizeof(self->gpu) ||
        received.settings.size >= sizeof(self->settings.text)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the consumer's NCCL peer info is malformed");
    }
    *self = (nccl_peer_info){.version = received.version,
                             .host = received.host,
                             .generation = received.generation,
                             .card = received.card};
    if (received.settings.size > 0) {
        memcpy(self->settings.text, received.settings.data, received.settings.size);
    }
    memcpy(self->gpu.bytes, received.gpu.data, sizeof(self->gpu));
    return WSYNC_OK;
}

typedef struct version_label {
    char text[32];
} version_label;

static version_label version_text(uint64_t code) {
    version_label label;
    (void)snprintf(label.text, sizeof(label.text), "%" PRIu64 ".%d.%d", code / 10000,
                   (int)(code / 100 % 100), (int)(code % 100));
    return label;
}

wsync_status nccl_peer_info_compare(const nccl_peer_info *consumer, const nccl_peer_info *other,
                                    const char *who, wsync_error *error) {
    if (consumer->version != other->version) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the consumer has NCCL %s, but %s has %s; install the same at both ends, "
                         "or use tcp",
                         version_text(consumer->version).text, who,
                         version_text(other->version).text);
    }
    bool share_host = consumer->host == other->host;
    if (share_host && memcmp(&consumer->gpu, &other->gpu, sizeof(other->gpu)) == 0) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the consumer and %s are both on %s, and NCCL refuses two ranks on one "
                         "GPU; use another GPU or transport, or give each process its own "
                         "NCCL_HOSTID",
                         who, device_uuid_text(&other->gpu).text);
    }
    if (share_host && consumer->card == other->card && other->version < FIRST_VERSION_FOR_MIG) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the consumer and %s are on MIG slices of one card, which NCCL %s takes "
                         "for one GPU; use another card or transport",
                         who, version_text(other->version).text);
    }
    return nccl_settings_compare(&consumer->settings, &other->settings, who, share_host, error);
}
