#ifndef COMMON_TRANSPORT_RDMA_RDMA_SENDER_H
#define COMMON_TRANSPORT_RDMA_RDMA_SENDER_H

#include "common/transport/sender_receiver.h"

extern const sender_ops rdma_sender;

#endif
