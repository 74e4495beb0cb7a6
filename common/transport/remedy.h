/* How an error ends when a transport that the settings name cannot be used. */
#ifndef COMMON_TRANSPORT_REMEDY_H
#define COMMON_TRANSPORT_REMEDY_H

#define TRANSPORT_REMEDY "; transport = auto would try the others"

#endif
