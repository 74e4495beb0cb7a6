/* weightsync keygen: makes the key that both ends of a tcp:// endpoint hold. */
#include "cli/options.h"
#include "cli/output.h"
#include "common/control/key.h"

static const command_flag flags[] = {
    {"json", NULL, "print one JSON object", false},
    {0},
};

static wsync_status run_keygen(const options *given, wsync_error *error) {
    const char *path = options_operand(given);
    TRY(key_create(path, error));
    if (options_has(given, "json")) {
        return output_json(json_pack("{so}", "key_file", output_json_text(path)), error);
    }
    output_line("wrote a new key to %s; give it to every side as key_file", path);
    return WSYNC_OK;
}

const command keygen_command = {
    .name = "keygen",
    .summary = "Make a key file for tcp:// endpoints",
    .operand = "FILE",
    .flags = flags,
    .run = run_keygen,
};
