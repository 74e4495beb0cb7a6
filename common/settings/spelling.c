#include "common/settings/spelling.h"

#include <strings.h>

#include "common/base/memory.h"

enum {
    LONGEST_WORD = 48
};

/* Not tolower, which in a Turkish locale does not take I to i. */
static int lower_case(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

static bool same_letter(char a, char b) {
    return lower_case(a) == lower_case(b);
}

bool spelling_matches(const char *typed, const char *word) {
    while (*typed && same_letter(*typed, *word)) {
        typed += 1 + strspn(typed + 1, "-_ ");
        word += 1 + strspn(word + 1, "-_ ");
    }
    return *typed == *word;
}

/* How many letters must be added, dropped, changed or swapped with a neighbour. */
static size_t distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    uint8_t cost[LONGEST_WORD + 1][LONGEST_WORD + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = (uint8_t)(i + j);
                continue;
            }
            int best = SMALLER(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = SMALLER(best, cost[i - 1][j - 1] + !same_letter(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) &&
                same_letter(a[i - 2], b[j - 1])) {
                best = SMALLER(best, cost[i - 2][j - 2] + 1);
            }
            cost[i][j] = (uint8_t)best;
        }
    }
    return cost[a_length][b_length];
}

const char *spelling_nearest(const char *word, const char *const *candidates, size_t count) {
    size_t length = strnlen(word, LONGEST_WORD);
    size_t allowed = 1 + length / 4;
    size_t best = allowed + 1;
    const char *nearest = NULL;
    for (size_t i = 0; i < count; i++) {
        size_t edits = distance(word, length, candidates[i], strnlen(candidates[i], LONGEST_WORD));
        if (length >= 3 && strncasecmp(word, candidates[i], length) == 0) {
            edits = SMALLER(edits, allowed);
        }
        if (edits < best) {
            best = edits;
            nearest = candidates[i];
        }
    }
    return nearest;
}
