/* Entering a GPU on which the kernels do not load. The linker replaces the driver, so it needs
 * none. */
#include "common/device/cuda_context.h"
#include "tests/support/suite.h"

static int load_result;

static CUresult succeed(void) {
    return CUDA_SUCCESS;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
cudaError_t __wrap_cudaGetDeviceCount(int *count);
cudaError_t __wrap_cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char *name, CUresult (**found)(void));
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char *name, CUresult (**found)(void)) {
    (void)name;
    *found = succeed;
    return cudaSuccess;
}

int __wrap_copy_load_on_cuda(void);
int __wrap_copy_load_on_cuda(void) {
    return load_result;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

START_TEST(a_gpu_for_which_the_build_has_no_code_is_refused_from_the_first_call) {
    wsync_error error = WSYNC_ERROR_INIT;
    load_result = _i == 0 ? cudaErrorUnsupportedPtxVersion : cudaErrorNoKernelImageForDevice;
    for (int call = 0; call < 2; call++) {
        cuda_scope scope;
        assert_fails(cuda_enter(WSYNC_CUDA(0), &scope, &error), WSYNC_ERR_DEVICE,
                     "update the NVIDIA driver");
    }
}
END_TEST

START_TEST(a_failure_that_may_pass_is_left_to_the_launch) {
    wsync_error error = WSYNC_ERROR_INIT;
    load_result = cudaErrorMemoryAllocation;
    cuda_scope scope;
    assert_ok(cuda_enter(WSYNC_CUDA(0), &scope, &error));
    cuda_leave(&scope);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "loading");
    tcase_add_loop_test(tests, a_gpu_for_which_the_build_has_no_code_is_refused_from_the_first_call,
                        0, 2);
    tcase_add_test(tests, a_failure_that_may_pass_is_left_to_the_launch);
}
