#include "consumer/input/offered_tensors.h"

#include "common/protocol/shard_map_codec.h"

static bool is_new(const offered_tensors *self, const offer *taken) {
    return taken->manifest != 0 && (taken->manifest != self->id || taken->epoch != self->epoch);
}

wsync_status offered_tensors_copy(offered_tensors *self, const consumer_machine *machine,
                                  wsync_error *error) {
    if (self->is_numbered) {
        manifest unused = self->numbered;
        self->numbered = self->arriving;
        self->arriving = unused;
        self->is_numbered = false;
    }
    manifest_clear(&self->arriving);
    return !is_new(self, &machine->taken) ||
                   blob_assign(&self->encoded, blob_span(&machine->manifest))
               ? WSYNC_OK
               : error_no_memory(error);
}

wsync_status offered_tensors_decode(offered_tensors *self, const offer *taken,
                                    const manifest **tensors, wsync_error *error) {
    if (is_new(self, taken)) {
        self->id = 0;
        self->generation++;
        manifest_clear(&self->listed);
        span encoded = blob_span(&self->encoded);
        TRY(taken->shard_map ? shard_map_decode(&self->holders, encoded, error)
                             : message_decode_entries(&self->listed, encoded, error));
        self->id = taken->manifest;
        self->epoch = taken->epoch;
    }
    *tensors = taken->manifest == 0 ? &self->arriving
               : taken->shard_map   ? &self->holders.tensors
                                    : &self->listed;
    return WSYNC_OK;
}

wsync_status offered_tensors_add_arrived(offered_tensors *self, wsync_error *error) {
    size_t first = self->arriving.count;
    TRY(message_decode_entries(&self->arriving, blob_span(&self->encoded), error));
    /* The bytes that such a name shares may already have passed. */
    for (size_t i = first; i < self->arriving.count; i++) {
        if (self->arriving.entries[i].original != i) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "the producer tied a tensor that it added");
        }
    }
    return WSYNC_OK;
}

uint64_t offered_tensors_number_arrived(offered_tensors *self, bool have_all_arrived) {
    if (have_all_arrived && !self->is_numbered) {
        self->arrivals += self->arrivals == 0 || !manifests_equal(&self->arriving, &self->numbered);
        self->is_numbered = true;
    }
    return self->is_numbered ? self->arrivals : 0;
}

wsync_status offered_tensors_map(offered_tensors *self, const offer *taken,
                                 const shard_map **holders, wsync_error *error) {
    *holders = &self->holders;
    return taken->shard_map ? WSYNC_OK
                            : shard_map_of_manifest(&self->holders, &self->listed, error);
}

void offered_tensors_destroy(offered_tensors *self) {
    manifest_destroy(&self->listed);
    shard_map_destroy(&self->holders);
    blob_destroy(&self->encoded);
    manifest_destroy(&self->arriving);
    manifest_destroy(&self->numbered);
}
