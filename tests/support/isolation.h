/* Namespaces that make processes of one host seem to be on several. They are for a test's own
 * process, before it starts threads, and give false where the system does not allow them. */
#ifndef TESTS_SUPPORT_ISOLATION_H
#define TESTS_SUPPORT_ISOLATION_H

#include <stdbool.h>

/* Lets it and its children call unshare, as the same user. */
bool isolation_allow(void);

/* Moves it to a network with only a loopback interface, which also has this IPv4 address. */
bool isolation_enter_network(const char *address);
/* There: replaces that address. */
bool isolation_set_address(const char *address);
/* There: gives it this text as its /etc/hosts. */
bool isolation_name_hosts(const char *text);

#endif
