/* The public calls, and which of a default, a file, a variable and an argument wins. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/settings/settings_file.h"

#define VARIABLE_PREFIX "WEIGHTSYNC_"

enum {
    ORIGIN_BYTES = 512
};

/* A later level overrides an earlier one. Within a level, the value that is set last wins. */
typedef enum setting_level {
    LEVEL_DEFAULT,
    LEVEL_FILE,
    LEVEL_SECTION,
    LEVEL_VARIABLE,
    LEVEL_ARGUMENT
} setting_level;

typedef struct setting_origin {
    setting_level level;
    char text[ORIGIN_BYTES];
} setting_origin;

struct wsync_settings {
    settings values; /* must come first; see settings_values */
    setting_origin origins[SETTINGS_COUNT];
    char formatted[SETTINGS_TEXT_BYTES];
};

static setting_origin *origin_of(wsync_settings *self, const char *key) {
    return &self->origins[settings_find(key) - settings_table];
}

static void derive(wsync_settings *self) {
    self->values.endpoint_is_default = origin_of(self, "endpoint")->level == LEVEL_DEFAULT;
    setting_origin *accept = origin_of(self, "accept_timeout");
    if (accept->level == LEVEL_DEFAULT && origin_of(self, "timeout")->level != LEVEL_DEFAULT) {
        self->values.accept_timeout = self->values.timeout;
        snprintf(accept->text, sizeof accept->text, "follows timeout");
    }
}

/* A value that another overrides is still checked. Otherwise a mistake in it would show only once
 * the override is removed. */
static wsync_status check(const setting_row *row, const char *text, wsync_error *error) {
    settings unused;
    return setting_parse(row, text, &unused, error);
}

static wsync_status assign(wsync_settings *self, const setting_row *row, const char *text,
                           setting_level level, const char *origin, wsync_error *error) {
    setting_origin *current = &self->origins[row - settings_table];
    if (level < current->level) {
        return check(row, text, error);
    }
    TRY(setting_parse(row, text, &self->values, error));
    current->level = level;
    snprintf(current->text, sizeof current->text, "%s", origin);
    derive(self);
    return WSYNC_OK;
}

static wsync_status read_variable(wsync_settings *self, const char *variable, wsync_error *error) {
    const char *value = strchr(variable, '=');
    /* Scripts clear a variable by leaving it empty. */
    if (strncmp(variable, VARIABLE_PREFIX, strlen(VARIABLE_PREFIX)) != 0 || !value || !value[1]) {
        return WSYNC_OK;
    }
    char name[SETTINGS_NAME_BYTES] = "";
    snprintf(name, sizeof name, "%.*s", (int)(value - variable), variable);
    const char *key = name + strlen(VARIABLE_PREFIX);
    const setting_row *row = settings_find(key);
    if (!row) {
        /* The build and the tests have variables with this prefix too, so warn only of one that
         * looks like a misspelt setting. */
        const setting_row *nearest = settings_nearest(key);
        if (nearest) {
            log_write(WSYNC_LOG_WARNING, "%s is ignored; did you mean the setting %s?", name,
                      nearest->key);
        }
        return WSYNC_OK;
    }
    wsync_status status = assign(self, row, value + 1, LEVEL_VARIABLE, name, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "%s", name);
    }
    return status;
}

static wsync_status fill(wsync_settings *self, wsync_error *error) {
    for (const setting_row *row = settings_table; row < settings_table + SETTINGS_COUNT; row++) {
        TRY(assign(self, row, row->default_value, LEVEL_DEFAULT, "default", error));
    }
    for (char **variable = environ; variable && *variable; variable++) {
        TRY(read_variable(self, *variable, error));
    }
    return WSYNC_OK;
}

static wsync_status missing_argument(const char *function, wsync_error *error) {
    return error_set(error, WSYNC_ERR_INVALID, "%s was given NULL", function);
}

wsync_status wsync_settings_create(wsync_role role, wsync_settings **created, wsync_error *error) {
    if (!created) {
        return missing_argument(__func__, error);
    }
    *created = NULL;
    if ((unsigned)role > WSYNC_ROLE_GROUP) {
        return error_set(error, WSYNC_ERR_INVALID, "%d is not a role", (int)role);
    }
    wsync_settings *self = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    self->values.role = role;
    wsync_status status = fill(self, error);
    if (status != WSYNC_OK) {
        free(self);
        return status;
    }
    *created = self;
    return WSYNC_OK;
}

void wsync_settings_destroy(wsync_settings *self) {
    free(self);
}

static wsync_status take_entry(const settings_file *file, wsync_role section,
                               const setting_row *row, const char *value, wsync_error *error) {
    wsync_settings *self = file->context;
    if (section != WSYNC_ROLE_NONE && section != self->values.role) {
        return check(row, value, error);
    }
    char origin[ORIGIN_BYTES];
    snprintf(origin, sizeof origin, "%s:%zu", file->path, file->line);
    return assign(self, row, value, section == WSYNC_ROLE_NONE ? LEVEL_FILE : LEVEL_SECTION, origin,
                  error);
}

wsync_status wsync_settings_load(wsync_settings *self, const char *path, wsync_error *error) {
    if (!self || !path) {
        return missing_argument(__func__, error);
    }
    wsync_settings updated = *self;
    settings_file file = {.path = path, .take = take_entry, .context = &updated};
    TRY(settings_file_read(&file, error));
    *self = updated;
    return WSYNC_OK;
}

wsync_status wsync_settings_set(wsync_settings *self, const char *key, const char *value,
                                wsync_error *error) {
    if (!self || !key || !value) {
        return missing_argument(__func__, error);
    }
    const setting_row *row = NULL;
    TRY(settings_require(key, &row, error));
    return assign(self, row, value, LEVEL_ARGUMENT, "argument", error);
}

wsync_status wsync_settings_get(wsync_settings *self, const char *key, const char **value,
                                const char **origin, wsync_error *error) {
    if (!self || !key) {
        return missing_argument(__func__, error);
    }
    const setting_row *row = NULL;
    TRY(settings_require(key, &row, error));
    if (value) {
        setting_format(row, &self->values, self->formatted);
        *value = self->formatted;
    }
    if (origin) {
        *origin = self->origins[row - settings_table].text;
    }
    return WSYNC_OK;
}

void wsync_settings_set_observer(wsync_settings *self, wsync_observer observer, void *context) {
    if (self) {
        self->values.observer = observer;
        self->values.observer_context = context;
    }
}
