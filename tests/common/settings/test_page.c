/* Generates the keys of docs/reference/settings.md from the table. `make docs` writes them to the
 * page, and any other run checks that the page holds exactly them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/settings_table.h"
#include "tests/support/suite.h"

#define PAGE SOURCE_DIR "/docs/reference/settings.md"
#define HEADING "| Key | Default | Read by | Meaning |\n|---|---|---|---|\n"

/* The caller frees this and the next one's result. */
static char *read_page(void) {
    FILE *stream = fopen(PAGE, "r");
    ck_assert_ptr_nonnull(stream);
    char *page = NULL;
    size_t capacity = 0;
    ck_assert_int_gt(getdelim(&page, &capacity, '\0', stream), 0);
    fclose(stream);
    return page;
}

static char *with_current_keys(const char *page) {
    const char *heading = strstr(page, HEADING);
    const char *end = heading ? strstr(heading, "\n\n") : NULL;
    ck_assert_msg(end != NULL, "docs/reference/settings.md has no table of keys");
    char *made = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&made, &size);
    ck_assert_ptr_nonnull(stream);
    fprintf(stream, "%.*s" HEADING, (int)(heading - page), page);
    for (const setting_row *row = settings_table; row < settings_table + SETTINGS_COUNT; row++) {
        fprintf(stream, "| `%s` | %s | %s%s%s | %s |\n", row->key, row->default_value,
                row->roles & SETTING_ROLE(WSYNC_ROLE_PRODUCER) ? "P" : "",
                row->roles & SETTING_ROLE(WSYNC_ROLE_CONSUMER) ? "C" : "",
                row->roles & SETTING_ROLE(WSYNC_ROLE_GROUP) ? "G" : "", row->help);
    }
    fputs(end + 1, stream);
    fclose(stream);
    return made;
}

START_TEST(the_page_holds_the_tables_rows_and_no_others) {
    char *page = read_page();
    char *made = with_current_keys(page);
    if (suite_number("TEST_WRITE_DOCS", 0)) {
        FILE *stream = fopen(PAGE, "w");
        ck_assert(stream && fputs(made, stream) >= 0 && fclose(stream) == 0);
        free(page);
        page = read_page();
    }
    ck_assert_msg(strcmp(page, made) == 0,
                  "docs/reference/settings.md is out of date; run `make docs`");
    free(made);
    free(page);
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_test(suite_case(suite, "settings_page"),
                   the_page_holds_the_tables_rows_and_no_others);
}
