#include "consumer/input/unused_tensors.h"

/* Sets a bit of `bits`, which starts empty, for each index. */
static wsync_status pack(const manifest *tensors, const size_t *indices, size_t count, blob *bits,
                         wsync_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (indices[i] >= tensors->count) {
            return error_set(error, WSYNC_ERR_INVALID, "there is no tensor %zu in an update of %zu",
                             indices[i], tensors->count);
        }
        TRY(blob_set_bit(bits, indices[i]) ? WSYNC_OK : error_no_memory(error));
    }
    return WSYNC_OK;
}

/* Lists the bits that both have, so that no answer of a producer's can overflow `indices`. */
static size_t unpack(span own, span common, size_t *indices) {
    size_t count = 0;
    for (size_t index = 0; index < 8 * SMALLER(own.size, common.size); index++) {
        if (((own.data[index / 8] & common.data[index / 8]) & 1 << index % 8) != 0) {
            indices[count++] = index;
        }
    }
    return count;
}

/* With the lock held. */
static wsync_status ask(input *from, span own, size_t *indices, size_t *count, wsync_error *error) {
    consumer_machine *machine = from->machine;
    consumer_machine_name_unused(machine, own, clock_now());
    span common = own;
    while (machine->awaits_unused) {
        TRY(consumer_machine_check(machine, error));
        TRY(event_loop_wait(&from->resources->event_loop, WAITER_INTERVAL, error));
        common = blob_span(&machine->unused);
    }
    *count = unpack(own, common, indices);
    return WSYNC_OK;
}

wsync_status unused_tensors_find(input *from, size_t *indices, size_t *count, wsync_error *error) {
    blob own = {0};
    wsync_status status = pack(from->tensors, indices, *count, &own, error);
    if (status == WSYNC_OK) {
        INPUT_LOCKED(from, status = ask(from, blob_span(&own), indices, count, error));
    }
    blob_destroy(&own);
    return status;
}
