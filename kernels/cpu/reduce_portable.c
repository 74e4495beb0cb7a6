/* For any processor: the compiler maps 16-byte vectors to whatever it has. */
#include "kernels/cpu/copy_loops.h"

#define VECTOR_BYTES 16
#define TARGET
#define LOOP_NAME reduce_portable
#include "kernels/cpu/reduce_loop.h"

LOOP_INLINE widened widen_float16(words packed) {
    widened values;
    copy_portable_loops.cast((char *)&values, COPY_FLOAT32, (const char *)&packed, COPY_FLOAT16,
                             VECTOR_BYTES / 2);
    return values;
}

LOOP_INLINE words narrow_to_float16(widened values) {
    words packed;
    copy_portable_loops.cast((char *)&packed, COPY_FLOAT16, (const char *)&values, COPY_FLOAT32,
                             VECTOR_BYTES / 2);
    return packed;
}
