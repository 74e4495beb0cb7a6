/* Each source file here is one program for libFuzzer; scripts/fuzz.sh builds and runs them. */
#ifndef TESTS_FUZZ_TARGET_H
#define TESTS_FUZZ_TARGET_H

#include <stdint.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Unlike assert, it stays in a release build. */
#define REQUIRE(condition) ((condition) ? (void)0 : abort())

#endif
