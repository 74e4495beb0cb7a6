#ifndef COMMON_TRANSPORT_TCP_TCP_RECEIVER_H
#define COMMON_TRANSPORT_TCP_TCP_RECEIVER_H

#include "common/transport/sender_receiver.h"

extern const receiver_ops tcp_receiver;

#endif
