#include "cli/trial/model_values.h"

const char *model_pass_on_gpu(model_pass *pass, int ordinal) {
    (void)pass;
    (void)ordinal;
    return "this build has no CUDA";
}

uint64_t model_gpu_memory_in_use(int ordinal) {
    (void)ordinal;
    return 0;
}
