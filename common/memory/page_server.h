/* A thread that gives the descriptors of some GPU pages to processes of this user that have its
 * key. It makes each descriptor when asked and closes it at once, so it keeps no page's memory. */
#ifndef COMMON_MEMORY_PAGE_SERVER_H
#define COMMON_MEMORY_PAGE_SERVER_H

#include "common/device/device.h"
#include "common/memory/page_socket.h"

typedef struct page_server page_server;

/* It copies the list. A client that asks nothing for `timeout` is disconnected. */
WSYNC_MUST_USE wsync_status page_server_start(page_server **self, wsync_device device,
                                              const device_allocation *pages, size_t count,
                                              int64_t timeout, wsync_error *error);
const page_key *page_server_key(const page_server *self);
/* Takes NULL. */
void page_server_stop(page_server *self);

#endif
