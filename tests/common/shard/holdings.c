#include "tests/common/shard/holdings.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/tensor/view.h"
#include "tests/support/suite.h"

static wsync_error problem = WSYNC_ERROR_INIT;

/* Silent when it passes, since Check's own write to a file each time. */
static void require(wsync_status status) {
    if (status != WSYNC_OK) {
        ck_abort_msg("%s", problem.message);
    }
}

void hold(manifest *held, const char *name, const int64_t *whole, region part) {
    wsync_view view = {.dtype = WSYNC_BFLOAT16,
                       .ndim = part.ndim,
                       .shape = part.shape,
                       .global_shape = whole,
                       .offset = part.offset};
    require(manifest_add_view(held, span_of_text(name), &view, NO_TENSOR, &problem));
}

void hold_tied(manifest *held, const char *name, uint32_t original) {
    /* Adding may move the original's dims. */
    int64_t dims[3][WSYNC_MAX_DIMS];
    region part = manifest_region(held, original);
    size_t size = (size_t)part.ndim * sizeof(int64_t);
    wsync_view view = {.dtype = held->entries[original].dtype,
                       .ndim = part.ndim,
                       .shape = memcpy(dims[0], part.shape, size),
                       .global_shape = memcpy(dims[1], manifest_whole_shape(held, original), size),
                       .offset = memcpy(dims[2], part.offset, size)};
    require(manifest_add_view(held, span_of_text(name), &view, original, &problem));
}

blob holdings_encode(const manifest *held, size_t ranks) {
    blob encoded = {0};
    blob regions = {0};
    blob *name_lists = calloc(ranks, sizeof(blob));
    require(shard_map_encode_header(ranks, &encoded, &problem));
    for (uint32_t rank = 0; rank < ranks; rank++) {
        require(shard_map_encode_holdings(&held[rank], &name_lists[rank], &regions, &problem));
        uint32_t like = 0;
        while (!span_equals(blob_span(&name_lists[like]), blob_span(&name_lists[rank]))) {
            like++;
        }
        char endpoint[32];
        snprintf(endpoint, sizeof(endpoint), "rank-%u", rank);
        shard_map_rank_info info = {endpoint, rank + 1, rank % 2 == 1, {0}};
        memset(info.gpu, (int)rank, sizeof(info.gpu));
        require(shard_map_encode_rank(&info, like < rank ? like : NO_RANK, blob_span(&regions),
                                      &encoded, &problem));
        if (like == rank && !blob_append(&encoded, name_lists[rank].data, name_lists[rank].size)) {
            abort();
        }
    }
    for (size_t rank = 0; rank < ranks; rank++) {
        blob_destroy(&name_lists[rank]);
    }
    free(name_lists);
    blob_destroy(&regions);
    return encoded;
}

wsync_status holdings_decode(shard_map *made, const manifest *held, size_t ranks,
                             wsync_error *error) {
    blob encoded = holdings_encode(held, ranks);
    wsync_status status = shard_map_decode(made, blob_span(&encoded), error);
    blob_destroy(&encoded);
    return status;
}

void holdings_destroy(manifest *held, size_t ranks) {
    for (size_t rank = 0; rank < ranks; rank++) {
        manifest_destroy(&held[rank]);
    }
}

bool manifests_are_equal(const manifest *a, const manifest *b) {
    bool equal = a->count == b->count && a->payload_bytes == b->payload_bytes;
    for (size_t i = 0; equal && i < a->count; i++) {
        const manifest_entry *left = &a->entries[i];
        const manifest_entry *right = &b->entries[i];
        equal = strcmp(manifest_name(a, i), manifest_name(b, i)) == 0 &&
                left->dtype == right->dtype && left->original == right->original &&
                left->offset == right->offset &&
                regions_equal(manifest_region(a, i), manifest_region(b, i)) &&
                shapes_equal(left->ndim, manifest_whole_shape(a, i), right->ndim,
                             manifest_whole_shape(b, i));
    }
    return equal;
}
