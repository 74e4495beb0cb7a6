/* doctor --engine. What is known of vLLM and SGLang is in the Python package, so that makes the
 * checks, and this only reads the flags and the model. */
#ifndef CLI_DOCTOR_ENGINE_H
#define CLI_DOCTOR_ENGINE_H

#include "cli/options.h"
#include "common/settings/settings.h"

/* Fails if the flags are of both kinds of doctor, or are for an engine and name none. */
WSYNC_MUST_USE wsync_status engine_check_flags(const options *given, wsync_error *error);

/* Python replaces this process, so it returns only on failure. `values` are a producer's. */
WSYNC_MUST_USE wsync_status engine_examine(const options *given, const settings *values,
                                           wsync_error *error);

#endif
