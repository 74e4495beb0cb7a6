/* The settings in effect, as the library reads them. Plain data: copy it by assignment. */
#ifndef COMMON_SETTINGS_SETTINGS_H
#define COMMON_SETTINGS_SETTINGS_H

#include <weightsync/settings.h>

enum {
    SETTINGS_TEXT_BYTES = 1024,
    SETTINGS_NAME_BYTES = 256,
    SETTINGS_MAX_CONSUMERS = 65536,
    SETTINGS_MAX_SLOTS = 64,
    SETTINGS_MAX_STRIPES = 64
};

/* In the order in which `auto` usually tries them; see transport_order. */
typedef enum transport_kind {
    TRANSPORT_AUTO = -1,
    TRANSPORT_CUDA_DIRECT,
    TRANSPORT_CUDA_IPC,
    TRANSPORT_NCCL,
    TRANSPORT_SHM,
    TRANSPORT_RDMA,
    TRANSPORT_TCP,
    TRANSPORT_COUNT
} transport_kind;

/* As the `transport` setting spells it. */
const char *transport_name(transport_kind kind);

/* The `device` setting is a wsync_device or one of these. */
enum {
    DEVICE_AUTO = -1,
    DEVICE_ANY_GPU = -2
};

/* Where the library keeps a copy of the weights that it makes. */
typedef enum placement {
    PLACEMENT_AUTO,
    PLACEMENT_CPU,
    PLACEMENT_CUDA
} placement;

typedef enum security_kind {
    SECURITY_CURVE,
    SECURITY_TRUSTED_NETWORK, /* as curve, but transports that do not encrypt are allowed too */
    SECURITY_NONE
} security_kind;

typedef struct settings {
    wsync_role role;
    char endpoint[SETTINGS_TEXT_BYTES];
    char name[SETTINGS_NAME_BYTES]; /* a consumer's, in reports; "" for one made from the host's */
    transport_kind transport;
    int32_t device;
    uint64_t chunk_size; /* 0 for auto: each transport has its own */
    uint32_t slots;      /* 0 for auto */
    uint32_t stripes;    /* 0 for auto */
    placement rdma_memory;
    char ucx_library[SETTINGS_TEXT_BYTES];    /* "" to search for it */
    char ucx_transports[SETTINGS_TEXT_BYTES]; /* "" for those of RDMA cards */
    uint32_t consumers;
    int64_t timeout; /* nanoseconds, like the next two */
    int64_t accept_timeout;
    int64_t accept_grace; /* how long further consumers get once `consumers` have accepted */
    uint32_t snapshots;
    placement snapshot_device;
    int32_t rank;       /* -1 if not set */
    int32_t world_size; /* -1 if not set */
    uint32_t base_port; /* 0 for auto: a producer's ranks take free ports */
    char replica[SETTINGS_NAME_BYTES];
    bool atomic; /* the `apply` setting */
    placement spare_device;
    bool cast;
    wsync_dtype dtype;                    /* floats are sent as this; 0 to send them as they are */
    char keep_dtype[SETTINGS_TEXT_BYTES]; /* comma-separated patterns that `dtype` skips */
    char fp8[SETTINGS_TEXT_BYTES];        /* and those of tensors that are quantised */
    bool digest;
    bool verify;
    bool delta;
    placement delta_device;
    uint32_t threads; /* for host copies; 0 for auto */
    security_kind security;
    char key_file[SETTINGS_TEXT_BYTES]; /* "" for the user's own */
    bool endpoint_is_default;           /* nothing set `endpoint` */
    wsync_observer observer;
    void *observer_context;
} settings;

/* Valid until `given` next changes. The values are the first member of a wsync_settings. */
static inline const settings *settings_values(const wsync_settings *given) {
    return (const settings *)given;
}

#endif
