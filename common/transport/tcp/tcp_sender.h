#ifndef COMMON_TRANSPORT_TCP_TCP_SENDER_H
#define COMMON_TRANSPORT_TCP_TCP_SENDER_H

#include "common/transport/sender_receiver.h"

extern const sender_ops tcp_sender;

#endif
