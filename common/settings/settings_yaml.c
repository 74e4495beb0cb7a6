#include <stdio.h>
#include <strings.h>
#include <yaml.h>

#include "common/settings/settings_file.h"

enum {
    DEEPEST_NESTING = 16
};

typedef struct yaml_input {
    settings_file *file;
    yaml_document_t document;
    wsync_error *error;
} yaml_input;

static wsync_status syntax_error(settings_file *file, const yaml_parser_t *parser, span text,
                                 wsync_error *error) {
    if (parser->error == YAML_MEMORY_ERROR) {
        return error_no_memory(error);
    }
    if (parser->error == YAML_READER_ERROR) {
        file->line = 1;
        for (size_t i = 0; i < SMALLER(parser->problem_offset, text.size); i++) {
            file->line += text.data[i] == '\n';
        }
        return error_set(error, WSYNC_ERR_SETTINGS, "%s; save the file as UTF-8", parser->problem);
    }
    /* An open quote or a missing colon is noticed only lines later. */
    bool scanning = parser->error == YAML_SCANNER_ERROR && parser->context;
    bool at_tab = parser->buffer.pointer < parser->buffer.last && *parser->buffer.pointer == '\t';
    file->line = (scanning && !at_tab ? parser->context_mark : parser->problem_mark).line + 1;
    return error_set(error, WSYNC_ERR_SETTINGS, "not valid YAML: %s",
                     at_tab ? "indent with spaces, not tabs" : parser->problem);
}

static wsync_status parser_open(yaml_parser_t *parser, span text, wsync_error *error) {
    if (!yaml_parser_initialize(parser)) {
        return error_no_memory(error);
    }
    yaml_parser_set_input_string(parser, (const unsigned char *)text.data, text.size);
    return WSYNC_OK;
}

/* Checks the depth and the number of documents before libyaml loads the file. Loading takes time
 * that grows with the square of the depth, and would stop silently after the first document. */
static wsync_status check_outline(settings_file *file, span text, wsync_error *error) {
    yaml_parser_t parser;
    TRY(parser_open(&parser, text, error));
    wsync_status status = WSYNC_OK;
    int depth = 0;
    int documents = 0;
    for (bool more = true; more && status == WSYNC_OK;) {
        yaml_event_t event;
        if (!yaml_parser_parse(&parser, &event)) {
            status = syntax_error(file, &parser, text, error);
            break;
        }
        yaml_event_type_t type = event.type;
        bool is_empty = type == YAML_SCALAR_EVENT && event.data.scalar.length == 0;
        bool opens = type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT;
        file->line = event.start_mark.line + 1;
        yaml_event_delete(&event);

        documents += type == YAML_DOCUMENT_START_EVENT;
        depth += opens - (type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT);
        more = type != YAML_STREAM_END_EVENT;
        if (documents > 1 && (opens || (type == YAML_SCALAR_EVENT && !is_empty))) {
            status = error_set(error, WSYNC_ERR_SETTINGS,
                               "a second YAML document starts here; remove the --- before it");
        } else if (depth > DEEPEST_NESTING) {
            status = error_set(error, WSYNC_ERR_SETTINGS, "nested too deeply for a settings file");
        }
    }
    yaml_parser_delete(&parser);
    return status;
}

/* NULL unless the node is text, with no NUL in it. */
static const char *text_of(const yaml_node_t *node) {
    if (node->type != YAML_SCALAR_NODE) {
        return NULL;
    }
    const char *text = (const char *)node->data.scalar.value;
    return strlen(text) == node->data.scalar.length ? text : NULL;
}

static bool is_null(const yaml_node_t *node) {
    const char *text = text_of(node);
    return text && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (*text == '\0' || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

static wsync_status join_list(yaml_input *input, const char *key, const yaml_node_t *list,
                              char joined[SETTINGS_TEXT_BYTES]) {
    size_t used = 0;
    for (const yaml_node_item_t *item = list->data.sequence.items.start;
         item < list->data.sequence.items.top; item++) {
        const char *text = text_of(yaml_document_get_node(&input->document, *item));
        if (!text) {
            return error_set(input->error, WSYNC_ERR_SETTINGS, "each item of %s must be text", key);
        }
        used += (size_t)snprintf(joined + used, SETTINGS_TEXT_BYTES - used, "%s%s", used ? "," : "",
                                 text);
        if (used >= SETTINGS_TEXT_BYTES) {
            return error_set(input->error, WSYNC_ERR_SETTINGS, "%s is longer than %d bytes", key,
                             SETTINGS_TEXT_BYTES - 1);
        }
    }
    return WSYNC_OK;
}

static wsync_status read_entry(yaml_input *input, wsync_role section, const char *key,
                               const yaml_node_t *value) {
    const setting_row *row = NULL;
    TRY(settings_require(key, &row, input->error));
    char joined[SETTINGS_TEXT_BYTES] = "";
    const char *text = text_of(value);
    if (value->type == YAML_SEQUENCE_NODE && row->type->kind == SETTING_LIST) {
        TRY(join_list(input, row->key, value, joined));
        text = joined;
    }
    if (!text) {
        return error_set(input->error, WSYNC_ERR_SETTINGS, "%s takes one value, which must be %s",
                         row->key, row->type->expected);
    }
    return settings_file_entry(input->file, section, key, is_null(value) ? NULL : text,
                               input->error);
}

/* The role sections may stand at the root or under "weightsync", and hold no sections. */
static wsync_status read_mapping(yaml_input *input, const yaml_node_t *mapping, wsync_role section,
                                 bool is_root) {
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key_node = yaml_document_get_node(&input->document, pair->key);
        const yaml_node_t *value = yaml_document_get_node(&input->document, pair->value);
        const char *key = text_of(key_node);
        input->file->line = key_node->start_mark.line + 1;
        if (!key) {
            return error_set(input->error, WSYNC_ERR_SETTINGS, "a key must be a word");
        }
        wsync_role inner = WSYNC_ROLE_NONE;
        bool is_mapping = value->type == YAML_MAPPING_NODE;
        if (settings_file_section(key, &inner, NULL) != WSYNC_OK) {
            /* "consumers" above a mapping is a misspelt section, not a bad count. */
            TRY(is_mapping && section == WSYNC_ROLE_NONE
                    ? settings_file_section(key, &inner, input->error)
                    : read_entry(input, section, key, value));
        } else if (section != WSYNC_ROLE_NONE || (inner == WSYNC_ROLE_NONE && !is_root)) {
            return error_set(input->error, WSYNC_ERR_SETTINGS,
                             "the section %s is inside another; check its indentation", key);
        } else if (is_mapping) {
            TRY(read_mapping(input, value, inner, false));
        } else if (!is_null(value)) {
            return error_set(input->error, WSYNC_ERR_SETTINGS,
                             "%s is a section, so it takes indented \"key: value\" lines%s", key,
                             inner == WSYNC_ROLE_CONSUMER ? "; the count is called consumers" : "");
        }
    }
    return WSYNC_OK;
}

static wsync_status read_document(yaml_input *input) {
    const yaml_node_t *root = yaml_document_get_root_node(&input->document);
    if (!root || is_null(root)) {
        return WSYNC_OK;
    }
    if (root->type != YAML_MAPPING_NODE) {
        input->file->line = root->start_mark.line + 1;
        return error_set(input->error, WSYNC_ERR_SETTINGS,
                         "expected \"key: value\", with a space after the colon");
    }
    return read_mapping(input, root, WSYNC_ROLE_NONE, true);
}

wsync_status settings_yaml_read(settings_file *file, span text, wsync_error *error) {
    TRY(check_outline(file, text, error));
    yaml_parser_t parser;
    TRY(parser_open(&parser, text, error));
    yaml_input input = {.file = file, .error = error};
    wsync_status status = WSYNC_OK;
    if (yaml_parser_load(&parser, &input.document)) {
        status = read_document(&input);
        yaml_document_delete(&input.document);
    } else {
        status = syntax_error(file, &parser, text, error);
    }
    yaml_parser_delete(&parser);
    return status;
}
