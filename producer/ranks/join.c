#include "producer/ranks/join.h"

#include <poll.h>
#include <stdio.h>

#include "producer/ranks/endpoints.h"

#define FIRST_RETRY MILLISECOND

typedef struct locator {
    channel *channel;
    blob question;
    char endpoint[SETTINGS_TEXT_BYTES]; /* of the group, as last told; "" before that */
    bool has_moved;
} locator;

void rank_join_receive(rank_join *self, channel_peer from) {
    outbox out = event_loop_outbox(&self->own->event_loop);
    message answer = {.type = MESSAGE_LOCATED,
                      .rank = (uint64_t)self->own->values.rank,
                      .ranks = (uint64_t)self->own->values.world_size,
                      .endpoint = span_of_text(self->location)};
    out.send(out.context, from, &answer);
}

/* ---- Asking ---- */

static wsync_status take_answer(rank_join *self, const message *answer, wsync_error *error) {
    locator *search = self->locator;
    /* Other differences in world_size are found when the group forms, which tells both ends. */
    if (answer->rank != 0 || answer->ranks == 1) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "rank %d has world_size %d, but what listens there is rank %d of %d",
                         (int)self->own->values.rank, (int)self->own->values.world_size,
                         (int)answer->rank, (int)answer->ranks);
    }
    if (answer->endpoint.size > 0) {
        char told[SETTINGS_TEXT_BYTES];
        TRY(rank_endpoint_joining(&self->own->values, answer->endpoint, told, error));
        search->has_moved = search->has_moved || strcmp(told, search->endpoint) != 0;
        (void)snprintf(search->endpoint, sizeof(search->endpoint), "%s", told);
    }
    return WSYNC_OK;
}

static wsync_status read_answers(rank_join *self, wsync_error *error) {
    channel_peer from = 0;
    span bytes;
    while (channel_receive(self->locator->channel, &from, &bytes)) {
        message answer;
        if (message_decode(&answer, bytes, NULL) == WSYNC_OK && answer.type == MESSAGE_LOCATED) {
            TRY(take_answer(self, &answer, error));
        }
    }
    return channel_check(self->locator->channel, error);
}

static wsync_status ask(rank_join *self, wsync_error *error) {
    channel_send(self->locator->channel, 0, blob_span(&self->locator->question));
    return read_answers(self, error);
}

static wsync_status locate(rank_join *self, int64_t deadline, wsync_error *error) {
    locator *search = self->locator;
    int64_t next_question = 0;
    for (int64_t retry = FIRST_RETRY;;) {
        int64_t now = clock_now();
        bool is_due = now >= next_question;
        TRY(is_due ? ask(self, error) : read_answers(self, error));
        if (search->endpoint[0] != '\0') {
            return WSYNC_OK;
        }
        if (is_due) {
            next_question = now + retry;
            retry = SMALLER(2 * retry, WAITER_INTERVAL);
        }
        if (now >= deadline) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "rank 0 did not come in %g s",
                             clock_seconds(self->own->values.accept_timeout));
        }
        TRY(waiter_check(&self->own->event_loop.waiter, now, error));
        struct pollfd watched = {channel_descriptor(search->channel), POLLIN, 0};
        struct timespec longest = clock_timespec(next_question - now);
        (void)ppoll(&watched, 1, &longest, NULL);
    }
}

/* ---- Forming ---- */

/* The group's observer. A rank 0 that starts again has another port, so a rank that is joining
 * keeps asking. */
static bool observe(void *context, const wsync_progress *progress) {
    (void)progress;
    rank_join *self = context;
    if (self->locator != NULL && ask(self, NULL) == WSYNC_OK && self->locator->has_moved) {
        return false;
    }
    return waiter_check(&self->own->event_loop.waiter, clock_now(), NULL) == WSYNC_OK;
}

static void announce(rank_join *self, const char *location) {
    event_loop_lock(&self->own->event_loop);
    (void)snprintf(self->location, sizeof(self->location), "%s", location);
    event_loop_unlock(&self->own->event_loop);
}

static wsync_status host_group(rank_join *self, settings *values, group_tuning tuning,
                               wsync_group **group, wsync_error *error) {
    TRY(rank_endpoint_collective(&self->own->values, values->endpoint, error));
    TRY(channel_listen(values, "group", &tuning.listener, error));
    (void)snprintf(values->endpoint, sizeof(values->endpoint), "%s",
                   channel_endpoint(tuning.listener));
    announce(self, values->endpoint);
    wsync_status status = group_open(values, tuning, group, error);
    announce(self, "");
    return status;
}

static wsync_status join_group(rank_join *self, settings *values, group_tuning tuning,
                               wsync_group **group, wsync_error *error) {
    locator *search = self->locator;
    int64_t deadline = clock_now() + values->accept_timeout;
    message question = {.type = MESSAGE_LOCATE,
                        .rank = (uint64_t)self->own->values.rank,
                        .ranks = (uint64_t)self->own->values.world_size};
    TRY(message_encode(&question, &search->question, error));
    TRY(channel_connect(values, "sync", &search->channel, error));
    TRY(locate(self, deadline, error));
    wsync_status status = WSYNC_OK;
    do {
        search->has_moved = false;
        memcpy(values->endpoint, search->endpoint, sizeof(values->endpoint));
        /* Rounded, since it appears in the message of a timeout. */
        uint64_t left = (uint64_t)LARGER(deadline - clock_now(), 1);
        values->accept_timeout = (int64_t)round_up(left, 100 * MILLISECOND);
        status = group_open(values, tuning, group, error);
    } while (status != WSYNC_OK && search->has_moved && clock_now() < deadline);
    if (status == WSYNC_OK) {
        (*group)->link.rendezvous.values.accept_timeout = self->own->values.accept_timeout;
    }
    return status;
}

wsync_status rank_join_form(rank_join *self, wsync_group **group, wsync_error *error) {
    settings values = self->own->values;
    values.observer = observe;
    values.observer_context = self;
    group_tuning tuning = {.standalone = true, .waits_while_working = true};
    wsync_status status = WSYNC_OK;
    if (self->own->values.rank == 0) {
        status = host_group(self, &values, tuning, group, error);
    } else {
        locator search = {0};
        self->locator = &search;
        status = join_group(self, &values, tuning, group, error);
        self->locator = NULL;
        channel_close(search.channel);
        blob_destroy(&search.question);
    }
    if (status != WSYNC_OK) {
        error_add_context(error, "the %d ranks of producer %s cannot meet",
                          (int)self->own->values.world_size, self->own->values.endpoint);
    }
    return status;
}
