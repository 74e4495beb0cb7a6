/* An engine's side: receives two versions, one in each of the two ways.
 *
 *     consumer [ENDPOINT]        (run examples/producer.c beside it; either may start first) */
#include <inttypes.h>
#include <stdio.h>

#include <weightsync/weightsync.h>

static float weight[2][3];
static float bias[2];

/* The faster way: name the destinations once, and each update is written straight into them. */
static wsync_status receive_in_place(wsync_consumer *consumer, wsync_error *error) {
    const int64_t weight_shape[] = {2, 3};
    const int64_t bias_shape[] = {2};
    wsync_view views[] = {WSYNC_VIEW_INIT, WSYNC_VIEW_INIT};
    views[0].name = "linear.weight";
    views[0].data = weight;
    views[0].dtype = WSYNC_FLOAT32;
    views[0].ndim = 2;
    views[0].shape = weight_shape;
    views[1].name = "linear.bias";
    views[1].data = bias;
    views[1].dtype = WSYNC_FLOAT32;
    views[1].ndim = 1;
    views[1].shape = bias_shape;

    wsync_update *update = NULL;
    wsync_status status = wsync_consumer_bind(consumer, views, 2, 0, error);
    if (status == WSYNC_OK) {
        /* An engine would poll for 0 seconds between batches, and go on serving if update is
         * NULL. */
        status = wsync_consumer_poll(consumer, WSYNC_ACCEPT_TIMEOUT, &update, error);
    }
    if (status == WSYNC_OK) {
        status = wsync_update_apply(update, NULL, error);
    }
    if (status == WSYNC_OK) {
        printf("applied version %" PRId64 ": weight[1][2] = %g, bias[1] = %g\n",
               wsync_update_version(update), weight[1][2], bias[1]);
    }
    return status;
}

/* The tensors are borrowed: copy what must outlive this call. */
static wsync_status load_batch(void *context, const wsync_batch *batch, wsync_error *error) {
    (void)context;
    for (size_t i = 0; i < batch->count; i++) {
        const wsync_view *view = &batch->views[i];
        if (view->dtype != WSYNC_FLOAT32 || !view->data) {
            /* The producer's report shows this message. */
            snprintf(error->message, sizeof error->message, "%s has no float32 values", view->name);
            return WSYNC_ERR_MISMATCH;
        }
        printf("loaded %s, which starts with %g\n", view->name, *(const float *)view->data);
    }
    return WSYNC_OK;
}

/* For an engine with a loader of its own: be handed whole tensors. */
static wsync_status receive_by_loading(wsync_consumer *consumer, wsync_error *error) {
    wsync_load_options options = WSYNC_LOAD_OPTIONS_INIT;
    options.cpu_only = true;
    wsync_update *update = NULL;
    wsync_status status = wsync_consumer_poll(consumer, WSYNC_ACCEPT_TIMEOUT, &update, error);
    if (status == WSYNC_OK) {
        status = wsync_update_load(update, &options, load_batch, NULL, error);
    }
    int64_t version = 0;
    if (wsync_consumer_state(consumer, &version) == WSYNC_READY) {
        printf("holding version %" PRId64 "\n", version);
    }
    return status;
}

int main(int argc, char **argv) {
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_settings *settings = NULL;
    wsync_consumer *consumer = NULL;
    wsync_status status = wsync_settings_create(WSYNC_ROLE_CONSUMER, &settings, &error);
    if (status == WSYNC_OK && argc > 1) {
        status = wsync_settings_set(settings, "endpoint", argv[1], &error);
    }
    if (status == WSYNC_OK) {
        status = wsync_consumer_open(settings, &consumer, &error);
    }
    if (status == WSYNC_OK) {
        status = receive_in_place(consumer, &error);
        if (status == WSYNC_OK) {
            status = receive_by_loading(consumer, &error);
        }
        wsync_consumer_close(consumer);
    }
    wsync_settings_destroy(settings);
    if (status != WSYNC_OK) {
        fprintf(stderr, "consumer: %s\n", error.message);
        return 1;
    }
    return 0;
}
