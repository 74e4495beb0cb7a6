#include "common/base/descriptors.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

wsync_status descriptors_check(int count, wsync_error *error) {
    int opened[DESCRIPTORS_MOST_CHECKED];
    int held = 0;
    while (held < count && (opened[held] = eventfd(0, EFD_CLOEXEC)) >= 0) {
        held++;
    }
    wsync_status status =
        held < count
            ? error_from_errno(error, "%d file descriptors must be free, and %d are", count, held)
            : WSYNC_OK;
    while (held > 0) {
        close(opened[--held]);
    }
    return status;
}

const char *descriptors_remedy(int cause) {
    return cause == EMFILE ? "; raise the limit with ulimit -n" : "";
}
