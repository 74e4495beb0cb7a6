#include "cli/options.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/settings/settings_value.h"
#include "common/settings/spelling.h"

enum {
    MAX_OWN_FLAGS = 32,
    MAX_FLAGS = MAX_OWN_FLAGS + 4 + SETTINGS_COUNT,
    NAME_BYTES = 64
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

static void spell(char *spelling, const char *name, size_t length) {
    snprintf(spelling, NAME_BYTES, "%.*s", (int)length, name);
    for (char *at = strchr(spelling, '_'); at; at = strchr(at, '_')) {
        *at = '-';
    }
}

/* Gives `count` for an unknown name. */
static size_t index_of(const options *given, const char *name, size_t length) {
    char spelling[NAME_BYTES];
    spell(spelling, name, length);
    size_t i = 0;
    while (i < given->count && strcasecmp(given->flags[i].spelling, spelling) != 0) {
        i++;
    }
    return i;
}

static void add_flag(options *given, command_flag row, const setting_row *setting) {
    if (index_of(given, row.name, strlen(row.name)) == given->count) {
        known_flag *flag = &given->flags[given->count++];
        *flag = (known_flag){.row = row, .setting = setting};
        spell(flag->spelling, row.name, strlen(row.name));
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
    const char *name = argument + strspn(argument, "-");
    char spelling[NAME_BYTES];
    spell(spelling, name, strcspn(name, "="));
    const char *candidates[MAX_FLAGS];
    for (size_t i = 0; i < given->count; i++) {
        candidates[i] = given->flags[i].spelling;
    }
    const char *nearest = spelling_nearest(spelling, candidates, given->count);
    int length = (int)strcspn(argument, "=");
    if (nearest) {
        return error_usage(error, "unknown flag %.*s; did you mean --%s?", length, argument,
                           nearest);
    }
    return error_usage(error, "unknown flag %.*s; see weightsync %s --help", length, argument,
                       given->chosen->name);
}

/* Takes the flag at arguments[*at], and steps over its value if that is the next argument. */
static wsync_status take_flag(options *given, int count, char **arguments, int *at,
                              wsync_error *error) {
    const char *argument = strcmp(arguments[*at], "-h") == 0 ? "--help" : arguments[*at];
    size_t length = strcspn(argument, "=");
    size_t index = argument[1] == '-' ? index_of(given, argument + 2, length - 2) : given->count;
    if (index == given->count) {
        return refuse_unknown(given, argument, error);
    }
    known_flag *flag = &given->flags[index];
    const char *next = *at + 1 < count ? arguments[*at + 1] : NULL;
    if (argument[length] == '=') {
        if (!flag->row.value && !flag->setting) {
            return error_usage(error, "--%s takes no value", flag->spelling);
        }
        flag->value = argument + length + 1;
    } else if (next && strncmp(next, "--", 2) != 0 &&
               (flag->row.value || (flag->setting && next[0] != '-'))) {
        flag->value = arguments[++*at];
    } else if (flag->row.value) {
        return error_usage(error, "--%s needs a value: --%s %s", flag->spelling, flag->spelling,
                           flag->row.value);
    } else {
        flag->value = "true";
    }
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
    bool flags_ended = false;
    for (int at = 0; at < count; at++) {
        if (!flags_ended && strcmp(arguments[at], "--") == 0) {
            flags_ended = true;
        } else if (!flags_ended && arguments[at][0] == '-') {
            TRY(take_flag(given, count, arguments, &at, error));
        } else if (given->chosen->operand && !given->operand) {
            given->operand = arguments[at];
        } else {
            return error_usage(error, "unexpected argument \"%s\"; see weightsync %s --help",
                               arguments[at], given->chosen->name);
        }
        if (options_has(given, "help")) {
            return WSYNC_OK;
        }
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
    size_t index = index_of(given, name, strlen(name));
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
