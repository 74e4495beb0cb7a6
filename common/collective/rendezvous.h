/* A group's endpoint and this process's rank in it, from the settings and torchrun's variables. */
#ifndef COMMON_COLLECTIVE_RENDEZVOUS_H
#define COMMON_COLLECTIVE_RENDEZVOUS_H

#include "common/base/error.h"
#include "common/settings/settings.h"

typedef struct rendezvous {
    settings values; /* with the rank, the world size and this rank's endpoint filled in */
    char name[SETTINGS_TEXT_BYTES]; /* the endpoint as the user gave it */
    /* Not 0 where the port was derived from the name, and so might be another group's too. */
    uint64_t identity;
} rendezvous;

WSYNC_MUST_USE wsync_status rendezvous_find(rendezvous *self, const settings *given,
                                            wsync_error *error);

/* The same from the settings alone: rank 0 of 1 unless they say otherwise. */
WSYNC_MUST_USE wsync_status rendezvous_find_standalone(rendezvous *self, const settings *given,
                                                       wsync_error *error);

#endif
