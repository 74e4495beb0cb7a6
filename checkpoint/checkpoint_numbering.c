#include "checkpoint/checkpoint_numbering.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/file.h"
#include "common/base/memory.h"

enum {
    MOST_DIGITS = 9
};

typedef struct numbered_name {
    const char *text;
    int prefix; /* bytes before the number */
    int digits;
    long number;
    long total;
} numbered_name;

typedef struct shard_list {
    const char *folder;
    const char *const *names;
    size_t count;
} shard_list;

static bool parse(const char *name, numbered_name *parsed) {
    const char *slash = strrchr(name, '/');
    for (const char *of = strstr(slash ? slash : name, "-of-"); of; of = strstr(of + 1, "-of-")) {
        const char *start = of;
        while (start > name && isdigit((unsigned char)start[-1])) {
            start--;
        }
        const char *total = of + strlen("-of-");
        size_t total_digits = strspn(total, "0123456789");
        if (start < of && of - start <= MOST_DIGITS && total_digits > 0 &&
            total_digits <= MOST_DIGITS && strcmp(total + total_digits, ".safetensors") == 0) {
            *parsed = (numbered_name){name, (int)(start - name), (int)(of - start),
                                      strtol(start, NULL, 10), strtol(total, NULL, 10)};
            return true;
        }
    }
    return false;
}

static int compare_with_listed(const void *name, const void *listed) {
    return strverscmp(name, *(const char *const *)listed);
}

/* Leaves the name of the shard with that number in `other`. */
static bool is_listed(const shard_list *listed, const numbered_name *like, long number,
                      char other[PATH_MAX]) {
    const int widths[] = {1, like->digits};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        (void)snprintf(other, PATH_MAX, "%.*s%0*ld%s", like->prefix, like->text, widths[i], number,
                       like->text + like->prefix + like->digits);
        if (bsearch(other, (const void *)listed->names, listed->count, sizeof *listed->names,
                    compare_with_listed)) {
            return true;
        }
    }
    return false;
}

static bool exists(const shard_list *listed, const char *name) {
    char *path = file_path_join(listed->folder, name);
    bool found = !path || access(path, F_OK) == 0;
    free(path);
    return found;
}

/* Most writers number shards from 1 to the total. Some start at 0, and end at the total or one
 * before it. So numbers 0 and total count as left out only if such a file is in the folder. */
static bool is_left_out(const shard_list *listed, const numbered_name *like, long number,
                        char other[PATH_MAX]) {
    if (number < 0 || number > like->total) {
        return false;
    }
    bool is_optional = number == 0 || (number == like->total && is_listed(listed, like, 0, other));
    return !is_listed(listed, like, number, other) && (!is_optional || exists(listed, other));
}

wsync_status checkpoint_numbering_check(const char *index_path, const char *folder,
                                        const char *const *names, size_t count,
                                        wsync_error *error) {
    shard_list listed = {folder, names, count};
    for (size_t i = 0; i < count; i++) {
        numbered_name shard;
        char other[PATH_MAX];
        if (parse(names[i], &shard) && (is_left_out(&listed, &shard, shard.number - 1, other) ||
                                        is_left_out(&listed, &shard, shard.number + 1, other))) {
            return error_set(error, WSYNC_ERR_CORRUPT,
                             "%s lists %s but no tensor of %s, so the model is incomplete; save it "
                             "again, or renumber the shards if that one was removed on purpose",
                             index_path, names[i], other);
        }
    }
    return WSYNC_OK;
}
