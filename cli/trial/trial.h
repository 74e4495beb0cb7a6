/* A producer and its consumers, each a process, that pass versions of a synthetic model.
 *
 * The calls go in the order of this file. Close the trial whichever of them failed. */
#ifndef CLI_TRIAL_TRIAL_H
#define CLI_TRIAL_TRIAL_H

#include "cli/options.h"
#include "cli/trial/trial_team.h"

typedef struct trial_end {
    wsync_device device;
    char device_model[256]; /* "" for the host */
    uint64_t gpu_memory_before;
} trial_end;

/* Starts zeroed. */
typedef struct trial {
    wsync_settings *producer_settings;
    wsync_settings *consumer_settings;
    team peers;
    peer_order order;
    size_t producers; /* ranks, which hold rows; the caller may set it and the next */
    bool is_tensor_parallel;
    size_t consumers;
    trial_end producer;
    trial_end consumer;
    size_t tensors;
    uint64_t bytes; /* of the model in bfloat16 */
} trial;

/* Makes the two settings and one producer, which the caller may then change. */
WSYNC_MUST_USE wsync_status trial_configure(trial *self, const options *given, wsync_error *error);

/* Starts the processes, and learns their devices. */
WSYNC_MUST_USE wsync_status trial_start(trial *self, wsync_error *error);

/* Times a plain copy of the model from the producer's device to `target`. */
WSYNC_MUST_USE wsync_status trial_floor(trial *self, const model_shape *shape, wsync_device target,
                                        double *seconds, wsync_error *error);

/* `source` says how the producer holds the model; consumers hold it as row-major bfloat16, but for
 * what the producer's `fp8` names. If `floor_seconds` is not NULL, the floor is measured first,
 * while memory is still free. */
WSYNC_MUST_USE wsync_status trial_load(trial *self, const model_shape *shape,
                                       const model_storage *source, double *floor_seconds,
                                       wsync_error *error);

/* Publishes new contents while nothing else of the trial runs, and then compares every element on
 * every consumer. The first update also connects, registers and binds. */
WSYNC_MUST_USE wsync_status trial_update(trial *self, int64_t version, peer_answer *result,
                                         wsync_error *error);

/* How much more GPU memory is in use than just before the producer was opened. */
WSYNC_MUST_USE wsync_status trial_extra_gpu_memory(trial *self, int64_t *bytes, wsync_error *error);

void trial_close(trial *self);

typedef struct trial_label {
    char text[320];
} trial_label;
/* Such as "cuda:0 (NVIDIA H200)". */
trial_label trial_describe_end(const trial_end *end);

#endif
