/* The input is a file; or, if it starts with a brace, a header before as much data as its last byte
 * says. Whatever is accepted must tile the data, and be accepted again once written out. */
#include <sys/mman.h>
#include <unistd.h>

#include "checkpoint/safetensors.h"
#include "tests/fuzz/target.h"

static wsync_status read_file(span start, span rest, uint64_t data_size,
                              safetensors_header *header) {
    int file = memfd_create("fuzzed", 0);
    uint64_t size = start.size + rest.size + data_size;
    REQUIRE(write(file, start.data, start.size) == (ssize_t)start.size);
    REQUIRE(write(file, rest.data, rest.size) == (ssize_t)rest.size);
    REQUIRE(ftruncate(file, (off_t)size) == 0);
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = safetensors_read(file, size, header, &error);
    REQUIRE(status != WSYNC_OK || header->data_start + header->data_size == size);
    close(file);
    return status;
}

static void check(const safetensors_header *header) {
    uint64_t total = 0;
    for (const stored_tensor *next = header->tensors; next < header->tensors + header->count;
         next++) {
        REQUIRE(next->offset <= header->data_size &&
                next->size <= header->data_size - next->offset);
        total += next->size;
    }
    REQUIRE(total == header->data_size);
    blob written = {0};
    safetensors_header again = {0};
    REQUIRE(safetensors_encode(header, 1, 0, &written, NULL) == WSYNC_OK);
    REQUIRE(read_file(blob_span(&written), span_of_text(""), total, &again) == WSYNC_OK);
    REQUIRE(again.count == header->count);
    safetensors_destroy(&again);
    blob_destroy(&written);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    bool is_header = size > 1 && data[0] == '{';
    uint64_t length = size - is_header;
    safetensors_header header = {0};
    if (read_file((span){(const char *)&length, is_header ? sizeof(length) : 0},
                  (span){(const char *)data, length}, is_header ? data[length] : 0,
                  &header) == WSYNC_OK &&
        header.count > 0) {
        check(&header);
    }
    safetensors_destroy(&header);
    return 0;
}
