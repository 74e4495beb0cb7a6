/* The command line after the command's name. Text that it gives out points into argv.
 *
 * Every command takes --help, --quiet and --verbose. A flag's value follows it or an equals sign,
 * its name may be spelt with dashes or underscores, and if it is repeated the last one counts. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include "cli/command.h"

/* Once in a process, since getopt_long keeps its place in globals. As in argv, arguments[0] is
 * skipped and arguments[count] is NULL. The names of flags are changed to their usual spelling. */
WSYNC_MUST_USE wsync_status options_parse(const command *chosen, int count, char **arguments,
                                          options **given, wsync_error *error);
void options_destroy(options *given);

/* Prints the command's --help to standard output. */
void options_print_help(const options *given);

/* `name` is as the command's table has it; a setting's flag goes by its key. */
bool options_has(const options *given, const char *name);
/* NULL if the flag is absent. */
const char *options_text(const options *given, const char *name);
/* Leaves *value, the default, alone if the flag is absent. */
WSYNC_MUST_USE wsync_status options_integer(const options *given, const char *name, int64_t least,
                                            int64_t most, int64_t *value, wsync_error *error);
/* The same for one of `words`, which end at NULL, spelt as freely as a setting's. */
WSYNC_MUST_USE wsync_status options_word(const options *given, const char *name,
                                         const char *const *words, int *index, wsync_error *error);
/* The same for what the setting `dtype` takes. Its auto leaves *dtype alone too. */
WSYNC_MUST_USE wsync_status options_dtype(const options *given, const char *name,
                                          wsync_dtype *dtype, wsync_error *error);
const char *options_operand(const options *given);

/* New settings for `role`, from the variables, --config and the flags. The caller destroys them. */
WSYNC_MUST_USE wsync_status options_settings(const options *given, wsync_role role,
                                             wsync_settings **result, wsync_error *error);

/* For a command with one role: logs each flag that only other roles read. */
void options_warn_of_unread(const options *given, wsync_role role);

#endif
