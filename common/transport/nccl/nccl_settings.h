/* The variables of NCCL that the ranks of a communicator must share. NCCL does not compare them:
 * ranks that differ hang, or fail with an error that does not name the cause. */
#ifndef COMMON_TRANSPORT_NCCL_NCCL_SETTINGS_H
#define COMMON_TRANSPORT_NCCL_NCCL_SETTINGS_H

#include "common/base/error.h"

/* A line NAME=VALUE for each that is not at its default. */
typedef struct nccl_settings {
    char text[2560];
} nccl_settings;

/* This process's. */
void nccl_settings_read(nccl_settings *self);

/* Fails, with the remedy, if the consumer's differ from those of `who` in a way that matters. */
WSYNC_MUST_USE wsync_status nccl_settings_compare(const nccl_settings *consumer,
                                                  const nccl_settings *other, const char *who,
                                                  bool share_host, wsync_error *error);

#endif
