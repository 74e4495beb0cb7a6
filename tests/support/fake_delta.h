/* The fake GPU's kernels for deltas: the CPU's twins, run as late as its other work. */
#ifndef TESTS_SUPPORT_FAKE_DELTA_H
#define TESTS_SUPPORT_FAKE_DELTA_H

#include "common/device/device.h"

wsync_status fake_find_changes(wsync_device device, const delta_search *search, wsync_stream stream,
                               wsync_error *error);
wsync_status fake_apply_changes(wsync_device device, const delta_application *delta,
                                wsync_stream stream, wsync_error *error);

#endif
