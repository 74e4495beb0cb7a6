/* What the files with a consumer's public calls share. */
#ifndef CONSUMER_HANDLE_H
#define CONSUMER_HANDLE_H

#include <weightsync/weightsync.h>

#include "consumer/transfer/reader.h"

struct wsync_update {
    wsync_consumer *consumer;
};

struct wsync_consumer {
    resources resources;
    input *input; /* an atomic_input if the settings say so, and otherwise a producer_input */
    reader reader;
    wsync_update update;
};

#endif
