#ifndef COMMON_TRANSPORT_RDMA_RDMA_RECEIVER_H
#define COMMON_TRANSPORT_RDMA_RDMA_RECEIVER_H

#include "common/transport/sender_receiver.h"

extern const receiver_ops rdma_receiver;

#endif
