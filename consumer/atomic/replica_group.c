#include "consumer/atomic/replica_group.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/collective/group.h"
#include "common/control/channel_address.h"

static bool is_an_address(const char *replica) {
    return strncasecmp(replica, "tcp://", strlen("tcp://")) == 0;
}

static wsync_status check_address(const char *replica, wsync_error *error) {
    channel_address address;
    wsync_status status = channel_address_parse(replica, "group", &address, error);
    if (status == WSYNC_OK && address.port == 0) {
        status = error_set(error, WSYNC_ERR_SETTINGS, "its ranks cannot meet at port 0");
    }
    if (status != WSYNC_OK) {
        error_add_context(error, "the setting `replica`");
    }
    return status;
}

wsync_status replica_group_init(replica_group *self, resources *own, wsync_error *error) {
    rendezvous place;
    TRY(rendezvous_find_standalone(&place, &own->values, error));
    self->own = own;
    self->ranks = (size_t)own->values.world_size;
    if (self->ranks > 1 && is_an_address(own->values.replica)) {
        TRY(check_address(own->values.replica, error));
    }
    self->votes = calloc(self->ranks, sizeof(*self->votes));
    return self->votes != NULL ? WSYNC_OK : error_no_memory(error);
}

void replica_group_destroy(replica_group *self) {
    wsync_group_close(self->group);
    free(self->votes);
    *self = (replica_group){0};
}

static bool observe(void *context, const wsync_progress *progress) {
    (void)progress;
    replica_group *self = context;
    return waiter_check(&self->own->event_loop.waiter, clock_now(), NULL) == WSYNC_OK;
}

static wsync_status explain(const replica_group *self, wsync_status status, wsync_error *error) {
    if (status != WSYNC_OK && status != WSYNC_ERR_CANCELLED) {
        error_add_context(error, "among the %zu ranks of replica %s", self->ranks,
                          self->own->values.replica);
    }
    return status;
}

wsync_status replica_group_form(replica_group *self, int64_t wait_limit, wsync_error *error) {
    if (self->ranks == 1 || (self->group != NULL && !self->has_failed)) {
        return WSYNC_OK;
    }
    wsync_group_close(self->group);
    self->has_failed = false;
    const settings *own = &self->own->values;
    settings values = *own;
    values.observer = observe;
    values.observer_context = self;
    values.timeout = values.accept_timeout = wait_limit;
    if (is_an_address(own->replica)) {
        (void)snprintf(values.endpoint, sizeof(values.endpoint), "%s", own->replica);
    } else {
        (void)snprintf(values.endpoint, sizeof(values.endpoint),
                       "replica-%016" PRIx64 "-%016" PRIx64, span_hash(span_of_text(own->endpoint)),
                       span_hash(span_of_text(own->replica)));
    }
    return explain(
        self, group_open(&values, (group_tuning){.standalone = true}, &self->group, error), error);
}

wsync_status replica_group_exchange(replica_group *self, const replica_vote *own,
                                    int64_t wait_limit, wsync_error *error) {
    wsync_group *group = self->group;
    if (self->ranks == 1) {
        self->votes[0] = *own;
        return WSYNC_OK;
    }
    group->link.rendezvous.values.timeout = wait_limit;
    group_call call = {CALL_ALL_GATHER, WSYNC_UINT8, false, sizeof(*own), sizeof(*own)};
    wsync_status status = group_begin(group, call.kind, WSYNC_CPU, NULL);
    if (status == WSYNC_OK) {
        status =
            host_run(&group->host, &call, (const char *)own, (char *)self->votes, &group->failure);
        status = group_finish(group, call.kind, status, NULL);
    }
    self->has_failed = status != WSYNC_OK;
    return status == WSYNC_OK ? WSYNC_OK : explain(self, error_copy(error, &group->failure), error);
}

wsync_status replica_group_confirm(replica_group *self, wsync_error *error) {
    replica_vote own = self->votes[self->own->values.rank];
    return replica_group_exchange(self, &own, self->own->values.timeout, error);
}

void replica_group_leave(replica_group *self, const char *reason) {
    if (self->group != NULL) {
        wsync_error told = WSYNC_ERROR_INIT;
        error_write(&told, WSYNC_ERR_ABORTED, "%s", reason);
        link_fail(&self->group->link, &told);
    }
}
