/* weightsync keygen: makes the key that both ends of a tcp:// endpoint hold. */
#include "cli/options.h"
#include "cli/output.h"
#include "common/protocol/key.h"

static wsync_status run_keygen(const options *given, wsync_error *error) {
    TRY(key_create(options_operand(given), error));
    output_line("wrote a new key to %s; give it to every side as key_file", options_operand(given));
    return WSYNC_OK;
}

const command keygen_command = {
    .name = "keygen",
    .summary = "Make a key file for tcp:// endpoints",
    .operand = "FILE",
    .run = run_keygen,
};
