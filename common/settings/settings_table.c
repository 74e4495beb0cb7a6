#include "common/settings/settings_table.h"

#include "common/base/clock.h"
#include "common/settings/spelling.h"

#define WORDS(...) ((const setting_word[]){__VA_ARGS__, {0}})
/* clang-format off */
#define SWITCH_WORDS(off, on)                                                                      \
    WORDS({"false", off}, {"no", off}, {"off", off}, {"0", off},                                   \
          {"true", on}, {"yes", on}, {"on", on}, {"1", on})
/* clang-format on */

#define BYTES_OF(field) sizeof(((settings *)NULL)->field)
/* The end of a row: its type, and its field. */
#define FIELD(field, kind_, ...)                                                                   \
    &(const setting_type){.kind = (kind_), .field_bytes = BYTES_OF(field), __VA_ARGS__},           \
        offsetof(settings, field)
#define TEXT_FIELD(field, kind) FIELD(field, kind, .expected = "text")
#define BOOLEAN_FIELD(field)                                                                       \
    FIELD(field, SETTING_BOOLEAN, .expected = "true or false", .words = SWITCH_WORDS(false, true))
#define COUNT_FIELD(field, least_, most_)                                                          \
    FIELD(field, SETTING_COUNT, .expected = "a whole number from " #least_ " to " #most_,          \
          .least = (least_), .most = (most_))
#define AUTO_COUNT_FIELD(field, automatic, least_, most_)                                          \
    FIELD(field, SETTING_COUNT, .expected = "auto or a whole number from " #least_ " to " #most_,  \
          .words = WORDS({"auto", automatic}), .least = (least_), .most = (most_))
#define PLACEMENT_FIELD(field)                                                                     \
    FIELD(field, SETTING_WORD, .expected = "auto, cpu or cuda",                                    \
          .words =                                                                                 \
              WORDS({"auto", PLACEMENT_AUTO}, {"cpu", PLACEMENT_CPU}, {"cuda", PLACEMENT_CUDA}))
#define DURATION_FIELD(field, least_, least_text)                                                  \
    FIELD(field, SETTING_DURATION,                                                                 \
          .expected = "a duration from " least_text " to 365d, such as 30, 30s or 500ms",          \
          .least = (least_), .most = LONGEST_DURATION)

enum {
    PRODUCER = SETTING_ROLE(WSYNC_ROLE_PRODUCER),
    CONSUMER = SETTING_ROLE(WSYNC_ROLE_CONSUMER),
    GROUP = SETTING_ROLE(WSYNC_ROLE_GROUP),
    ALL = PRODUCER | CONSUMER | GROUP
};

_Static_assert(SETTINGS_MAX_SLOTS == 64, "the row for slots spells this limit out");
_Static_assert(SETTINGS_MAX_STRIPES == 64, "so does the row for stripes");
_Static_assert(SETTINGS_MAX_CONSUMERS == 65536, "and that for consumers");

static const setting_word transports[] = {
    {"auto", TRANSPORT_AUTO},         {"cuda-direct", TRANSPORT_CUDA_DIRECT},
    {"cuda-ipc", TRANSPORT_CUDA_IPC}, {"nccl", TRANSPORT_NCCL},
    {"shm", TRANSPORT_SHM},           {"rdma", TRANSPORT_RDMA},
    {"tcp", TRANSPORT_TCP},           {0},
};

/* clang-format off */
static const setting_word dtypes[] = {
    {"auto", 0}, {"none", 0},
    {"float32", WSYNC_FLOAT32}, {"fp32", WSYNC_FLOAT32}, {"f32", WSYNC_FLOAT32},
    {"bfloat16", WSYNC_BFLOAT16}, {"bf16", WSYNC_BFLOAT16},
    {"float16", WSYNC_FLOAT16}, {"fp16", WSYNC_FLOAT16}, {"f16", WSYNC_FLOAT16}, {0}};

const setting_row settings_table[] = {
    {"endpoint", "ENDPOINT", "default", ALL,
     "where the sides meet: a name private to this user, ipc://PATH or tcp://HOST:PORT",
     FIELD(endpoint, SETTING_ENDPOINT, .expected = "a name, ipc://PATH or tcp://HOST:PORT")},
    {"name", "NAME", "", CONSUMER,
     "what reports call this consumer; made from the host's name if empty",
     TEXT_FIELD(name, SETTING_TEXT)},
    {"transport", "KIND", "auto", PRODUCER | CONSUMER,
     "cuda-direct, cuda-ipc, nccl, shm, rdma or tcp; auto takes the fastest that works",
     FIELD(transport, SETTING_WORD,
           .expected = "auto, cuda-direct, cuda-ipc, nccl, shm, rdma or tcp", .words = transports)},
    {"device", "DEVICE", "auto", ALL,
     "where this side's buffers live: auto, cpu, cuda or cuda:N",
     FIELD(device, SETTING_DEVICE, .expected = "auto, cpu, cuda or cuda:N", .most = 1023,
           .words = WORDS({"auto", DEVICE_AUTO}, {"cpu", WSYNC_CPU}, {"cuda", DEVICE_ANY_GPU}))},
    {"chunk_size", "SIZE", "auto", PRODUCER,
     "the size of one slot of the ring; auto suits the transport",
     FIELD(chunk_size, SETTING_SIZE,
           .expected = "auto or a size from 64 bytes to 1TiB, such as 512MiB",
           .words = WORDS({"auto", 0}), .least = 64, .most = INT64_C(1) << 40)},
    {"slots", "N", "auto", PRODUCER,
     "how many chunks the ring holds; auto suits the transport",
     AUTO_COUNT_FIELD(slots, 0, 1, 64)},
    {"stripes", "N", "auto", CONSUMER,
     "how many connections tcp uses to each producer; auto divides 8 among the producers",
     AUTO_COUNT_FIELD(stripes, 0, 1, 64)},
    {"rdma_memory", "PLACE", "auto", PRODUCER | CONSUMER,
     "where rdma's rings live: cpu or cuda; auto is this side's GPU if UCX can register its memory",
     PLACEMENT_FIELD(rdma_memory)},
    {"ucx_library", "PATH", "", PRODUCER | CONSUMER,
     "the libucp.so.0 that rdma loads; the dynamic loader searches for it if empty",
     TEXT_FIELD(ucx_library, SETTING_PATH)},
    {"ucx_transports", "NAMES", "", PRODUCER | CONSUMER,
     "comma-separated transports of UCX for rdma, in place of UCX_TLS; rc and srd if empty",
     TEXT_FIELD(ucx_transports, SETTING_LIST)},
    {"consumers", "N", "1", PRODUCER,
     "how many consumers an update waits for, and how many must commit it",
     COUNT_FIELD(consumers, 1, 65536)},
    {"timeout", "DURATION", "30s", ALL,
     "the longest wait without progress",
     DURATION_FIELD(timeout, MILLISECOND, "1ms")},
    {"accept_timeout", "DURATION", "10min", ALL,
     "the longest wait for a peer to appear or accept; follows timeout if only that is set",
     DURATION_FIELD(accept_timeout, 0, "0")},
    {"accept_grace", "DURATION", "1s", PRODUCER,
     "how long further consumers get to accept once enough have",
     DURATION_FIELD(accept_grace, 0, "0")},
    {"snapshots", "N", "2", PRODUCER,
     "how many copies a publish that does not wait may keep; with 1 it waits for the last transfer",
     FIELD(snapshots, SETTING_COUNT, .expected = "1 or 2", .least = 1, .most = 2)},
    {"snapshot_device", "PLACE", "auto", PRODUCER,
     "where snapshots of GPU tensors live: cpu or cuda; auto takes the GPU while it has room",
     PLACEMENT_FIELD(snapshot_device)},
    {"rank", "N", "auto", ALL,
     "this process's place in its trainer, replica or group; only a group's auto reads RANK",
     AUTO_COUNT_FIELD(rank, -1, 0, 65535)},
    {"world_size", "N", "auto", ALL,
     "the number of ranks in its trainer, replica or group; auto is 1, or for a group WORLD_SIZE",
     AUTO_COUNT_FIELD(world_size, -1, 1, 65536)},
    {"base_port", "PORT", "auto", PRODUCER,
     "with several ranks over tcp://, rank N also listens on this port plus N; auto takes free ones",
     AUTO_COUNT_FIELD(base_port, 0, 1, 65535)},
    {"replica", "NAME", "", CONSUMER,
     "the replica that this consumer is one rank of; its ranks become ready together",
     TEXT_FIELD(replica, SETTING_TEXT)},
    {"apply", "MODE", "in-place", CONSUMER,
     "in-place writes an update as it arrives; atomic first takes all of it into a spare copy",
     FIELD(atomic, SETTING_WORD, .expected = "in-place or atomic",
           .words = WORDS({"in-place", false}, {"atomic", true}))},
    {"spare_device", "PLACE", "auto", CONSUMER,
     "where atomic's spare copy lives: cpu or cuda; auto is the consumer's GPU if it has one",
     PLACEMENT_FIELD(spare_device)},
    {"cast", NULL, "false", CONSUMER,
     "convert floats to each destination's dtype, instead of refusing a mismatch",
     BOOLEAN_FIELD(cast)},
    {"dtype", "DTYPE", "auto", PRODUCER,
     "send floats as float32, bfloat16 or float16; auto sends them as they are",
     FIELD(dtype, SETTING_WORD, .expected = "auto, float32, bfloat16 or float16", .words = dtypes)},
    {"keep_dtype", "PATTERNS", "", PRODUCER,
     "comma-separated name patterns of tensors that dtype leaves alone",
     TEXT_FIELD(keep_dtype, SETTING_LIST)},
    {"fp8", "PATTERNS", "", PRODUCER,
     "comma-separated name patterns of tensors to send as FP8, each with a NAME_scale_inv",
     TEXT_FIELD(fp8, SETTING_LIST)},
    {"digest", NULL, "true", PRODUCER | CONSUMER,
     "check a digest of the bytes as they are copied",
     BOOLEAN_FIELD(digest)},
    {"verify", NULL, "false", CONSUMER,
     "reread the destinations after each update and check them against the digest",
     BOOLEAN_FIELD(verify)},
    {"delta", NULL, "false", PRODUCER,
     "keep the last version sent over tcp, and send only what changed",
     BOOLEAN_FIELD(delta)},
    {"delta_device", "PLACE", "auto", PRODUCER,
     "where delta keeps that version: cpu, or cuda for the producer's GPU if it has one; auto is cpu",
     PLACEMENT_FIELD(delta_device)},
    {"threads", "N", "auto", PRODUCER | CONSUMER,
     "how many threads copy host memory",
     AUTO_COUNT_FIELD(threads, 0, 1, 1024)},
    {"security", "KIND", "curve", ALL,
     "curve encrypts all that leaves a host; trusted-network lets the weights go "
     "unencrypted, by faster transports; none also uses no key",
     FIELD(security, SETTING_WORD, .expected = "curve, trusted-network or none",
           .words = WORDS({"curve", SECURITY_CURVE}, {"trusted-network", SECURITY_TRUSTED_NETWORK},
                          {"none", SECURITY_NONE}))},
    {"key_file", "PATH", "", ALL,
     "the key for tcp:// endpoints, from weightsync keygen; this user's own if empty",
     TEXT_FIELD(key_file, SETTING_PATH)},
};
/* clang-format on */

const char *wsync_settings_key(size_t index) {
    return index < SETTINGS_COUNT ? settings_table[index].key : NULL;
}

const setting_row *settings_find(const char *key) {
    for (size_t i = 0; i < SETTINGS_COUNT; i++) {
        if (spelling_matches(key, settings_table[i].key)) {
            return &settings_table[i];
        }
    }
    return NULL;
}

const setting_row *settings_nearest(const char *key) {
    const char *keys[SETTINGS_COUNT];
    for (size_t i = 0; i < SETTINGS_COUNT; i++) {
        keys[i] = settings_table[i].key;
    }
    const char *nearest = spelling_nearest(key, keys, SETTINGS_COUNT);
    return nearest ? settings_find(nearest) : NULL;
}

wsync_status settings_require(const char *key, const setting_row **row, wsync_error *error) {
    *row = settings_find(key);
    if (*row) {
        return WSYNC_OK;
    }
    const setting_row *nearest = settings_nearest(key);
    if (nearest) {
        return error_set(error, WSYNC_ERR_SETTINGS, "unknown setting \"%s\"; did you mean %s?", key,
                         nearest->key);
    }
    return error_set(error, WSYNC_ERR_SETTINGS,
                     "unknown setting \"%s\"; \"weightsync config\" lists them all", key);
}

const char *transport_name(transport_kind kind) {
    for (const setting_word *word = transports; word->text; word++) {
        if (word->value == kind) {
            return word->text;
        }
    }
    return "unknown";
}
