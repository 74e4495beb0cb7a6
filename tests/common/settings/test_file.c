#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/settings/settings_file.h"
#include "tests/support/suite.h"

static wsync_error error = WSYNC_ERROR_INIT;
static wsync_settings *subject;

static void create(wsync_role role) {
    wsync_settings_destroy(subject);
    assert_ok(wsync_settings_create(role, &subject, &error));
}

static void set_up(void) {
    clearenv();
    create(WSYNC_ROLE_PRODUCER);
}

static wsync_status load_bytes(const char *suffix, span bytes) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, P_tmpdir "/weightsync-XXXXXX.%s", suffix);
    int file = mkstemps(path, (int)strlen(suffix) + 1);
    ck_assert_int_eq(write(file, bytes.data, bytes.size), (ssize_t)bytes.size);
    close(file);
    wsync_status status = wsync_settings_load(subject, path, &error);
    unlink(path);
    return status;
}

static wsync_status load(const char *suffix, const char *text) {
    return load_bytes(suffix, span_of_text(text));
}

static const struct {
    const char *suffix, *text;
} equals[] = {
    {"yaml", "name: a b\nproducer:\n  chunk_size: 512MiB\n"},
    {"yaml", "\xef\xbb\xbf# top\r\nname: a b # c\r\nproducer:\r\n  chunk_size: 512 mib"},
    {"yml", "---\n\"Name\": 'a b'\nPRODUCER: {Chunk-Size: \"512MiB\"}\nconsumer:\n---\n"},
    {"yaml", "weightsync:\n  name: a b\n  slots: ~\n  producer:\n    chunk_size: 512MiB\n"},
    {"yaml", "consumer: &both\n  name: a b\n  chunk_size: 512MiB\nproducer: *both\n"},
    {"json", "{\n\t\"name\": \"a b\",\n\t\"chunk_size\": 536870912,\n\t\"slots\": null\n}"},
    {"ini", "name = a b\n[producer]\nchunk_size = 512MiB\n"},
    {"ini", "\xef\xbb\xbf[weightsync]\r\nname=a b ; c\r\n[Producer] # c\r\nchunk_size: 512 mib"},
    {"INI", "[DEFAULT]\n  NAME = \"a b\" ; c\n\tchunk-size = '512MiB'\n  slots = # unset\n"},
    {"yaml", "name:\u00a0a b\nproducer:\n\u00a0\u00a0chunk_size: 512\u00a0MiB\n"},
    {"ini", "name\u00a0=\u00a0a b\nchunk_size = 512\u00a0MiB\n"},
    {"cfg", "# caf\xe9\r[ producer ]\rname = a b\t# c\rchunk_size = 512MiB\r"},
};

START_TEST(a_file_as_people_save_it_reads_like_a_clean_one) {
    assert_ok(load(equals[_i].suffix, equals[_i].text));
    ck_assert_str_eq(settings_values(subject)->name, "a b");
    ck_assert_uint_eq(settings_values(subject)->chunk_size, 512 << 20);
    ck_assert_uint_eq(settings_values(subject)->slots, 0);
}
END_TEST

static const struct {
    const char *suffix, *text, *message;
} mistakes[] = {
    {"yaml", "slots: 3\n\nchunk_sise: 1\n", ":3: unknown setting \"chunk_sise\"; did you mean"},
    {"yaml", "slots: 3\r\ntimeout: soon\r\n", ".yaml:2: timeout must be a duration"},
    {"yaml", "slots: 3\nconsumer:\n  cast: maybe\n", ":3: cast must be true or false"},
    {"yaml", "slots: 3\nSlots: 4\n", ":2: slots is already set on line 1"},
    {"yaml", "consumers:\n  cast: true\n", ":1: unknown section \"consumers\""},
    {"yaml", "consumer: 2\n", "the count is called consumers"},
    {"yaml", "producer:\n  consumer:\n    cast: true\n", ":2: the section consumer is inside"},
    {"yaml", "weightsync: &a\n  weightsync: *a\n", ":2: the section weightsync is inside"},
    {"ini", "name = a\n\fslots", ":2: "},
    {"yaml", "producer:\n\tslots: 3\n", ":2: not valid YAML: indent with spaces"},
    {"yaml", "slots: 3\nname: \"open\ncast: true\n", ":2: not valid YAML"},
    {"yaml", "slots: 3\ncast:true\nverify: true\n", ":2: not valid YAML"},
    {"yaml", "slots = 3\n", ":1: expected \"key: value\""},
    {"yaml", "slots: [3, 4]\n", ":1: slots takes one value"},
    {"yaml", "name: \"a\\0b\"\n", ":1: name takes one value"},
    {"yaml", "slots: 3\n---\nslots: 4\n", ":3: a second YAML document"},
    {"yaml", "slots: 3\n# caf\xe9 noir\n", ":2: invalid trailing UTF-8 octet; save the file as"},
    {"yaml", "slots: [[[[[[[[[[[[[[[[[[[[3]]]]]]]]]]]]]]]]]]]]\n", "nested too deeply"},
    {"ini", "slots = 3\n\nchunk_sise = 1\n", ":3: unknown setting \"chunk_sise\"; did you mean"},
    {"ini", "slots = 3\r\ntimeout = soon\r\n", ".ini:2: timeout must be a duration"},
    {"ini", "slots = 3\n[weightsync]\nslots = 4\n", ":3: slots is already set on line 1"},
    {"ini", "slots = 3\n[producers]\n\ncast = true\n", ":2: unknown section \"producers\""},
    {"ini", "slots = 3\n[producer\ncast = true\n", ":2: expected \"key = value\""},
    {"ini", "slots = 3\n[producer] cast = true\n", ":2: a [section] must have a line"},
    {"ini", "keep_dtype = a,\n  b\nslots = x\n", ":2: expected \"key = value\""},
    {"ini", "endpoint = \u201crun\u201d\n", ":1: endpoint has curly quotes"},
    {"ini", "slots = 3\nname = \"open\n", ":2: a value that starts with a quote"},
};

START_TEST(a_mistake_is_reported_with_its_line_and_changes_nothing) {
    assert_fails(load(mistakes[_i].suffix, mistakes[_i].text), WSYNC_ERR_SETTINGS,
                 mistakes[_i].message);
    ck_assert_uint_eq(settings_values(subject)->slots, 0);
}
END_TEST

START_TEST(precedence_does_not_depend_on_the_order_of_calls_or_lines) {
    setenv("WEIGHTSYNC_SLOTS", "7", 1);
    setenv("WEIGHTSYNC_THREADS", "7", 1);
    create(WSYNC_ROLE_PRODUCER);
    assert_ok(wsync_settings_set(subject, "threads", "8", &error));
    assert_ok(load("yaml", "producer: {consumers: 6, slots: 6, threads: 6}\n"
                           "consumer: {consumers: 9, rank: 9}\n"
                           "rank: 5\nconsumers: 5\nslots: 5\nthreads: 5\n"));
    const settings *values = settings_values(subject);
    ck_assert_int_eq(values->rank, 5);
    ck_assert_uint_eq(values->consumers, 6);
    ck_assert_uint_eq(values->slots, 7);
    ck_assert_uint_eq(values->threads, 8);
    const char *origin = NULL;
    assert_ok(wsync_settings_get(subject, "rank", NULL, &origin, &error));
    assert_contains(origin, ".yaml:3");
}
END_TEST

START_TEST(an_ini_line_may_be_long_and_a_value_may_hold_comment_marks) {
    char text[2048];
    snprintf(text, sizeof text,
             "; %0900d\nkey_file = /%0900d\nname = \"a ;b #c\"\nendpoint = a#b;c", 0, 1);
    assert_ok(load("ini", text));
    ck_assert_uint_eq(strlen(settings_values(subject)->key_file), 901);
    ck_assert_str_eq(settings_values(subject)->name, "a ;b #c");
    ck_assert_str_eq(settings_values(subject)->endpoint, "a#b;c");
}
END_TEST

START_TEST(patterns_may_be_a_yaml_list) {
    assert_ok(load("yaml", "keep_dtype:\n  - '*norm*'\n  - lm_head.weight\n"));
    ck_assert_str_eq(settings_values(subject)->keep_dtype, "*norm*,lm_head.weight");
}
END_TEST

START_TEST(utf16_is_read_as_yaml_and_named_as_ini) {
    static const char bytes[] = "\xff\xfes\0l\0o\0t\0s\0:\0 \0"
                                "3\0";
    span text = {bytes, sizeof bytes - 1};
    assert_fails(load_bytes("ini", text), WSYNC_ERR_SETTINGS, "save it as UTF-8");
    assert_ok(load_bytes("yaml", text));
    ck_assert_uint_eq(settings_values(subject)->slots, 3);
}
END_TEST

START_TEST(an_empty_file_sets_nothing) {
    assert_ok(load("yaml", ""));
    assert_ok(load("yaml", "# nothing\n---\n"));
    assert_ok(load("ini", ""));
    ck_assert(settings_values(subject)->endpoint_is_default);
}
END_TEST

START_TEST(a_path_that_is_no_settings_file_is_named) {
    assert_fails(wsync_settings_load(subject, SOURCE_DIR "/absent.yaml", &error),
                 WSYNC_ERR_SETTINGS, "absent.yaml: cannot read the settings file: No such file");
    assert_fails(wsync_settings_load(subject, SOURCE_DIR, &error), WSYNC_ERR_SETTINGS,
                 "Is a directory");
    assert_fails(wsync_settings_load(subject, "/dev/zero", &error), WSYNC_ERR_SETTINGS,
                 "at most 64 KiB");
}
END_TEST

START_TEST(the_examples_load_and_agree) {
    const char *path =
        _i ? SOURCE_DIR "/configs/weightsync.ini" : SOURCE_DIR "/configs/weightsync.yaml";
    assert_ok(wsync_settings_load(subject, path, &error));
    ck_assert_str_eq(settings_values(subject)->endpoint, "my-run");
    ck_assert_uint_eq(settings_values(subject)->chunk_size, 64 << 20);
    ck_assert_int_eq(settings_values(subject)->timeout, 30 * SECOND);
    create(WSYNC_ROLE_CONSUMER);
    assert_ok(wsync_settings_load(subject, path, &error));
    ck_assert_uint_eq(settings_values(subject)->chunk_size, 0);
    ck_assert_int_eq(settings_values(subject)->timeout, 60 * SECOND);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "settings_file");
    tcase_add_checked_fixture(tests, set_up, NULL);
    tcase_add_loop_test(tests, a_file_as_people_save_it_reads_like_a_clean_one, 0,
                        COUNT_OF(equals));
    tcase_add_loop_test(tests, a_mistake_is_reported_with_its_line_and_changes_nothing, 0,
                        COUNT_OF(mistakes));
    tcase_add_test(tests, precedence_does_not_depend_on_the_order_of_calls_or_lines);
    tcase_add_test(tests, an_ini_line_may_be_long_and_a_value_may_hold_comment_marks);
    tcase_add_test(tests, patterns_may_be_a_yaml_list);
    tcase_add_test(tests, utf16_is_read_as_yaml_and_named_as_ini);
    tcase_add_test(tests, an_empty_file_sets_nothing);
    tcase_add_test(tests, a_path_that_is_no_settings_file_is_named);
    tcase_add_loop_test(tests, the_examples_load_and_agree, 0, 2);
}
