#include "consumer/byte_reading.h"

#include "consumer/handle.h"

wsync_status update_read_bytes(wsync_update *update, byte_sink sink, void *context,
                               wsync_error *error) {
    return reader_read_bytes(&update->consumer->reader, (window_sink){sink, context}, error);
}

void update_note_progress(wsync_update *update) {
    input *from = update->consumer->input;
    INPUT_LOCKED(from, consumer_machine_note_work(from->machine, clock_now()));
}

bool update_is_withdrawn(const wsync_update *update) {
    input *from = update->consumer->input;
    bool is_connected = false;
    INPUT_LOCKED(from, is_connected = from->machine->epoch == from->offer.epoch);
    return update->consumer->reader.stage == UPDATE_OVER && !from->is_touched && is_connected;
}

wsync_status update_commit_through(wsync_update *update,
                                   wsync_status (*install)(void *context, wsync_error *error),
                                   void *context, wsync_error *error) {
    return reader_commit(&update->consumer->reader, (reader_hook){install, context}, error);
}
