#include "common/protocol/channel_cargo.h"

#include <stdlib.h>

#include "common/protocol/channel_socket.h"

span channel_cargo_bytes(channel_cargo *self) {
    return (span){zmq_msg_data(&self->frame), zmq_msg_size(&self->frame)};
}

void channel_cargo_destroy(channel_cargo *self) {
    if (self != NULL) {
        zmq_msg_close(&self->frame);
    }
    free(self);
}
