/* A second address for a page socket: a file in /dev/shm. The abstract address belongs to a network
 * namespace, but containers that share their IPC namespace share that folder too. */
#ifndef COMMON_MEMORY_PAGE_SOCKET_FILE_H
#define COMMON_MEMORY_PAGE_SOCKET_FILE_H

#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

struct sockaddr_un page_socket_file_address(uint64_t name);

/* Gives a listener for page_socket_accept, or -1. A process's first call also removes the files
 * that killed processes have left. */
int page_socket_file_listen(uint64_t name);
void page_socket_file_remove(uint64_t name);

#endif
