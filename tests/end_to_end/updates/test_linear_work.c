/* Work does not grow as the square of the names of one tensor, or of its regions. The linker sends
 * the library's look-ups of a name, and its comparisons of regions, through the counter here. */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

#include <weightsync/weightsync.h>

#include "common/base/identity.h"
#include "common/tensor/manifest.h"
#include "tests/support/suite.h"

enum {
    COUNT = 2000,
    MOST_STEPS = 100 * COUNT
};

static _Atomic int64_t steps;

uint32_t real_find(const manifest *self, span name) __asm__("__real_manifest_find");
uint32_t count_and_find(const manifest *self, span name) __asm__("__wrap_manifest_find");
bool real_contains(region outer, region inner) __asm__("__real_region_contains");
bool count_and_compare(region outer, region inner) __asm__("__wrap_region_contains");

uint32_t count_and_find(const manifest *self, span name) {
    steps++;
    return real_find(self, name);
}

bool count_and_compare(region outer, region inner) {
    steps++;
    return real_contains(outer, inner);
}

typedef struct publisher {
    wsync_producer *producer;
    const wsync_view *views;
    size_t count;
} publisher;

static void *publish(void *context) {
    const publisher *self = context;
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = 1;
    assert_ok(wsync_producer_publish_views(self->producer, self->views, self->count, &options, NULL,
                                           &error));
    return NULL;
}

static void transfer(publisher sent, const wsync_view *targets, size_t count, const char *apply) {
    wsync_error error = WSYNC_ERROR_INIT;
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, "test-%016" PRIx64, identity_random());
    wsync_settings *configured[2] = {0};
    for (int i = 0; i < 2; i++) {
        assert_ok(wsync_settings_create(i == 0 ? WSYNC_ROLE_PRODUCER : WSYNC_ROLE_CONSUMER,
                                        &configured[i], &error));
        assert_ok(wsync_settings_set(configured[i], "endpoint", endpoint, &error));
        assert_ok(wsync_settings_set(configured[i], "device", "cpu", &error));
        assert_ok(wsync_settings_set(configured[i], "apply", apply, &error));
    }
    wsync_consumer *consumer = NULL;
    assert_ok(wsync_producer_open(configured[0], &sent.producer, &error));
    assert_ok(wsync_consumer_open(configured[1], &consumer, &error));
    assert_ok(wsync_consumer_bind(consumer, targets, count, 0, &error));
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, publish, &sent), 0);
    wsync_update *update = NULL;
    assert_ok(wsync_consumer_poll(consumer, WSYNC_ACCEPT_TIMEOUT, &update, &error));
    assert_ok(wsync_update_apply(update, NULL, &error));
    pthread_join(thread, NULL);
    wsync_consumer_close(consumer);
    wsync_producer_close(sent.producer);
    wsync_settings_destroy(configured[0]);
    wsync_settings_destroy(configured[1]);
}

static wsync_view vector_of(const char *name, void *data, const int64_t *length) {
    wsync_view view = WSYNC_VIEW_INIT;
    view.name = name;
    view.data = data;
    view.device = WSYNC_CPU;
    view.dtype = WSYNC_INT64;
    view.ndim = 1;
    view.shape = length;
    return view;
}

static const int64_t one = 1;
static wsync_view many[COUNT];

START_TEST(one_of_many_tied_names_is_wanted) {
    static char names[COUNT][24];
    int64_t sent = 7;
    int64_t held = 0;
    for (int i = 0; i < COUNT; i++) {
        snprintf(names[i], sizeof names[i], "name.%d", i);
        many[i] = vector_of(names[i], &sent, &one);
    }
    wsync_view target = vector_of(names[1], &held, &one);
    transfer((publisher){NULL, many, COUNT}, &target, 1, _i == 0 ? "in-place" : "atomic");
    ck_assert_int_eq(held, sent);
    ck_assert_int_lt(steps, MOST_STEPS);
}
END_TEST

START_TEST(a_tensor_is_wanted_as_many_regions) {
    static const int64_t length = COUNT;
    static int64_t sent[COUNT];
    static int64_t held[COUNT];
    for (int i = 0; i < COUNT; i++) {
        sent[i] = i;
        many[i] = vector_of("w", &held[i], &one);
        many[i].global_shape = &length;
        many[i].offset = &sent[i];
    }
    wsync_view source = vector_of("w", sent, &length);
    transfer((publisher){NULL, &source, 1}, many, COUNT, _i == 0 ? "in-place" : "atomic");
    ck_assert_mem_eq(held, sent, sizeof sent);
    ck_assert_int_lt(steps, MOST_STEPS);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "cpu");
    tcase_add_loop_test(tests, one_of_many_tied_names_is_wanted, 0, 2);
    tcase_add_loop_test(tests, a_tensor_is_wanted_as_many_regions, 0, 2);
}
