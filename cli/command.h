/* A command of the weightsync program. To add one, define it in a file of its own, declare it here
 * and list it in main.c. */
#ifndef CLI_COMMAND_H
#define CLI_COMMAND_H

#include <weightsync/settings.h>

#include "common/base/error.h"

/* The parsed command line; see cli/options.h. */
typedef struct options options;

typedef struct command_flag {
    const char *name;  /* without its dashes; it hides a setting of the same name */
    const char *value; /* what --help calls its value, such as "PATH"; NULL if it takes none */
    const char *help;
    bool required;
} command_flag;

typedef struct command {
    const char *name;          /* one word, or two with a space between */
    const char *summary;       /* a sentence with no full stop */
    const char *operand;       /* what --help calls its one required operand; NULL for none */
    const command_flag *flags; /* ends at a zeroed row; NULL for none */
    bool takes_settings;       /* --config, and every setting as a flag */
    /* main prints the message of a failure, and exits with 2 for WSYNC_ERR_SETTINGS, else 1. */
    wsync_status (*run)(const options *given, wsync_error *error);
} command;

extern const command bench_collectives_command;
extern const command bench_sync_command;
extern const command config_command;
extern const command consume_command;
extern const command demo_command;
extern const command doctor_command;
extern const command keygen_command;
extern const command produce_command;
extern const command relay_command;
extern const command status_command;

/* Bad usage exits like a bad setting. */
#define error_usage(error, ...) error_set(error, WSYNC_ERR_SETTINGS, __VA_ARGS__)

#endif
