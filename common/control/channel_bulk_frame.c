#include "common/control/channel_bulk_frame.h"

#include <stdlib.h>

#include "common/control/channel_socket.h"

span channel_bulk_frame_bytes(channel_bulk_frame *self) {
    return (span){zmq_msg_data(&self->frame), zmq_msg_size(&self->frame)};
}

void channel_bulk_frame_destroy(channel_bulk_frame *self) {
    if (self != NULL) {
        zmq_msg_close(&self->frame);
    }
    free(self);
}
