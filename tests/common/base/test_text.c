#include "common/base/error.h"
#include "common/base/text.h"
#include "tests/support/suite.h"

START_TEST(control_characters_in_a_message_are_escaped) {
    wsync_error error = WSYNC_ERROR_INIT;
    error_write(&error, WSYNC_ERR_PEER, "name %s", "a\n\x1b[2J\xc2\x9b\xff%s \xc3\xa9");
    ck_assert_str_eq(error.message, "name a\\x0a\\x1b[2J\\xc2\\x9b\\xff%s \xc3\xa9");
}
END_TEST

START_TEST(a_long_message_is_cut_between_characters) {
    char name[3001] = "";
    for (size_t i = 0; i < 3000; i += 3) {
        memcpy(name + i, "\xe2\x82\xac", 4);
    }
    wsync_error error = WSYNC_ERROR_INIT;
    error_write(&error, WSYNC_ERR_PEER, "%s", name);
    error_add_context(&error, "tensor");
    ck_assert_uint_gt(strlen(error.message), 1000);
    ck_assert(text_is_utf8(error.message, strlen(error.message)));
    ck_assert_ptr_null(strchr(error.message, '\\'));
}
END_TEST

START_TEST(malformed_utf8_is_recognised) {
    const char *bad[] = {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82", "\x80"};
    ck_assert(!text_is_utf8(bad[_i], strlen(bad[_i])));
    ck_assert(text_is_utf8("\xf0\x9f\x99\x82", 4));
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "text");
    tcase_add_test(tests, control_characters_in_a_message_are_escaped);
    tcase_add_test(tests, a_long_message_is_cut_between_characters);
    tcase_add_loop_test(tests, malformed_utf8_is_recognised, 0, 5);
}
