#include "common/settings/settings_value.h"

#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/settings/spelling.h"

#define DIGITS "0123456789"
#define SPACES " \t\r\n"
#define KIB INT64_C(1024)
#define KB INT64_C(1000)
#define MINUTE (60 * SECOND)

/* A value is printed in the first unit that divides it, so the usual ones come first. */
/* clang-format off */
static const setting_word size_units[] = {
    {"TiB", KIB << 30}, {"GiB", KIB << 20}, {"MiB", KIB << 10}, {"KiB", KIB}, {"", 1},
    {"Ti", KIB << 30}, {"Gi", KIB << 20}, {"Mi", KIB << 10}, {"Ki", KIB},
    {"T", KIB << 30}, {"G", KIB << 20}, {"M", KIB << 10}, {"K", KIB},
    {"TB", KB * KB * KB * KB}, {"GB", KB * KB * KB}, {"MB", KB * KB}, {"kB", KB},
    {"B", 1}, {"byte", 1}, {"bytes", 1}, {0}};

static const setting_word duration_units[] = {
    {"h", 60 * MINUTE}, {"min", MINUTE}, {"s", SECOND}, {"ms", MILLISECOND}, {"us", MICROSECOND},
    {"ns", 1}, {"", SECOND}, {"millisecond", MILLISECOND}, {"milliseconds", MILLISECOND},
    {"sec", SECOND}, {"secs", SECOND}, {"second", SECOND}, {"seconds", SECOND},
    {"m", MINUTE}, {"mins", MINUTE}, {"minute", MINUTE}, {"minutes", MINUTE},
    {"hr", 60 * MINUTE}, {"hour", 60 * MINUTE}, {"hours", 60 * MINUTE},
    {"d", 1440 * MINUTE}, {"day", 1440 * MINUTE}, {"days", 1440 * MINUTE}, {0}};
/* clang-format on */

static const setting_word no_units[] = {{"", 1}, {0}};

static const setting_word *units_of(setting_kind kind) {
    return kind == SETTING_SIZE ? size_units : kind == SETTING_DURATION ? duration_units : no_units;
}

static bool is_text(setting_kind kind) {
    return kind == SETTING_TEXT || kind == SETTING_PATH || kind == SETTING_LIST ||
           kind == SETTING_ENDPOINT;
}

static const setting_word *word_by_text(const setting_word *words, const char *text) {
    for (; words && words->text; words++) {
        if (spelling_matches(text, words->text)) {
            return words;
        }
    }
    return NULL;
}

static const setting_word *word_by_value(const setting_word *words, int64_t value) {
    for (; words && words->text; words++) {
        if (words->value == value) {
            return words;
        }
    }
    return NULL;
}

/* Gives what follows the decimal number at the start of `text`, or NULL if there is none. */
static const char *read_decimal(const char *text, double *number) {
    char digits[64];
    size_t length = 0;
    for (size_t left = strspn(text, DIGITS "._eE+-"); left > 0; left--, text++) {
        if (length + 1 == sizeof digits) {
            return NULL;
        }
        if (*text != '_') {
            digits[length++] = *text;
        }
    }
    digits[length] = '\0';
    /* The host program's locale may have a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) {
        return NULL;
    }
    char *end = NULL;
    *number = strtod_l(digits, &end, plain);
    freelocale(plain);
    return length > 0 && *end == '\0' ? text : NULL;
}

static bool parse_number(const setting_type *type, const char *text, int64_t *value) {
    double number = 0;
    const char *rest = read_decimal(text, &number);
    const setting_word *unit =
        rest ? word_by_text(units_of(type->kind), rest + strspn(rest, SPACES)) : NULL;
    /* In the smallest unit a point is refused, since 1.000 may be meant as a thousand. */
    if (!unit || (unit->value == 1 && strchr(text, '.'))) {
        return false;
    }
    double scaled = number * (double)unit->value;
    if (scaled < (double)type->least || scaled > (double)type->most ||
        (unit->value == 1 && scaled != floor(scaled))) {
        return false;
    }
    *value = llround(scaled);
    return true;
}

static bool parse_device(const setting_type *type, const char *text, int64_t *value) {
    static const char prefix[] = "cuda:";
    int64_t ordinal = 0;
    if (strncasecmp(text, prefix, strlen(prefix)) != 0 ||
        !parse_number(type, text + strlen(prefix), &ordinal)) {
        return false;
    }
    *value = WSYNC_CUDA(ordinal);
    return true;
}

/* Checks only the rough form, so that a typo is reported with its file and line. Opening a channel
 * checks the rest. */
static bool is_endpoint(const char *text) {
    const char *address = strstr(text, "://");
    if (!address) {
        return *text != '\0' && !strpbrk(text, ":/");
    }
    address += strlen("://");
    if (strncmp(text, "ipc://", strlen("ipc://")) == 0) {
        return *address != '\0';
    }
    const char *port = strrchr(address, ':');
    return strncmp(text, "tcp://", strlen("tcp://")) == 0 && port && port != address && port[1];
}

static wsync_status refuse(const setting_row *row, const char *text, wsync_error *error) {
    return error_set(error, WSYNC_ERR_SETTINGS, "%s must be %s, not \"%s\"", row->key,
                     row->type->expected, text);
}

static wsync_status refuse_long(const setting_row *row, size_t capacity, wsync_error *error) {
    return error_set(error, WSYNC_ERR_SETTINGS, "%s is longer than %zu bytes", row->key,
                     capacity - 1);
}

static wsync_status store_text(const setting_row *row, const char *text, char *field,
                               wsync_error *error) {
    const setting_type *type = row->type;
    if (type->kind == SETTING_ENDPOINT && !is_endpoint(text)) {
        return refuse(row, text, error);
    }
    const char *home = "";
    if (type->kind == SETTING_PATH && strncmp(text, "~/", 2) == 0) {
        home = getenv("HOME");
        if (!home) {
            return error_set(error, WSYNC_ERR_SETTINGS, "%s starts with ~, but HOME is not set",
                             row->key);
        }
        text++;
    }
    if (type->kind != SETTING_PATH && !text_is_utf8(text, strlen(text))) {
        return error_set(error, WSYNC_ERR_SETTINGS, "%s is not UTF-8: \"%s\"", row->key, text);
    }
    if (strlen(home) + strlen(text) >= type->field_bytes) {
        return refuse_long(row, type->field_bytes, error);
    }
    snprintf(field, type->field_bytes, "%s%s", home, text);
    return WSYNC_OK;
}

static wsync_status store_number(const setting_row *row, const char *text, void *field,
                                 wsync_error *error) {
    const setting_type *type = row->type;
    const setting_word *word = word_by_text(type->words, text);
    int64_t value = word ? word->value : 0;
    bool valid =
        word || (type->kind == SETTING_DEVICE ? parse_device(type, text, &value)
                                              : type->most && parse_number(type, text, &value));
    if (!valid) {
        return refuse(row, text, error);
    }
    if (type->field_bytes == sizeof(int64_t)) {
        *(int64_t *)field = value;
    } else if (type->field_bytes == sizeof(int32_t)) {
        *(int32_t *)field = (int32_t)value;
    } else if (type->field_bytes == sizeof(bool)) {
        *(bool *)field = value != 0;
    }
    return WSYNC_OK;
}

wsync_status setting_parse(const setting_row *row, const char *text, settings *values,
                           wsync_error *error) {
    text += strspn(text, SPACES);
    size_t length = strlen(text);
    while (length > 0 && strchr(SPACES, text[length - 1])) {
        length--;
    }
    char trimmed[SETTINGS_TEXT_BYTES] = "";
    if (length >= sizeof trimmed) {
        bool has_limit = is_text(row->type->kind);
        return refuse_long(row, has_limit ? row->type->field_bytes : sizeof trimmed, error);
    }
    memcpy(trimmed, text, length);
    trimmed[length] = '\0';
    char *field = (char *)values + row->offset;
    return is_text(row->type->kind) ? store_text(row, trimmed, field, error)
                                    : store_number(row, trimmed, field, error);
}

static int64_t load_number(const setting_row *row, const settings *values) {
    const void *field = (const char *)values + row->offset;
    switch (row->type->field_bytes) {
    case sizeof(int64_t):
        return *(const int64_t *)field;
    case sizeof(int32_t):
        return *(const int32_t *)field;
    case sizeof(bool):
        return *(const bool *)field;
    default:
        return 0;
    }
}

void setting_format(const setting_row *row, const settings *values,
                    char text[SETTINGS_TEXT_BYTES]) {
    const setting_type *type = row->type;
    if (is_text(type->kind)) {
        snprintf(text, SETTINGS_TEXT_BYTES, "%s", (const char *)values + row->offset);
        return;
    }
    int64_t value = load_number(row, values);
    const setting_word *word = word_by_value(type->words, value);
    if (word) {
        snprintf(text, SETTINGS_TEXT_BYTES, "%s", word->text);
    } else if (type->kind == SETTING_DEVICE) {
        snprintf(text, SETTINGS_TEXT_BYTES, "cuda:%d", WSYNC_CUDA_ORDINAL(value));
    } else if (value == 0) {
        snprintf(text, SETTINGS_TEXT_BYTES, "0");
    } else {
        const setting_word *unit = units_of(type->kind);
        while (value % unit->value != 0) {
            unit++;
        }
        snprintf(text, SETTINGS_TEXT_BYTES, "%" PRId64 "%s", value / unit->value, unit->text);
    }
}

bool setting_number(const setting_row *row, const settings *values, int64_t *number) {
    setting_kind kind = row->type->kind;
    if (is_text(kind) || kind == SETTING_WORD || kind == SETTING_DEVICE) {
        return false;
    }
    *number = load_number(row, values);
    return kind == SETTING_BOOLEAN || !word_by_value(row->type->words, *number);
}
