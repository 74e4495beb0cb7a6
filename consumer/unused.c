/* Asking the producer which tensors no rank of a replica uses. */
#include "consumer/transfer/reading.h"

/* Sets a bit of `bits`, which starts empty, for each index. */
static wsync_status pack(const wsync_update *update, const size_t *indices, size_t count,
                         blob *bits, wsync_error *error) {
    for (const size_t *index = indices; index < indices + count; index++) {
        if (*index >= update->tensors->count) {
            return error_set(error, WSYNC_ERR_INVALID, "there is no tensor %zu in an update of %zu",
                             *index, update->tensors->count);
        }
        while (bits->size <= *index / 8) {
            if (!blob_append(bits, "", 1)) {
                return error_no_memory(error);
            }
        }
        bits->data[*index / 8] = (char)(bits->data[*index / 8] | 1 << *index % 8);
    }
    return WSYNC_OK;
}

/* Gives how many bits both have, which bounds a producer's answer by what was asked. */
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
static wsync_status ask(wsync_consumer *self, span own, size_t *indices, size_t *count,
                        wsync_error *error) {
    consumer_machine *machine = self->machine;
    consumer_machine_name_unused(machine, own, clock_now());
    span common = own;
    while (machine->awaits_unused) {
        TRY(consumer_machine_check(machine, error));
        TRY(event_loop_wait(&self->resources.event_loop, WAITER_INTERVAL, error));
        common = blob_span(&machine->unused);
    }
    *count = unpack(own, common, indices);
    return WSYNC_OK;
}

static wsync_status find_unused(wsync_update *update, size_t *indices, size_t *count,
                                wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(update->stage == UPDATE_UNREAD ? reading_check_unread(update, error)
                                       : reading_check(update, error));
    TRY(reading_check_in_place(update, "find_unused", error));
    if (update->stage == UPDATE_READING) {
        return error_set(
            error, WSYNC_ERR_INVALID,
            "unused tensors are found before an update is read, or after its last batch");
    }
    if (count == NULL || (*count > 0 && indices == NULL)) {
        return error_set(error, WSYNC_ERR_INVALID, "the indices or their count are NULL");
    }
    blob own = {0};
    wsync_status status = *count > 0 ? pack(update, indices, *count, &own, error) : WSYNC_OK;
    if (status == WSYNC_OK) {
        event_loop_lock(&self->resources.event_loop);
        status = ask(self, blob_span(&own), indices, count, error);
        event_loop_unlock(&self->resources.event_loop);
    }
    blob_destroy(&own);
    return status;
}

wsync_status wsync_update_find_unused(wsync_update *update, size_t *indices, size_t *count,
                                      wsync_error *error) {
    return reading_conclude(update, find_unused(update, indices, count, &update->failure), error);
}
