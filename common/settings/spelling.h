/* "Did you mean": suggestions for a misspelt key, flag or command. */
#ifndef COMMON_SETTINGS_SPELLING_H
#define COMMON_SETTINGS_SPELLING_H

#include <stdbool.h>
#include <stddef.h>

/* The candidate that `word` looks like a misspelling or the beginning of, or NULL. Ignores case. */
const char *spelling_nearest(const char *word, const char *const *candidates, size_t count);

/* Whether they differ only in case, and in hyphens, underscores and spaces after the start. */
bool spelling_matches(const char *typed, const char *word);

#endif
