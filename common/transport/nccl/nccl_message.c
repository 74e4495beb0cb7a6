#include "common/transport/nccl/nccl_message.h"

static const codec_field fields[] = {
    CODEC_FIELD(nccl_message, type, CODEC_UINT),
    CODEC_FIELD(nccl_message, generation, CODEC_UINT),
    CODEC_FIELD(nccl_message, id, CODEC_BYTES),
    CODEC_FIELD(nccl_message, rank, CODEC_UINT),
    CODEC_FIELD(nccl_message, ranks, CODEC_UINT),
    CODEC_FIELD(nccl_message, most_blocks, CODEC_UINT),
    CODEC_FIELD(nccl_message, index, CODEC_UINT),
    CODEC_FIELD(nccl_message, status, CODEC_UINT),
    CODEC_FIELD(nccl_message, reason, CODEC_TEXT),
    CODEC_FIELD(nccl_message, stays_on_host, CODEC_BOOL),
    CODEC_FIELD(nccl_message, takes_turns, CODEC_BOOL),
    CODEC_FIELD(nccl_message, turn, CODEC_UINT),
};
const codec_schema nccl_message_schema = {fields, COUNT_OF(fields)};

void nccl_message_send(const nccl_message *self, message envelope, event_loop *loop,
                       channel_peer to) {
    envelope.type = MESSAGE_TRANSPORT;
    envelope.transport = span_of_text("nccl");
    if (event_loop_encode_body(loop, &nccl_message_schema, self, &envelope.body)) {
        outbox out = event_loop_outbox(loop);
        (void)out.send(out.context, to, &envelope);
    }
}

wsync_status nccl_message_failure(const nccl_message *self, wsync_error *error) {
    return message_failure(&(message){.status = self->status, .reason = self->reason}, error);
}
