/* Times updates over tcp://127.0.0.1 between two processes, with security = none and with CURVE,
 * each beside one raw ZeroMQ stream of the same run.
 *
 *     tcp_loopback [MIB [VARIANT...]]        tcp_loopback 1024 "" stripes=4,chunk_size=32MiB
 *
 * A variant is a list of settings, and "" is the defaults. Every update has new contents, and the
 * consumer compares each word once the clock has stopped. The raw stream does less: it sends frames
 * with no copy and drops them on arrival. Its best frame size counts.
 *
 * Both processes run this file in step; only the sender prints. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zmq.h>

#include "bench/support/harness.h"
#include "cli/trial/median.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/control/key.h"

#define MIB (UINT64_C(1) << 20)

enum {
    TENSORS = 64,
    ROUNDS = 5, /* timed, after one that is not */
    PATIENCE_MS = 30000,
    ENDPOINT_BYTES = 64,
    Z85_KEY_BYTES = 41
};

static const uint64_t frame_sizes[] = {MIB / 4, MIB, 4 * MIB};

typedef struct side {
    bool sends;
    int partner; /* a socket to the other process */
    uint64_t bytes;
    uint64_t *words;
    int64_t version;
    char key_file[64];
    char public_key[Z85_KEY_BYTES];
    char secret_key[Z85_KEY_BYTES];
    flat_model tensors;
} side;

static void must_zmq(int result) {
    require(result >= 0, zmq_strerror(zmq_errno()));
}

/* Returns once both are here, and leaves the sender's bytes with the receiver. */
static void share(const side *self, char *data, size_t size) {
    char heard[ENDPOINT_BYTES];
    require(send(self->partner, data, size, MSG_NOSIGNAL) > 0 &&
                recv(self->partner, self->sends ? heard : data, size, 0) > 0,
            "the other process has failed");
}

static void meet(const side *self) {
    share(self, &(char){0}, 1);
}

/* In GB/s, from ROUNDS + 1 times. */
static double median_rate(uint64_t bytes, double *seconds) {
    return (double)bytes / median_of(seconds + 1, ROUNDS) / 1e9;
}

static void *open_raw(const side *self, void *context, bool curve) {
    void *socket = zmq_socket(context, self->sends ? ZMQ_PUSH : ZMQ_PULL);
    must_zmq(zmq_setsockopt(socket, ZMQ_RCVTIMEO, &(int){PATIENCE_MS}, sizeof(int)));
    must_zmq(zmq_setsockopt(socket, ZMQ_SNDTIMEO, &(int){PATIENCE_MS}, sizeof(int)));
    if (curve) {
        must_zmq(zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, self->secret_key, Z85_KEY_BYTES));
    }
    if (curve && self->sends) {
        must_zmq(zmq_setsockopt(socket, ZMQ_CURVE_SERVER, &(int){1}, sizeof(int)));
    } else if (curve) {
        must_zmq(zmq_setsockopt(socket, ZMQ_CURVE_PUBLICKEY, self->public_key, Z85_KEY_BYTES));
        must_zmq(zmq_setsockopt(socket, ZMQ_CURVE_SERVERKEY, self->public_key, Z85_KEY_BYTES));
    }
    char endpoint[ENDPOINT_BYTES] = "";
    if (self->sends) {
        must_zmq(zmq_bind(socket, "tcp://127.0.0.1:*"));
        must_zmq(zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){sizeof endpoint}));
    }
    share(self, endpoint, sizeof endpoint);
    must_zmq(self->sends ? 0 : zmq_connect(socket, endpoint));
    return socket;
}

static void pass_frame(const side *self, void *socket, uint64_t offset, uint64_t size) {
    zmq_msg_t frame;
    if (self->sends) {
        must_zmq(zmq_msg_init_data(&frame, (char *)self->words + offset, size, NULL, NULL));
        must_zmq(zmq_msg_send(&frame, socket, 0));
    } else {
        zmq_msg_init(&frame);
        must_zmq(zmq_msg_recv(&frame, socket, 0));
        require(zmq_msg_size(&frame) == size, "a raw frame has the wrong size");
    }
    zmq_msg_close(&frame);
}

static double time_raw(const side *self, bool curve, uint64_t frame_bytes) {
    /* One encrypted stream is slow enough that an eighth of the bytes takes as long. */
    uint64_t bytes = round_up(curve ? self->bytes / 8 : self->bytes, frame_bytes);
    void *context = zmq_ctx_new();
    void *socket = open_raw(self, context, curve);
    double seconds[ROUNDS + 1];
    for (int round = 0; round <= ROUNDS; round++) {
        int64_t start = clock_now();
        for (uint64_t offset = 0; offset < bytes; offset += frame_bytes) {
            pass_frame(self, socket, offset, frame_bytes);
        }
        meet(self);
        seconds[round] = clock_seconds(clock_now() - start);
    }
    zmq_close(socket);
    zmq_ctx_term(context);
    return median_rate(bytes, seconds);
}

static uint64_t word_at(int64_t version, uint64_t index) {
    return (((uint64_t)version << 40) + index) * UINT64_C(0x9e3779b97f4a7c15);
}

static void fill(const side *self) {
    uint64_t *words = self->words;
    for (uint64_t i = 0, count = self->bytes / 8, version = self->version; i < count; i++) {
        words[i] = word_at((int64_t)version, i);
    }
}

static void compare(const side *self) {
    uint64_t differences = 0;
    for (uint64_t i = 0; i < self->bytes / 8; i++) {
        differences |= self->words[i] ^ word_at(self->version, i);
    }
    require(differences == 0, "the consumer's tensors differ from the producer's");
}

static wsync_settings *configure(const side *self, bool curve, const char *variant) {
    wsync_settings *made =
        tcp_settings(self->sends ? WSYNC_ROLE_PRODUCER : WSYNC_ROLE_CONSUMER, "tcp://127.0.0.1:0");
    set_setting(made, "device", "cpu");
    set_setting(made, "timeout", "30s");
    set_setting(made, "security", curve ? "curve" : "none");
    set_setting(made, "key_file", self->key_file);
    char list[256];
    snprintf(list, sizeof list, "%s", variant);
    for (char *rest = list; rest != NULL && *rest != '\0';) {
        assign_setting(made, strsep(&rest, ","));
    }
    return made;
}

static double produce(side *self, wsync_settings *configured) {
    wsync_producer *producer = NULL;
    must(wsync_producer_open(configured, &producer, &failure));
    must(wsync_producer_register(producer, self->tensors.views, TENSORS, &failure));
    char endpoint[ENDPOINT_BYTES] = "";
    snprintf(endpoint, sizeof endpoint, "%s", wsync_producer_endpoint(producer));
    share(self, endpoint, sizeof endpoint);
    double seconds[ROUNDS + 1];
    for (int round = 0; round <= ROUNDS; round++) {
        wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
        options.version = ++self->version;
        fill(self);
        meet(self);
        int64_t start = clock_now();
        must(wsync_producer_publish(producer, &options, NULL, &failure));
        seconds[round] = clock_seconds(clock_now() - start);
    }
    meet(self);
    wsync_producer_close(producer);
    return median_rate(self->bytes, seconds);
}

static void consume(side *self, wsync_settings *configured) {
    char endpoint[ENDPOINT_BYTES] = "";
    share(self, endpoint, sizeof endpoint);
    set_setting(configured, "endpoint", endpoint);
    wsync_consumer *consumer = NULL;
    must(wsync_consumer_open(configured, &consumer, &failure));
    must(wsync_consumer_bind(consumer, self->tensors.views, TENSORS, 0, &failure));
    for (int round = 0; round <= ROUNDS; round++) {
        meet(self);
        wsync_update *update = NULL;
        must(wsync_consumer_poll(consumer, WSYNC_ACCEPT_TIMEOUT, &update, &failure));
        must(wsync_update_apply(update, NULL, &failure));
        self->version++;
        compare(self);
    }
    wsync_consumer_close(consumer);
    meet(self);
}

static void run(side *self, bool curve, char **variants, int count) {
    const char *security = curve ? "curve" : "none";
    double best = 0;
    for (size_t i = 0; i < COUNT_OF(frame_sizes); i++) {
        double rate = time_raw(self, curve, frame_sizes[i]);
        best = LARGER(best, rate);
        if (self->sends) {
            printf("%-8s %6.2f %9s  one raw stream, frames of %" PRIu64 " KiB\n", security, rate,
                   "", frame_sizes[i] >> 10);
        }
    }
    for (int i = 0; i < count; i++) {
        wsync_settings *configured = configure(self, curve, variants[i]);
        if (self->sends) {
            double rate = produce(self, configured);
            printf("%-8s %6.2f %9.2f  update, %s\n", security, rate, rate / best,
                   variants[i][0] != '\0' ? variants[i] : "defaults");
        } else {
            consume(self, configured);
        }
        wsync_settings_destroy(configured);
    }
}

static void allocate(side *self) {
    self->words = aligned_alloc(4096, self->bytes);
    require(self->words != NULL, "out of memory");
    fill(self);
    for (int i = 0; i < TENSORS; i++) {
        flat_model_add(&self->tensors, WSYNC_UINT8, (int64_t)self->bytes / TENSORS);
    }
    flat_model_place(&self->tensors, WSYNC_CPU, self->words);
}

static side own;

static void remove_key(void) {
    unlink(own.key_file);
}

int main(int argc, char **argv) {
    const char *usage = "usage: tcp_loopback [MIB [KEY=VALUE,... ...]]";
    uint64_t mebibytes = argc > 1 ? (uint64_t)read_count(argv[1], 65536, usage) : 1024;
    own.bytes = round_up(mebibytes * MIB, frame_sizes[COUNT_OF(frame_sizes) - 1]);
    snprintf(own.key_file, sizeof own.key_file, "/tmp/tcp_loopback-%d.key", (int)getpid());
    must(key_create(own.key_file, &failure));
    atexit(remove_key);
    must_zmq(zmq_curve_keypair(own.public_key, own.secret_key));
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%" PRIu64 " MiB, medians of %d\nsecurity   GB/s  / best raw\n", own.bytes / MIB,
           ROUNDS);

    int pair[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0, "cannot make a socket pair");
    pid_t receiver = fork();
    require(receiver >= 0, "cannot fork");
    own.sends = receiver != 0;
    own.partner = pair[own.sends];
    close(pair[!own.sends]);
    if (!own.sends) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    }
    allocate(&own);
    for (int curve = 0; curve <= 1; curve++) {
        run(&own, curve, argc > 2 ? argv + 2 : (char *[]){""}, LARGER(argc - 2, 1));
    }
    free(own.words);
    int status = 0;
    return own.sends && (waitpid(receiver, &status, 0) < 0 || status != 0);
}
