#ifndef COMMON_TRANSPORT_NCCL_NCCL_RECEIVER_H
#define COMMON_TRANSPORT_NCCL_NCCL_RECEIVER_H

#include "common/transport/sender_receiver.h"

extern const receiver_ops nccl_receiver;

#endif
