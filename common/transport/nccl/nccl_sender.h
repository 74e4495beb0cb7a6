#ifndef COMMON_TRANSPORT_NCCL_NCCL_SENDER_H
#define COMMON_TRANSPORT_NCCL_NCCL_SENDER_H

#include "common/transport/sender_receiver.h"

extern const sender_ops nccl_sender;

#endif
