/* The calls by which any thread watches the consumers, and chooses who takes part in an update. */
#include <stdio.h>
#include <stdlib.h>

#include "producer/producer.h"

/* A survey is one allocation: itself, the pointers to its rows, and the rows. */
typedef struct row {
    wsync_consumer_status shown;
    char name[SETTINGS_NAME_BYTES];
    wsync_error failure;
} row;

static wsync_status check_call(const wsync_producer *self, const uint64_t *ids, size_t count,
                               wsync_error *error) {
    TRY(producer_check_process(self, error));
    return count > 0 && ids == NULL ? error_set(error, WSYNC_ERR_INVALID, "the ids are NULL")
                                    : WSYNC_OK;
}

typedef struct filling {
    wsync_survey *survey;
    const wsync_consumer_status **shown;
    row *rows;
} filling;

static void add_row(void *context, wsync_consumer_status status) {
    const filling *into = context;
    row *added = &into->rows[into->survey->consumer_count];
    (void)snprintf(added->name, sizeof(added->name), "%s", status.name);
    (void)snprintf(added->failure.message, sizeof(added->failure.message), "%s", status.error);
    added->shown = status;
    added->shown.name = added->name;
    added->shown.error = added->failure.message;
    into->shown[into->survey->consumer_count++] = &added->shown;
}

/* With the lock held. NULL if memory runs out. */
static wsync_survey *make_survey(const producer_machine *machine, const relayed *behind) {
    size_t most = machine->peer_count + relayed_count(behind);
    wsync_survey *made = malloc(sizeof(*made) + most * (sizeof(void *) + sizeof(row)));
    if (made == NULL) {
        return NULL;
    }
    const wsync_consumer_status **shown = (const wsync_consumer_status **)(made + 1);
    filling into = {made, shown, (row *)(shown + most)};
    *made = (wsync_survey){.struct_size = sizeof(*made), .consumers = shown};
    FOR_PEERS(next, machine) {
        /* The caller may be waiting to see how one that is in the open update has fared. */
        bool is_over = next->phase == PEER_IDLE && producer_machine_is_replaced(machine, next);
        if (!next->left && !is_over) {
            add_row(&into, peer_status(next));
            relayed_survey(behind, next, add_row, &into);
        }
    }
    return made;
}

wsync_status wsync_producer_survey(wsync_producer *producer, wsync_survey **survey,
                                   wsync_error *error) {
    *survey = NULL;
    TRY(check_call(producer, NULL, 0, error));
    event_loop_lock(&producer->resources.event_loop);
    event_loop_deliver(&producer->resources.event_loop);
    *survey = make_survey(send_machine(producer->send), send_relayed(producer->send));
    event_loop_unlock(&producer->resources.event_loop);
    return *survey != NULL ? WSYNC_OK : error_no_memory(error);
}

void wsync_survey_destroy(wsync_survey *survey) {
    free(survey);
}

wsync_status wsync_producer_invite(wsync_producer *producer, const uint64_t *ids, size_t count,
                                   bool awaited, wsync_error *error) {
    TRY(check_call(producer, ids, count, error));
    event_loop *loop = &producer->resources.event_loop;
    event_loop_lock(loop);
    bool is_open = send_machine(producer->send)->rules.by_invitation;
    wsync_status status =
        relayed_invite(send_relayed(producer->send), ids, count, awaited, clock_now(), error);
    event_loop_unlock(loop);
    event_loop_wake_from_any_thread(loop);
    return is_open ? status
                   : error_set(error, WSYNC_ERR_INVALID,
                               "there is no update to invite to: invite on rank 0, during a "
                               "publish that was given before_offer");
}

wsync_status wsync_producer_drop(wsync_producer *producer, const uint64_t *ids, size_t count,
                                 const char *reason, wsync_error *error) {
    TRY(check_call(producer, ids, count, error));
    event_loop *loop = &producer->resources.event_loop;
    event_loop_lock(loop);
    reason = reason != NULL ? reason : "no reason given";
    relayed_drop(send_relayed(producer->send), ids, count, reason);
    producer_machine_drop(send_machine(producer->send), ids, count, reason, clock_now());
    senders_review(&send_routes(producer->send)->senders);
    event_loop_unlock(loop);
    event_loop_wake_from_any_thread(loop);
    return WSYNC_OK;
}
