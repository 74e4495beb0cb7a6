/* What a cuda-direct consumer makes of a ticket that leaves the quantising to it. */
#include "common/transport/transport.h"
#include "tests/support/testbed.h"

static wsync_error error = WSYNC_ERROR_INIT;
static const int64_t weight_shape[] = {300, 256};
static const int64_t scale_shape[] = {3, 2};

static void add(manifest *tensors, const char *name, wsync_dtype dtype, const int64_t *shape) {
    assert_ok(manifest_add(tensors, span_of_text(name), dtype, 2, shape, NO_TENSOR, &error));
}

static manifest sent;
static tensor_mapping *served;
static tensor_mapping *opened;
static blob ticket;

static const mapping_ops *direct(void) {
    return transport_ops_of(TRANSPORT_CUDA_DIRECT)->mapping;
}

static wsync_device serve(void) {
    wsync_device gpu = testbed_device(TESTBED_FAKE_GPU);
    add(&sent, "w", WSYNC_FLOAT8_E4M3FN, weight_shape);
    add(&sent, "w_scale_inv", WSYNC_FLOAT32, scale_shape);
    wsync_view held[] = {manifest_view(&sent, 0), manifest_view(&sent, 1)};
    held[0].dtype = WSYNC_BFLOAT16;
    held[0].device = gpu;
    held[0].data = testbed_allocate(gpu, 2 * sent.entries[0].bytes);
    route_request supply = {.values = &(settings){0}, .gpu = gpu, .sent = &sent, .held = held};
    assert_ok(direct()->share(&served, &supply, &ticket, &error));
    return gpu;
}

static void plan_rows(plan *built, uint32_t tensor, int64_t first, int64_t rows) {
    plan_copy copy = {.tensors = &sent,
                      .tensor = tensor,
                      .device = WSYNC_CUDA(0),
                      .source = direct()->locate(opened, &sent, tensor),
                      .target = {.dtype = sent.entries[tensor].dtype,
                                 .covers = {2, (int64_t[]){first, 0},
                                            (int64_t[]){rows, manifest_shape(&sent, tensor)[1]}}},
                      .store = true,
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = COPY_NO_DIGEST};
    assert_ok(plan_add(built, &copy, (byte_range){0, sent.payload_bytes}, &error));
}

START_TEST(a_block_is_read_once_for_its_values_and_its_scale) {
    wsync_device gpu = serve();
    assert_ok(direct()->open(&opened, blob_span(&ticket), &sent, (mapper){.device = gpu}, &error));
    plan built = {0};
    plan_rows(&built, 0, 0, 128);
    plan_rows(&built, 0, 256, 44);
    plan_rows(&built, 1, 0, 1);
    plan_rows(&built, 1, 2, 1);
    ck_assert_uint_eq(built.gpu_table.fp8_tiles, 4);
    /* No values of these blocks are wanted. */
    plan_rows(&built, 1, 1, 1);
    ck_assert_uint_eq(built.gpu_table.fp8_tiles, 6);
    plan_destroy(&built);
}
END_TEST

/* The kernel would write past the table, or read past the producer's shard. */
START_TEST(scales_that_do_not_fit_their_weights_are_refused) {
    wsync_device gpu = serve();
    static manifest claimed;
    wsync_view weights = manifest_view(&sent, 0);
    weights.global_shape = _i == 0 ? (int64_t[]){384, 256} : NULL;
    weights.ndim = _i == 1 ? 1 : 2;
    assert_ok(manifest_add_view(&claimed, span_of_text("w"), &weights, NO_TENSOR, &error));
    add(&claimed, "w_scale_inv", _i == 2 ? WSYNC_FLOAT16 : WSYNC_FLOAT32,
        _i == 3 ? (int64_t[]){2, 2} : scale_shape);
    assert_fails(
        direct()->open(&opened, blob_span(&ticket), &claimed, (mapper){.device = gpu}, &error),
        WSYNC_ERR_PROTOCOL, "tensor w is not where the producer says");
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "direct_fp8");
    tcase_add_test(tests, a_block_is_read_once_for_its_values_and_its_scale);
    tcase_add_loop_test(tests, scales_that_do_not_fit_their_weights_are_refused, 0, 4);
}
