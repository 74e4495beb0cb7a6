#include "common/transport/tcp/tcp_part.h"

static const codec_field fields[] = {
    CODEC_FIELD(tcp_part, index, CODEC_UINT),
    CODEC_FIELD(tcp_part, offset, CODEC_UINT),
};
const codec_schema tcp_part_schema = {fields, COUNT_OF(fields)};
