#include "producer/ranks/rank_group.h"

#include "common/collective/link_deadline.h"

void rank_group_init(rank_group *self, resources *own) {
    *self =
        (rank_group){.join.own = own, .rank = own->values.rank, .ranks = own->values.world_size};
}

void rank_group_destroy(rank_group *self) {
    wsync_group_close(self->group);
    blob_destroy(&self->scratch);
}

wsync_status rank_group_arrive(rank_group *self, bool insists,
                               wsync_status (*first_call)(void *context, wsync_error *error),
                               void *context, wsync_error *error) {
    if (self->ranks == 1) {
        return first_call(context, error);
    }
    if (self->group != NULL && link_check(&self->group->link, true, NULL) == WSYNC_OK) {
        /* A failure within two pings may be the late news of a rank that left earlier, perhaps in
         * the middle of another call. That rank may be back, so form a new group and try again. */
        int64_t news_due = clock_now() + 2 * link_ping_interval(&self->group->link);
        link_begin_wait(&self->group->link, true);
        wsync_status status = first_call(context, error);
        bool may_be_late = status == WSYNC_ERR_PEER || status == WSYNC_ERR_MISMATCH;
        if (!may_be_late || !insists || clock_now() > news_due) {
            return status;
        }
    } else if (!insists) {
        return error_set(error, WSYNC_ERR_PEER, "a rank of the producer has failed or gone");
    }
    wsync_group_close(self->group);
    self->group = NULL;
    self->formed++;
    TRY(rank_join_form(&self->join, &self->group, error));
    link_begin_wait(&self->group->link, true);
    return first_call(context, error);
}

void rank_group_keep_waiting(rank_group *self) {
    if (self->group != NULL) {
        link_note_work(&self->group->link);
    }
}

static wsync_status explain(const rank_group *self, wsync_status status, wsync_error *error) {
    if (status != WSYNC_OK && status != WSYNC_ERR_CANCELLED) {
        error_add_context(error, "among the %d ranks of the producer", (int)self->ranks);
    }
    return status;
}

wsync_status rank_group_check(rank_group *self, wsync_error *error) {
    if (self->group == NULL) {
        return WSYNC_OK;
    }
    return explain(self, link_check(&self->group->link, true, error), error);
}

void rank_group_fail(rank_group *self, const wsync_error *failure) {
    if (self->group != NULL) {
        /* As a failure of the rank's own, whatever its status, so that the others name the rank. */
        wsync_error told = WSYNC_ERROR_INIT;
        error_write(&told, WSYNC_ERR_ABORTED, "%s", failure->message);
        link_fail(&self->group->link, &told);
    }
}

void rank_group_begin_wait(rank_group *self) {
    if (self->group != NULL) {
        link_begin_wait(&self->group->link, false);
    }
}

/* ---- Collectives on plain memory ---- */

static wsync_status run(rank_group *self, group_call call, const void *input, void *output,
                        wsync_error *error) {
    if (self->ranks == 1) {
        if (input != output) {
            memcpy(output, input, call.size);
        }
        return WSYNC_OK;
    }
    wsync_group *group = self->group;
    if (group == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "the ranks of the producer have not met");
    }
    wsync_status status = group_begin(group, call.kind, WSYNC_CPU, NULL);
    if (status == WSYNC_OK) {
        status = host_run(&group->host, &call, input, output, &group->failure);
        status = group_finish(group, call.kind, status, NULL);
    }
    return status == WSYNC_OK ? WSYNC_OK : explain(self, error_copy(error, &group->failure), error);
}

wsync_status rank_group_reduce(rank_group *self, int64_t *values, size_t count,
                               wsync_reduction reduction, wsync_error *error) {
    group_call call = {CALL_ALL_REDUCE, WSYNC_INT64, false, count * sizeof(*values), reduction};
    return run(self, call, values, values, error);
}

wsync_status rank_group_gather(rank_group *self, const void *own, size_t size, void *all,
                               wsync_error *error) {
    return run(self, (group_call){CALL_ALL_GATHER, WSYNC_UINT8, false, size, size}, own, all,
               error);
}

wsync_status rank_group_spread(rank_group *self, void *bytes, size_t size, int32_t source,
                               wsync_error *error) {
    group_call call = {CALL_BROADCAST, WSYNC_UINT8, false, size, (uint64_t)source};
    return run(self, call, bytes, bytes, error);
}

wsync_status rank_group_resize(rank_group *self, blob *bytes, size_t size, wsync_error *error) {
    if (array_reserve(&bytes->data, &bytes->capacity, LARGER(size, 1), 1)) {
        bytes->size = size;
        return WSYNC_OK;
    }
    wsync_error failure = WSYNC_ERROR_INIT;
    wsync_status status = error_no_memory(&failure);
    rank_group_fail(self, &failure);
    error_copy(error, &failure);
    return status;
}

/* ---- During an update ---- */

wsync_status rank_group_broadcast(rank_group *self, blob *bytes, wsync_error *error) {
    rank_group_begin_wait(self);
    /* Most are short, and so take one round. */
    struct {
        uint64_t size;
        char start[1016];
    } head = {0};
    if (self->rank == 0 && bytes->size > 0) {
        head.size = bytes->size;
        memcpy(head.start, bytes->data, SMALLER(bytes->size, sizeof(head.start)));
    }
    TRY(rank_group_spread(self, &head, sizeof(head), 0, error));
    TRY(rank_group_resize(self, bytes, head.size, error));
    size_t sent = SMALLER(bytes->size, sizeof(head.start));
    memcpy(bytes->data, head.start, sent);
    return sent == bytes->size
               ? WSYNC_OK
               : rank_group_spread(self, bytes->data + sent, bytes->size - sent, 0, error);
}

wsync_status rank_group_take_largest(rank_group *self, int32_t *values, size_t count,
                                     wsync_error *error) {
    rank_group_begin_wait(self);
    group_call call = {CALL_ALL_REDUCE, WSYNC_INT32, false, count * sizeof(*values), WSYNC_MAX};
    return run(self, call, values, values, error);
}

static wsync_status spread_failure(rank_group *self, wsync_error *outcome, wsync_error *error) {
    int64_t first = outcome->status != WSYNC_OK ? self->rank : self->ranks - 1;
    TRY(rank_group_reduce(self, &first, 1, WSYNC_MIN, error));
    struct {
        uint64_t status;
        char message[sizeof(outcome->message)];
    } told = {outcome->status, ""};
    if (first == self->rank) {
        memcpy(told.message, outcome->message, strnlen(outcome->message, sizeof(told.message)));
    }
    TRY(rank_group_spread(self, &told, sizeof(told), (int32_t)first, error));
    error_write(outcome, (wsync_status)told.status, "%.*s", (int)sizeof(told.message),
                told.message);
    if (first != 0) {
        error_add_context(outcome, "producer rank %d", (int)first);
    }
    return WSYNC_OK;
}

wsync_status rank_group_agree(rank_group *self, wsync_error *outcome, int64_t *sums, size_t count,
                              wsync_error *error) {
    rank_group_begin_wait(self);
    TRY(rank_group_resize(self, &self->scratch, (count + 1) * sizeof(*sums), error));
    int64_t *totals = (void *)self->scratch.data;
    for (size_t i = 0; i < count; i++) {
        totals[i] = sums[i];
    }
    totals[count] = outcome->status != WSYNC_OK;
    TRY(rank_group_reduce(self, totals, count + 1, WSYNC_SUM, error));
    for (size_t i = 0; i < count; i++) {
        sums[i] = totals[i];
    }
    return totals[count] == 0 ? WSYNC_OK : spread_failure(self, outcome, error);
}
