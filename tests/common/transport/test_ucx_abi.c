/* The library's own declarations of UCX's interface, against UCX's headers. */
#include <stdio.h>

#include "common/transport/rdma/ucx_abi.h"
#include "tests/support/suite.h"

#if __has_include(<ucp/api/ucp.h>)
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#define same(ours, theirs) ck_assert_int_eq(ours, theirs)
#define same_member(ours, member, theirs, their_member)                                            \
    do {                                                                                           \
        same(offsetof(ours, member), offsetof(theirs, their_member));                              \
        same(sizeof(((ours *)NULL)->member), sizeof(((theirs *)NULL)->their_member));              \
    } while (0)

// NOLINTBEGIN(bugprone-sizeof-expression): some members are pointers
START_TEST(members_lie_where_ucx_has_them) {
    same(sizeof(ucx_result), sizeof(ucs_status_t));
    same_member(ucx_context_options, features, ucp_params_t, features);
    same_member(ucx_context_facts, memory_types, ucp_context_attr_t, memory_types);
    same_member(ucx_worker_options, threading, ucp_worker_params_t, thread_mode);
    same_member(ucx_memory_options, data, ucp_mem_map_params_t, address);
    same_member(ucx_memory_options, size, ucp_mem_map_params_t, length);
    same_member(ucx_memory_options, access, ucp_mem_map_params_t, prot);
    same_member(ucx_memory_facts, type, ucp_mem_attr_t, mem_type);
    same_member(ucx_endpoint_options, address, ucp_ep_params_t, address);
    same_member(ucx_endpoint_options, error_mode, ucp_ep_params_t, err_mode);
    same_member(ucx_endpoint_options, on_error, ucp_ep_params_t, err_handler.cb);
    same_member(ucx_endpoint_options, context, ucp_ep_params_t, err_handler.arg);
    same_member(ucx_request_options, mask, ucp_request_param_t, op_attr_mask);
    same_member(ucx_request_options, flags, ucp_request_param_t, flags);
    same_member(ucx_request_options, memory, ucp_request_param_t, memh);
}
END_TEST
// NOLINTEND(bugprone-sizeof-expression)

START_TEST(constants_have_the_values_of_ucx) {
    same(UCX_DONE, UCS_OK);
    same(UCX_IN_PROGRESS, UCS_INPROGRESS);
    same(UCX_LOWEST_RESULT, UCS_ERR_LAST);
    same(UCX_MEMORY_CUDA, UCS_MEMORY_TYPE_CUDA);
    same(UCX_LOG_WARNING, UCS_LOG_LEVEL_WARN);
    same(UCX_LOG_HANDLED, UCS_LOG_FUNC_RC_STOP);
    same(UCX_LOG_PASS_ON, UCS_LOG_FUNC_RC_CONTINUE);
    same(UCX_CONTEXT_HAS_FEATURES, UCP_PARAM_FIELD_FEATURES);
    same(UCX_FEATURE_RMA, UCP_FEATURE_RMA);
    same(UCX_CONTEXT_TELL_MEMORY_TYPES, UCP_ATTR_FIELD_MEMORY_TYPES);
    same(UCX_WORKER_HAS_THREADING, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
    same(UCX_ONE_THREAD_AT_A_TIME, UCS_THREAD_MODE_SERIALIZED);
    same(UCX_MEMORY_HAS_RANGE, UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH);
    same(UCX_MEMORY_HAS_ACCESS, UCP_MEM_MAP_PARAM_FIELD_PROT);
    same(UCX_ACCESS_LOCAL, UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE);
    same(UCX_ACCESS_REMOTE_READ, UCP_MEM_MAP_PROT_REMOTE_READ);
    same(UCX_MEMORY_TELL_TYPE, UCP_MEM_ATTR_FIELD_MEM_TYPE);
    same(UCX_ENDPOINT_HAS_ADDRESS, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    same(UCX_ENDPOINT_HAS_ERROR_HANDLING,
         UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER);
    same(UCX_REPORT_PEER_FAILURES, UCP_ERR_HANDLING_MODE_PEER);
    same(UCX_REQUEST_HAS_FLAGS, UCP_OP_ATTR_FIELD_FLAGS);
    same(UCX_REQUEST_HAS_MEMORY, UCP_OP_ATTR_FIELD_MEMH);
    same(UCX_CLOSE_BY_FORCE, UCP_EP_CLOSE_FLAG_FORCE);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "ucx");
    tcase_add_test(tests, members_lie_where_ucx_has_them);
    tcase_add_test(tests, constants_have_the_values_of_ucx);
}
#else
void add_tests(Suite *suite) {
    (void)suite;
    printf("skipped: UCX's headers are not installed\n");
}
#endif
