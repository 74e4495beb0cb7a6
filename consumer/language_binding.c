#include "consumer/language_binding.h"

#include "consumer/handle.h"
#include "consumer/input/producer_input.h"

wsync_status update_apply_with(wsync_update *update, wsync_stream stream, write_hook hook,
                               wsync_error *error) {
    return reader_apply(&update->consumer->reader, stream, (reader_hook){hook.run, hook.context},
                        error);
}

void consumer_lend(wsync_consumer *consumer, bool is_lent) {
    if (!consumer->resources.values.atomic) {
        producer_input_lend(consumer->input, is_lent);
    }
}
