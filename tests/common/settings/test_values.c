#include <stdio.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/settings/settings_table.h"
#include "tests/support/suite.h"

static wsync_error error = WSYNC_ERROR_INIT;
static wsync_settings *subject;

static void create(void) {
    wsync_settings_destroy(subject);
    assert_ok(wsync_settings_create(WSYNC_ROLE_PRODUCER, &subject, &error));
}

static void set_up(void) {
    clearenv();
    create();
}

static void assert_setting(const char *key, const char *expected, const char *expected_origin) {
    const char *value = NULL;
    const char *origin = NULL;
    assert_ok(wsync_settings_get(subject, key, &value, &origin, &error));
    ck_assert_str_eq(value, expected);
    ck_assert_str_eq(origin, expected_origin);
}

START_TEST(the_defaults_reach_their_fields) {
    const settings *values = settings_values(subject);
    ck_assert_str_eq(values->endpoint, "default");
    ck_assert(values->endpoint_is_default && values->digest);
    ck_assert(values->security == SECURITY_CURVE);
    ck_assert(!values->cast && !values->verify && !values->dtype && !values->chunk_size);
    ck_assert(values->transport == TRANSPORT_AUTO && values->device == DEVICE_AUTO);
    ck_assert(values->slots == 0 && values->consumers == 1 && values->threads == 0);
    ck_assert(values->rank == -1 && values->world_size == -1);
    ck_assert(values->timeout == 30 * SECOND && values->accept_timeout == 600 * SECOND);
    ck_assert(values->accept_grace == SECOND);
}
END_TEST

START_TEST(every_default_is_printed_as_the_table_spells_it) {
    for (size_t i = 0; i < SETTINGS_COUNT; i++) {
        assert_setting(wsync_settings_key(i), settings_table[i].default_value, "default");
    }
    ck_assert_ptr_null(wsync_settings_key(SETTINGS_COUNT));
}
END_TEST

static const struct {
    const char *key, *typed, *printed;
} spellings[] = {
    {"chunk_size", "512MiB", "512MiB"},
    {"Chunk-Size", " 512 mib ", "512MiB"},
    {"chunkSize", "536_870_912", "512MiB"},
    {"CHUNK_SIZE", "0.5G", "512MiB"},
    {"chunk_size", "1 MB", "1000000"},
    {"chunk_size", "64", "64"},
    {"chunk_size", "8GiB", "8GiB"},
    {"timeout", "45", "45s"},
    {"timeout", "0.25", "250ms"},
    {"timeout", "1e-03", "1ms"},
    {"timeout", "2 Minutes", "2min"},
    {"timeout", "365d", "8760h"},
    {"accept_grace", "0", "0"},
    {"slots", "010", "10"},
    {"rank", "0", "0"},
    {"cast", "Yes", "true"},
    {"digest", "OFF", "false"},
    {"transport", "CUDA_IPC", "cuda-ipc"},
    {"device", "CUDA:3", "cuda:3"},
    {"device", "cuda:0", "cuda:0"},
    {"device", "cpu", "cpu"},
    {"dtype", "bf16", "bfloat16"},
    {"security", "None", "none"},
    {"security", "trusted_network", "trusted-network"},
    {"endpoint", "tcp://[::1]:0", "tcp://[::1]:0"},
    {"name", "Gen %s \xc3\xa9", "Gen %s \xc3\xa9"},
    {"key_file", "~/key", "/home/someone/key"},
    {"apply", "in_place", "in-place"},
};

START_TEST(a_value_is_read_however_it_is_spelt_and_printed_so_that_it_reads_back) {
    setenv("HOME", "/home/someone", 1);
    const char *key = spellings[_i].key;
    assert_ok(wsync_settings_set(subject, key, spellings[_i].typed, &error));
    assert_setting(key, spellings[_i].printed, "argument");
    assert_ok(wsync_settings_set(subject, key, spellings[_i].printed, &error));
    assert_setting(key, spellings[_i].printed, "argument");
}
END_TEST

static const struct {
    const char *key, *value, *message;
} refusals[] = {
    {"chunk_size", "63", "chunk_size must be auto or a size from 64 bytes"},
    {"chunk_size", "1e30GiB", "not \"1e30GiB\""},
    {"chunk_size", "1,024", "chunk_size must be"},
    {"chunk_size", "512 potatoes", "chunk_size must be"},
    {"chunk_size", "512.000", "chunk_size must be"},
    {"slots", "0", "from 1 to 64"},
    {"slots", "65", "from 1 to 64"},
    {"slots", "25e-1", "whole number"},
    {"slots", "0x2", "whole number"},
    {"slots", "", "whole number"},
    {"consumers", "1.000", "whole number"},
    {"consumers", "4294967297", "whole number"},
    {"timeout", "-1", "a duration from 1ms"},
    {"timeout", "nan", "a duration"},
    {"timeout", "1,5", "a duration"},
    {"timeout", "1m30s", "a duration"},
    {"cast", "-1", "true or false"},
    {"device", "cuda:-1", "cuda:N"},
    {"device", "1", "cuda:N"},
    {"transport", "0", "auto, cuda-direct, cuda-ipc, nccl, shm, rdma or tcp"},
    {"dtype", "int8", "float32, bfloat16 or float16"},
    {"endpoint", "", "a name, ipc://PATH or tcp://HOST:PORT"},
    {"endpoint", "localhost:5555", "tcp://HOST:PORT"},
    {"endpoint", "tcp://localhost", "tcp://HOST:PORT"},
    {"endpoint", "udp://localhost:1", "tcp://HOST:PORT"},
    {"name", "caf\xe9", "not UTF-8"},
    {"key_file", "~/key", "HOME is not set"},
    {"apply", "staged", "in-place or atomic"},
    {"spare_device", "disk", "auto, cpu or cuda"},
    {"delta_device", "disk", "auto, cpu or cuda"},
    {"chunk_sise", "1", "unknown setting \"chunk_sise\"; did you mean chunk_size?"},
    {"tiemout", "1", "did you mean timeout?"},
    {"chunk", "1", "did you mean chunk_size?"},
    {"colour", "1", "lists them all"},
};

START_TEST(a_bad_key_or_value_is_refused_and_changes_nothing) {
    assert_fails(wsync_settings_set(subject, refusals[_i].key, refusals[_i].value, &error),
                 WSYNC_ERR_SETTINGS, refusals[_i].message);
    const setting_row *row = settings_find(refusals[_i].key);
    if (row) {
        assert_setting(row->key, row->default_value, "default");
    }
}
END_TEST

START_TEST(text_is_refused_rather_than_cut) {
    char name[SETTINGS_NAME_BYTES + 1] = "";
    memset(name, 'n', SETTINGS_NAME_BYTES);
    assert_fails(wsync_settings_set(subject, "name", name, &error), WSYNC_ERR_SETTINGS,
                 "name is longer than 255 bytes");
    assert_ok(wsync_settings_set(subject, "name", name + 1, &error));
    ck_assert_str_eq(settings_values(subject)->name, name + 1);
}
END_TEST

START_TEST(accept_timeout_follows_timeout_until_it_is_set_itself) {
    assert_ok(wsync_settings_set(subject, "timeout", "5", &error));
    assert_setting("accept_timeout", "5s", "follows timeout");
    assert_ok(wsync_settings_set(subject, "accept_timeout", "7", &error));
    assert_ok(wsync_settings_set(subject, "timeout", "6", &error));
    assert_setting("accept_timeout", "7s", "argument");
}
END_TEST

START_TEST(an_argument_beats_a_variable_and_an_empty_variable_is_unset) {
    setenv("WEIGHTSYNC_ENDPOINT", "default", 1);
    setenv("WEIGHTSYNC_SLOTS", "", 1);
    create();
    assert_setting("endpoint", "default", "WEIGHTSYNC_ENDPOINT");
    ck_assert(!settings_values(subject)->endpoint_is_default);
    assert_setting("slots", "auto", "default");
    assert_ok(wsync_settings_set(subject, "endpoint", "run", &error));
    assert_setting("endpoint", "run", "argument");
}
END_TEST

START_TEST(a_bad_variable_is_named) {
    setenv("WEIGHTSYNC_SLOTS", "many", 1);
    wsync_settings *refused = subject;
    assert_fails(wsync_settings_create(WSYNC_ROLE_NONE, &refused, &error), WSYNC_ERR_SETTINGS,
                 "WEIGHTSYNC_SLOTS: slots must be");
    ck_assert_ptr_null(refused);
}
END_TEST

static void collect(void *context, wsync_log_level level, const char *message) {
    (void)level;
    fprintf(context, "%s\n", message);
}

START_TEST(only_a_variable_that_looks_misspelt_is_warned_of) {
    char logged[512] = "";
    FILE *stream = fmemopen(logged, sizeof logged, "w");
    wsync_set_log_sink(collect, stream, WSYNC_LOG_WARNING);
    setenv("WEIGHTSYNC_REQUIRE_GPU", "1", 1);
    setenv("WEIGHTSYNC_CUDA", "OFF", 1);
    setenv("WEIGHTSYNC_PROGRAM", "weightsync", 1);
    setenv("WEIGHTSYNC_TIMOUT", "1", 1);
    create();
    fclose(stream);
    ck_assert_str_eq(logged, "WEIGHTSYNC_TIMOUT is ignored; did you mean the setting timeout?\n");
}
END_TEST

START_TEST(a_null_argument_is_an_error) {
    assert_fails(wsync_settings_set(subject, "slots", NULL, &error), WSYNC_ERR_INVALID, "NULL");
    assert_fails(wsync_settings_load(subject, NULL, &error), WSYNC_ERR_INVALID, "NULL");
    assert_fails(wsync_settings_get(NULL, "slots", NULL, NULL, &error), WSYNC_ERR_INVALID, "NULL");
    ck_assert_int_eq(wsync_settings_create(WSYNC_ROLE_NONE, NULL, NULL), WSYNC_ERR_INVALID);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "settings");
    tcase_add_checked_fixture(tests, set_up, NULL);
    tcase_add_test(tests, the_defaults_reach_their_fields);
    tcase_add_test(tests, every_default_is_printed_as_the_table_spells_it);
    tcase_add_loop_test(tests,
                        a_value_is_read_however_it_is_spelt_and_printed_so_that_it_reads_back, 0,
                        COUNT_OF(spellings));
    tcase_add_loop_test(tests, a_bad_key_or_value_is_refused_and_changes_nothing, 0,
                        COUNT_OF(refusals));
    tcase_add_test(tests, text_is_refused_rather_than_cut);
    tcase_add_test(tests, accept_timeout_follows_timeout_until_it_is_set_itself);
    tcase_add_test(tests, an_argument_beats_a_variable_and_an_empty_variable_is_unset);
    tcase_add_test(tests, a_bad_variable_is_named);
    tcase_add_test(tests, only_a_variable_that_looks_misspelt_is_warned_of);
    tcase_add_test(tests, a_null_argument_is_an_error);
}
