#include "checkpoint/safetensors.h"

#include <endian.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/file.h"
#include "common/tensor/dtype.h"

#define METADATA_KEY "__metadata__"
#define error_corrupt(error, ...) error_set(error, WSYNC_ERR_CORRUPT, __VA_ARGS__)

enum {
    LENGTH_BYTES = 8,
    OPENING_BYTES = 32
};

void safetensors_destroy(safetensors_header *header) {
    for (size_t i = 0; i < header->count; i++) {
        free(header->tensors[i].name);
        free(header->tensors[i].shape);
    }
    free(header->tensors);
    *header = (safetensors_header){0};
}

wsync_view safetensors_view(const stored_tensor *tensor) {
    wsync_view view = WSYNC_VIEW_INIT;
    view.name = tensor->name;
    view.dtype = tensor->dtype;
    view.ndim = tensor->ndim;
    view.shape = tensor->shape;
    return view;
}

static wsync_status store(safetensors_header *header, const wsync_view *view, uint64_t offset,
                          uint64_t size, wsync_error *error) {
    if (!array_reserve(&header->tensors, &header->capacity, header->count + 1,
                       sizeof *header->tensors)) {
        return error_no_memory(error);
    }
    stored_tensor *tensor = &header->tensors[header->count++];
    *tensor = (stored_tensor){.name = strdup(view->name),
                              .dtype = view->dtype,
                              .ndim = view->ndim,
                              .shape = calloc((size_t)view->ndim + 1, sizeof *tensor->shape),
                              .offset = offset,
                              .size = size};
    if (!tensor->name || !tensor->shape) {
        return error_no_memory(error);
    }
    for (int32_t i = 0; i < view->ndim; i++) {
        tensor->shape[i] = view->shape[i];
    }
    return WSYNC_OK;
}

/* ---- Reading ---- */

/* Names files that are often mistaken for safetensors, by their first bytes. Read as a header's
 * length, each of these openings would be too large. */
static const char *recognise(const char *opening, size_t size) {
    static const char *const kinds[][2] = {
        {"version https://git-lfs", "a Git LFS pointer, not the weights; run `git lfs pull`"},
        {"PK\x03\x04",
         "a zip archive, such as torch.save writes, not a safetensors file; save it as one"},
        {"\x80\x02\x8a\x0a",
         "a pickle, such as torch.save wrote, not a safetensors file; save it as one"},
        {"GGUF", "a GGUF file, not a safetensors file; use the model's safetensors"},
        {"<!DOCTYPE", "a web page, not a safetensors file; download it again"},
        {"<!doctype", "a web page, not a safetensors file; download it again"},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (size >= strlen(kinds[i][0]) && memcmp(opening, kinds[i][0], strlen(kinds[i][0])) == 0) {
            return kinds[i][1];
        }
    }
    return NULL;
}

static wsync_status read_length(int descriptor, uint64_t file_size, uint64_t *length,
                                wsync_error *error) {
    if (file_size == 0) {
        return error_corrupt(error, "the file is empty");
    }
    if (file_size < LENGTH_BYTES) {
        return error_corrupt(
            error, "truncated: %" PRIu64 " bytes cannot hold a safetensors header; copy it again",
            file_size);
    }
    char opening[OPENING_BYTES];
    size_t size = SMALLER(file_size, sizeof opening);
    TRY(file_read_at(descriptor, opening, size, 0, error));
    memcpy(length, opening, LENGTH_BYTES);
    *length = le64toh(*length);
    if (*length > SAFETENSORS_MAX_HEADER_BYTES) {
        const char *kind = recognise(opening, size);
        if (kind) {
            return error_corrupt(error, "it is %s", kind);
        }
        return error_corrupt(error,
                             "not a safetensors file: its header would take %" PRIu64
                             " bytes, and the limit is %d",
                             *length, SAFETENSORS_MAX_HEADER_BYTES);
    }
    if (*length > file_size - LENGTH_BYTES) {
        return error_corrupt(error,
                             "truncated: the header takes %" PRIu64
                             " bytes, but the file has only %" PRIu64 "; copy it again",
                             *length, file_size);
    }
    return WSYNC_OK;
}

static wsync_status read_json(int descriptor, size_t length, json_t **root, wsync_error *error) {
    char *text = malloc(length + 1);
    if (!text) {
        return error_no_memory(error);
    }
    wsync_status status = file_read_at(descriptor, text, length, LENGTH_BYTES, error);
    if (status == WSYNC_OK) {
        json_error_t fault;
        *root = json_loadb(text, length, JSON_REJECT_DUPLICATES, &fault);
        if (!*root) {
            status = error_corrupt(error, "the header is not valid JSON: %s, at byte %d",
                                   fault.text, LENGTH_BYTES + fault.position);
        }
    }
    free(text);
    return status;
}

static bool read_sizes(const json_t *list, int64_t *sizes) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        sizes[i] = json_integer_value(item);
        if (!json_is_integer(item) || sizes[i] < 0) {
            return false;
        }
    }
    return json_is_array(list);
}

static wsync_status read_tensor(safetensors_header *header, const char *name, const json_t *entry,
                                wsync_error *error) {
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *dimensions = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    if (!dtype || !dimensions || !offsets) {
        return error_corrupt(error, "its entry needs a dtype, a shape and data_offsets");
    }
    if (json_array_size(dimensions) > WSYNC_MAX_DIMS) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED, "it has %zu dimensions, and the limit is %d",
                         json_array_size(dimensions), WSYNC_MAX_DIMS);
    }
    int64_t shape[WSYNC_MAX_DIMS] = {0};
    int64_t range[2] = {0};
    uint64_t size = 0;
    wsync_view view = {.name = name,
                       .dtype = dtype_from_safetensors_name(span_of_text(dtype)),
                       .ndim = (int32_t)json_array_size(dimensions),
                       .shape = shape};
    if (!view.dtype) {
        return error_corrupt(error, "unknown dtype \"%.64s\"", dtype);
    }
    if (!read_sizes(dimensions, shape)) {
        return error_corrupt(error, "its shape is not a list of whole numbers from 0 up");
    }
    if (json_array_size(offsets) != 2 || !read_sizes(offsets, range) || range[0] > range[1]) {
        return error_corrupt(error, "its data_offsets are not a start and an end, from 0 up");
    }
    if (!dtype_tensor_bytes(view.dtype, view.ndim, shape, &size)) {
        return error_corrupt(error, "its shape is too large, or does not fill whole bytes");
    }
    if (size != (uint64_t)(range[1] - range[0])) {
        return error_corrupt(
            error, "its shape and dtype take %" PRIu64 " bytes, but its data_offsets span %" PRId64,
            size, range[1] - range[0]);
    }
    return store(header, &view, (uint64_t)range[0], size, error);
}

static wsync_status check_metadata(json_t *metadata, wsync_error *error) {
    if (!json_is_object(metadata) && !json_is_null(metadata)) {
        return error_corrupt(error, METADATA_KEY " is not a JSON object");
    }
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(metadata, key, value) {
        if (!json_is_string(value)) {
            return error_corrupt(error, "\"%.200s\" in " METADATA_KEY " is not a string", key);
        }
    }
    return WSYNC_OK;
}

static wsync_status read_entries(json_t *root, safetensors_header *header, wsync_error *error) {
    if (!json_is_object(root)) {
        return error_corrupt(error, "the header is not a JSON object");
    }
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(root, name, entry) {
        if (strcmp(name, METADATA_KEY) == 0) {
            TRY(check_metadata(entry, error));
            continue;
        }
        wsync_status status =
            strlen(name) > WSYNC_MAX_NAME_BYTES
                ? error_set(error, WSYNC_ERR_UNSUPPORTED, "its name is longer than %d bytes",
                            WSYNC_MAX_NAME_BYTES)
                : read_tensor(header, name, entry, error);
        if (status != WSYNC_OK) {
            error_add_context(error, "tensor %.200s", name);
            return status;
        }
    }
    return WSYNC_OK;
}

/* Empty tensors that share an offset keep the header's order, and precede the tensor there. */
static int compare_places(const void *left, const void *right) {
    const stored_tensor *a = *(const stored_tensor *const *)left;
    const stored_tensor *b = *(const stored_tensor *const *)right;
    if (a->offset != b->offset) {
        return a->offset < b->offset ? -1 : 1;
    }
    if (a->size != b->size) {
        return a->size < b->size ? -1 : 1;
    }
    return (a > b) - (a < b);
}

static wsync_status sort_by_place(safetensors_header *header, wsync_error *error) {
    const stored_tensor **order = calloc(header->count + 1, sizeof(const stored_tensor *));
    stored_tensor *sorted = calloc(header->count + 1, sizeof *sorted);
    if (!order || !sorted) {
        free(order);
        free(sorted);
        return error_no_memory(error);
    }
    for (size_t i = 0; i < header->count; i++) {
        order[i] = &header->tensors[i];
    }
    qsort(order, header->count, sizeof(const stored_tensor *), compare_places);
    for (size_t i = 0; i < header->count; i++) {
        sorted[i] = *order[i];
    }
    free(order);
    free(header->tensors);
    header->tensors = sorted;
    header->capacity = header->count + 1;
    return WSYNC_OK;
}

static wsync_status check_offsets(const safetensors_header *header, wsync_error *error) {
    uint64_t end = 0;
    for (size_t i = 0; i < header->count; i++) {
        const stored_tensor *tensor = &header->tensors[i];
        if (tensor->offset < end) {
            return error_corrupt(error, "the data_offsets of tensors %.200s and %.200s overlap",
                                 tensor[-1].name, tensor->name);
        }
        if (tensor->offset > end) {
            return error_corrupt(
                error, "the data_offsets leave a gap of %" PRIu64 " bytes before tensor %.200s",
                tensor->offset - end, tensor->name);
        }
        end += tensor->size;
    }
    if (end > header->data_size) {
        return error_corrupt(error,
                             "truncated: the tensors take %" PRIu64 " bytes, but only %" PRIu64
                             " follow the header; copy it again",
                             end, header->data_size);
    }
    if (end < header->data_size) {
        return error_corrupt(error, "%" PRIu64 " bytes at the end belong to no tensor",
                             header->data_size - end);
    }
    return WSYNC_OK;
}

wsync_status safetensors_read(int descriptor, uint64_t file_size, safetensors_header *header,
                              wsync_error *error) {
    uint64_t length = 0;
    json_t *root = NULL;
    TRY(read_length(descriptor, file_size, &length, error));
    TRY(read_json(descriptor, length, &root, error));
    header->data_start = LENGTH_BYTES + length;
    header->data_size = file_size - header->data_start;
    wsync_status status = read_entries(root, header, error);
    json_decref(root);
    TRY(status);
    TRY(sort_by_place(header, error));
    return check_offsets(header, error);
}

/* ---- Writing ---- */

wsync_status safetensors_append(safetensors_header *header, const wsync_view *view,
                                wsync_error *error) {
    uint64_t size = 0;
    if (strcmp(view->name, METADATA_KEY) == 0) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "a safetensors file cannot hold a tensor called " METADATA_KEY);
    }
    if (!dtype_tensor_bytes(view->dtype, view->ndim, view->shape, &size) ||
        size > INT64_MAX / 2 - header->data_size) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED, "tensor %.200s is too large for a file",
                         view->name);
    }
    TRY(store(header, view, header->data_size, size, error));
    header->data_size += size;
    return WSYNC_OK;
}

static json_t *describe(const stored_tensor *tensor) {
    json_t *shape = json_array();
    for (int32_t i = 0; i < tensor->ndim; i++) {
        if (json_array_append_new(shape, json_integer(tensor->shape[i])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[I,I]}", "dtype", dtype_safetensors_name(tensor->dtype), "shape",
                     shape, "data_offsets", (json_int_t)tensor->offset,
                     (json_int_t)tensor->offset + (json_int_t)tensor->size);
}

/* NULL when memory runs out. */
static char *header_text(const safetensors_header *header, int64_t version) {
    char label[24];
    snprintf(label, sizeof label, "%" PRId64, version);
    json_t *root =
        json_pack("{s:{s:s, s:s}}", METADATA_KEY, "format", "pt", "weightsync.version", label);
    bool whole = root != NULL;
    for (size_t i = 0; whole && i < header->count; i++) {
        const stored_tensor *tensor = &header->tensors[i];
        whole = json_object_set_new(root, tensor->name, describe(tensor)) == 0;
    }
    char *text = whole ? json_dumps(root, JSON_COMPACT) : NULL;
    json_decref(root);
    return text;
}

static wsync_status frame(span text, size_t least_size, blob *bytes, wsync_error *error) {
    size_t size = round_up(LARGER(LENGTH_BYTES + text.size, least_size), LENGTH_BYTES);
    if (size - LENGTH_BYTES > SAFETENSORS_MAX_HEADER_BYTES) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "listing the tensors takes %zu bytes, and safetensors allows %d",
                         text.size, SAFETENSORS_MAX_HEADER_BYTES);
    }
    if (!array_reserve(&bytes->data, &bytes->capacity, size, 1)) {
        return error_no_memory(error);
    }
    uint64_t length = htole64(size - LENGTH_BYTES);
    memset(bytes->data, ' ', size);
    memcpy(bytes->data, &length, LENGTH_BYTES);
    memcpy(bytes->data + LENGTH_BYTES, text.data, text.size);
    bytes->size = size;
    return WSYNC_OK;
}

wsync_status safetensors_encode(const safetensors_header *header, int64_t version,
                                size_t least_size, blob *bytes, wsync_error *error) {
    char *text = header_text(header, version);
    if (!text) {
        return error_no_memory(error);
    }
    wsync_status status = frame(span_of_text(text), least_size, bytes, error);
    free(text);
    return status;
}
