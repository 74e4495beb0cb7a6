#include <stdio.h>
#include <stdlib.h>

#include "cli/interrupt.h"
#include "cli/options.h"
#include "cli/output.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/settings/spelling.h"

enum {
    EXIT_USAGE = 2
};

/* In the order of --help. */
/* clang-format off */
static const command *const commands[] = {
    &produce_command,
    &consume_command,
    &relay_command,
    &status_command,
    &demo_command,
    &doctor_command,
    &config_command,
    &keygen_command,
    &bench_sync_command,
    &bench_collectives_command,
    NULL,
};
/* clang-format on */

static void print_commands(FILE *out) {
    fputs("Usage: weightsync COMMAND [FLAGS]\n\n"
          "Moves a model's weights from a trainer to its inference workers.\n\nCommands:\n",
          out);
    for (size_t i = 0; commands[i]; i++) {
        fprintf(out, "  %-20s%s\n", commands[i]->name, commands[i]->summary);
    }
    fputs("\nweightsync COMMAND --help lists its flags. weightsync --version prints the release.\n",
          out);
}

static bool asks_for_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static bool begins_longer_name(const char *word) {
    for (size_t i = 0; commands[i]; i++) {
        const char *name = commands[i]->name;
        if (strncmp(name, word, strlen(word)) == 0 && name[strlen(word)] == ' ') {
            return true;
        }
    }
    return false;
}

/* Sets *words to how many of the arguments name the command. */
static wsync_status find_command(int count, char **arguments, const command **chosen, int *words,
                                 wsync_error *error) {
    char typed[128];
    bool in_group = begins_longer_name(arguments[0]);
    *words = in_group && count > 1 && arguments[1][0] != '-' ? 2 : 1;
    snprintf(typed, sizeof typed, "%s%s%s", arguments[0], *words > 1 ? " " : "",
             *words > 1 ? arguments[1] : "");
    const char *names[COUNT_OF(commands)];
    size_t known = 0;
    for (; commands[known]; known++) {
        names[known] = commands[known]->name;
        if (strcmp(names[known], typed) == 0) {
            *chosen = commands[known];
            return WSYNC_OK;
        }
    }
    if (in_group && *words == 1) {
        return error_usage(error, "\"%s\" needs a second word; see weightsync --help", typed);
    }
    const char *nearest = spelling_nearest(typed, names, known);
    if (nearest) {
        return error_usage(error, "unknown command \"%s\"; did you mean \"%s\"?", typed, nearest);
    }
    return error_usage(error, "unknown command \"%s\"; see weightsync --help", typed);
}

static wsync_status run(int count, char **arguments, wsync_error *error) {
    if (asks_for_help(arguments[0]) ||
        (count > 1 && begins_longer_name(arguments[0]) && asks_for_help(arguments[1]))) {
        print_commands(stdout);
        return WSYNC_OK;
    }
    if (strcmp(arguments[0], "--version") == 0) {
        output_line("weightsync %s", wsync_version());
        return WSYNC_OK;
    }
    const command *chosen = NULL;
    int words = 0;
    options *given = NULL;
    TRY(find_command(count, arguments, &chosen, &words, error));
    TRY(options_parse(chosen, count - words + 1, arguments + words - 1, &given, error));
    wsync_status status = WSYNC_OK;
    if (options_has(given, "help")) {
        options_print_help(given);
    } else {
        output_start_log(options_has(given, "verbose") ? WSYNC_LOG_DEBUG
                         : options_has(given, "quiet") ? WSYNC_LOG_ERROR
                                                       : WSYNC_LOG_INFO);
        status = chosen->run(given, error);
    }
    options_destroy(given);
    return status;
}

int main(int count, char **arguments) {
    if (count < 2) {
        print_commands(stderr);
        return EXIT_USAGE;
    }
    interrupt_install();
    output_start_log(WSYNC_LOG_INFO);
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = run(count - 1, arguments + 1, &error);
    output_status("");
    if (status == WSYNC_OK) {
        status = output_flush(&error);
    }
    if (status == WSYNC_OK) {
        return EXIT_SUCCESS;
    }
    bool interrupted = status == WSYNC_ERR_CANCELLED && interrupt_requested();
    log_write(WSYNC_LOG_ERROR, "%s", interrupted ? "interrupted" : error.message);
    return status == WSYNC_ERR_SETTINGS ? EXIT_USAGE : EXIT_FAILURE;
}
