/* Random ids. Pids repeat across containers and restarts, so nothing is matched by pid. */
#ifndef COMMON_BASE_IDENTITY_H
#define COMMON_BASE_IDENTITY_H

#include <stdint.h>

/* Never 0. */
uint64_t identity_random(void);

/* The same in every thread of this process, and new in a forked child. */
uint64_t identity_of_process(void);

/* The same in every process and container under one running kernel. Never 0. */
uint64_t identity_of_host(void);

/* The same in processes between which a socket stays inside the kernel: those of one host that
 * share its network namespace. Never 0. */
uint64_t identity_of_network(void);

#endif
