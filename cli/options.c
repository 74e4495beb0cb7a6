#include "cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/settings/settings_table.h"
#include "common/settings/spelling.h"

enum {
    MAX_OWN_FLAGS = 32,
    MAX_FLAGS = MAX_OWN_FLAGS + 4 + SETTINGS_COUNT,
    NAME_BYTES = 64,
    OPERAND_CODE = 1,
    FIRST_FLAG_CODE = 256 /* getopt_long gives this plus the index of a flag */
};

typedef struct known_flag {
    command_flag row;
    char spelling[NAME_BYTES];  /* with dashes for underscores */
    const setting_row *setting; /* NULL unless it is one */
    const char *value;          /* NULL unless it was given */
} known_flag;

struct options {
    const command *chosen;
    known_flag flags[MAX_FLAGS];
    size_t count;
    const char *operand;
};

/* Changes a name, up to any "=", to lower case with dashes for underscores. */
static void normalise(char *name) {
    for (; *name && *name != '='; name++) {
        *name = (char)(*name == '_' ? '-' : tolower((unsigned char)*name));
    }
}

/* Gives `count` for an unknown name. */
static size_t index_of(const options *given, const char *name) {
    size_t i = 0;
    while (i < given->count && strcmp(given->flags[i].row.name, name) != 0) {
        i++;
    }
    return i;
}

static void add_flag(options *given, command_flag row, const setting_row *setting) {
    if (index_of(given, row.name) == given->count) {
        known_flag *flag = &given->flags[given->count++];
        *flag = (known_flag){.row = row, .setting = setting};
        snprintf(flag->spelling, NAME_BYTES, "%s", row.name);
        normalise(flag->spelling);
    }
}

static void list_flags(options *given, const command *chosen) {
    static const command_flag config = {"config", "FILE", "read settings from YAML or INI", false};
    static const command_flag shared[] = {
        {"quiet", NULL, "log only errors, and show no progress", false},
        {"verbose", NULL, "log every step", false},
        {"help", NULL, "print this text", false},
    };
    given->chosen = chosen;
    for (size_t i = 0; chosen->flags && chosen->flags[i].name && i < MAX_OWN_FLAGS; i++) {
        add_flag(given, chosen->flags[i], NULL);
    }
    if (chosen->takes_settings) {
        add_flag(given, config, NULL);
    }
    for (size_t i = 0; i < COUNT_OF(shared); i++) {
        add_flag(given, shared[i], NULL);
    }
    for (size_t i = 0; chosen->takes_settings && i < SETTINGS_COUNT; i++) {
        const setting_row *row = &settings_table[i];
        add_flag(given, (command_flag){row->key, row->hint, row->help, false}, row);
    }
}

static wsync_status refuse_unknown(const options *given, const char *argument, wsync_error *error) {
    char typed[NAME_BYTES];
    snprintf(typed, sizeof typed, "%.*s", (int)strcspn(argument, "="), argument);
    const char *candidates[MAX_FLAGS];
    for (size_t i = 0; i < given->count; i++) {
        candidates[i] = given->flags[i].spelling;
    }
    const char *nearest = spelling_nearest(typed + strspn(typed, "-"), candidates, given->count);
    if (nearest) {
        return error_usage(error, "unknown flag %s; did you mean --%s?", typed, nearest);
    }
    return error_usage(error, "unknown flag %s; see weightsync %s --help", typed,
                       given->chosen->name);
}

/* Takes the flag in `argument`, for which getopt_long has just given `code`. */
static wsync_status take_flag(options *given, int code, const char *argument, char **arguments,
                              wsync_error *error) {
    int index = (code == '?' || code == ':' ? optopt : code) - FIRST_FLAG_CODE;
    known_flag *flag = index >= 0 ? &given->flags[index] : NULL;
    /* getopt_long accepts abbreviations, which a new flag could make ambiguous. */
    if (!flag || strcspn(argument, "=") != strlen("--") + strlen(flag->spelling)) {
        return refuse_unknown(given, argument, error);
    }
    if (code == '?') {
        return error_usage(error, "--%s takes no value", flag->spelling);
    }
    /* It also takes the next flag as the value, if the value was left out. */
    if (code == ':' || (optarg == arguments[optind - 1] && strncmp(optarg, "--", 2) == 0)) {
        return error_usage(error, "--%s needs a value: --%s %s", flag->spelling, flag->spelling,
                           flag->row.value);
    }
    /* It finds an optional value only after "=", but "--digest false" is allowed too. */
    const char *next = arguments[optind];
    bool takes_next = !optarg && flag->setting && next && next[0] != '-';
    flag->value = takes_next ? arguments[optind++] : optarg ? optarg : "true";
    return WSYNC_OK;
}

static wsync_status take_operand(options *given, const char *argument, wsync_error *error) {
    if (!given->chosen->operand || given->operand) {
        return error_usage(error, "unexpected argument \"%s\"; see weightsync %s --help", argument,
                           given->chosen->name);
    }
    given->operand = argument;
    return WSYNC_OK;
}

static wsync_status check_required(const options *given, wsync_error *error) {
    const command *chosen = given->chosen;
    for (size_t i = 0; i < given->count; i++) {
        const known_flag *flag = &given->flags[i];
        if (flag->row.required && (!flag->value || !*flag->value)) {
            return error_usage(error, "%s needs --%s %s", chosen->name, flag->spelling,
                               flag->row.value);
        }
    }
    if (chosen->operand && (!given->operand || !*given->operand)) {
        return error_usage(error, "%s needs a %s", chosen->name, chosen->operand);
    }
    return WSYNC_OK;
}

static wsync_status take_arguments(options *given, int count, char **arguments,
                                   wsync_error *error) {
    struct option table[MAX_FLAGS + 1] = {0};
    for (size_t i = 0; i < given->count; i++) {
        const known_flag *flag = &given->flags[i];
        int takes = flag->row.value ? required_argument
                    : flag->setting ? optional_argument
                                    : no_argument;
        table[i] = (struct option){flag->spelling, takes, NULL, FIRST_FLAG_CODE + (int)i};
    }
    for (int code = 0; code != -1 && optind < count;) {
        char *argument = arguments[optind];
        if (argument[0] == '-') {
            normalise(argument);
        }
        /* "-" keeps the arguments in order, and ":" leaves the messages to us. */
        code = getopt_long(count, arguments, "-:h", table, NULL);
        if (code == 'h') {
            given->flags[index_of(given, "help")].value = "true";
        } else if (code == OPERAND_CODE && argument[0] != '-') {
            TRY(take_operand(given, argument, error));
        } else if (code != -1) {
            TRY(take_flag(given, code, argument, arguments, error));
        }
        if (options_has(given, "help")) {
            return WSYNC_OK;
        }
    }
    while (optind < count) {
        TRY(take_operand(given, arguments[optind++], error));
    }
    return check_required(given, error);
}

wsync_status options_parse(const command *chosen, int count, char **arguments, options **given,
                           wsync_error *error) {
    options *parsed = calloc(1, sizeof *parsed);
    if (!parsed) {
        return error_no_memory(error);
    }
    list_flags(parsed, chosen);
    wsync_status status = take_arguments(parsed, count, arguments, error);
    if (status != WSYNC_OK) {
        options_destroy(parsed);
        parsed = NULL;
    }
    *given = parsed;
    return status;
}

void options_destroy(options *given) {
    free(given);
}

static void print_flags(const options *given, const char *title, bool of_settings) {
    printf("\n%s\n", title);
    for (size_t i = 0; i < given->count; i++) {
        const known_flag *flag = &given->flags[i];
        if ((flag->setting != NULL) != of_settings) {
            continue;
        }
        int width = printf("  --%s %s", flag->spelling, flag->row.value ? flag->row.value : "");
        printf("%*s%s", LARGER(28 - width, 1), "", flag->row.help);
        if (flag->setting && *flag->setting->default_value) {
            printf(" (default: %s)", flag->setting->default_value);
        }
        putchar('\n');
    }
}

void options_print_help(const options *given) {
    const command *chosen = given->chosen;
    printf("Usage: weightsync %s", chosen->name);
    for (size_t i = 0; i < given->count; i++) {
        if (given->flags[i].row.required) {
            printf(" --%s %s", given->flags[i].spelling, given->flags[i].row.value);
        }
    }
    printf(" [FLAGS]%s%s\n\n%s.\n", chosen->operand ? " " : "",
           chosen->operand ? chosen->operand : "", chosen->summary);
    print_flags(given, "Flags:", false);
    if (chosen->takes_settings) {
        print_flags(given, "Settings (also WEIGHTSYNC_* variables, and keys in --config):", true);
    }
}

bool options_has(const options *given, const char *name) {
    return options_text(given, name) != NULL;
}

const char *options_text(const options *given, const char *name) {
    size_t index = index_of(given, name);
    return index < given->count ? given->flags[index].value : NULL;
}

wsync_status options_integer(const options *given, const char *name, int64_t least, int64_t most,
                             int64_t *value, wsync_error *error) {
    const char *text = options_text(given, name);
    if (!text) {
        return WSYNC_OK;
    }
    char *end = NULL;
    errno = 0;
    int64_t number = strtoll(text, &end, 10);
    if (end == text || *end) {
        return error_usage(error, "--%s must be a whole number, not \"%s\"", name, text);
    }
    if (errno != 0 || number < least || number > most) {
        return error_usage(error, "--%s must be from %" PRId64 " to %" PRId64 ", not %s", name,
                           least, most, text);
    }
    *value = number;
    return WSYNC_OK;
}

wsync_status options_word(const options *given, const char *name, const char *const *words,
                          int *index, wsync_error *error) {
    const char *text = options_text(given, name);
    char known[128] = "";
    for (int i = 0; text && words[i]; i++) {
        if (spelling_matches(text, words[i])) {
            *index = i;
            return WSYNC_OK;
        }
        const char *before = words[i + 1] ? ", " : " or ";
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i > 0 ? before : "", words[i]);
    }
    return text ? error_usage(error, "--%s must be %s, not \"%s\"", name, known, text) : WSYNC_OK;
}

wsync_status options_dtype(const options *given, const char *name, wsync_dtype *dtype,
                           wsync_error *error) {
    const char *text = options_text(given, name);
    const setting_row *row = settings_find("dtype");
    settings values = {0};
    if (text && setting_parse(row, text, &values, NULL) != WSYNC_OK) {
        return error_usage(error, "--%s must be %s, not \"%s\"", name, row->type->expected, text);
    }
    *dtype = values.dtype ? values.dtype : *dtype;
    return WSYNC_OK;
}

const char *options_operand(const options *given) {
    return given->operand;
}

static wsync_status apply_settings(const options *given, wsync_settings *target,
                                   wsync_error *error) {
    if (options_has(given, "config")) {
        TRY(wsync_settings_load(target, options_text(given, "config"), error));
    }
    for (size_t i = 0; i < given->count; i++) {
        const known_flag *flag = &given->flags[i];
        if (flag->setting && flag->value) {
            TRY(wsync_settings_set(target, flag->setting->key, flag->value, error));
        }
    }
    return WSYNC_OK;
}

void options_warn_of_unread(const options *given, wsync_role role) {
    for (size_t i = 0; i < given->count; i++) {
        const known_flag *flag = &given->flags[i];
        if (flag->setting && flag->value && (flag->setting->roles & SETTING_ROLE(role)) == 0) {
            log_write(WSYNC_LOG_WARNING, "--%s has no effect on %s", flag->spelling,
                      given->chosen->name);
        }
    }
}

wsync_status options_settings(const options *given, wsync_role role, wsync_settings **result,
                              wsync_error *error) {
    TRY(wsync_settings_create(role, result, error));
    wsync_status status = apply_settings(given, *result, error);
    if (status != WSYNC_OK) {
        wsync_settings_destroy(*result);
        *result = NULL;
    }
    return status;
}
