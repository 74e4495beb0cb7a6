#include <weightsync/types.h>

const char *wsync_version(void) {
    return WSYNC_RELEASE;
}
