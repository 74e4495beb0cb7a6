/* Chooses a path, and shields it from the caller's floating-point modes. */
#include "kernels/reduce.h"
#include "kernels/cpu/reduce_paths.h"

#ifdef __x86_64__

#include <xmmintrin.h>

#include "kernels/cpu/copy_loops.h"

enum {
    DEFAULT_MODES = 0x1F80, /* nearest even, subnormals kept, no traps */
    EXCEPTION_FLAGS = 0x3F
};

reduce_path reduce_fastest_path(void) {
    if (copy_avx2_loops() == NULL) {
        return REDUCE_PORTABLE;
    }
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? REDUCE_AVX512
                                                                                   : REDUCE_AVX2;
}

void reduce_on_cpu(const reduce_job *job, reduce_path path) {
    static void (*const loops[])(const reduce_job *) = {reduce_portable, reduce_avx2,
                                                        reduce_avx512};
    unsigned modes = _mm_getcsr();
    bool unusual = (modes & ~(unsigned)EXCEPTION_FLAGS) != DEFAULT_MODES;
    if (unusual) {
        _mm_setcsr(DEFAULT_MODES);
    }
    loops[path](job);
    if (unusual) {
        _mm_setcsr(modes);
    }
}

#else

#include <fenv.h>

reduce_path reduce_fastest_path(void) {
    return REDUCE_PORTABLE;
}

void reduce_on_cpu(const reduce_job *job, reduce_path path) {
    (void)path;
    fenv_t modes;
    fegetenv(&modes);
    fesetenv(FE_DFL_ENV);
    reduce_portable(job);
    fesetenv(&modes);
}

#endif
