/* weightsync doctor on a host with several fake GPUs. */
#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/interrupt.h"
#include "cli/options.h"
#include "common/base/memory.h"
#include "common/collective/gpu/nccl_backend.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/fake_nccl.h"
#include "tests/support/suite.h"

/* What goes wrong in a process that sees only the card called 5. */
typedef enum defect {
    NO_DEFECT,
    WRONG_BYTES,
    CRASH,
    LOOSE_CABLE
} defect;

static defect planted;
static gpu_backend sound;

static wsync_status copy_and_damage(wsync_device device, void *target, const void *source,
                                    uint64_t size, wsync_stream stream, wsync_error *error) {
    device_allocation around;
    bool is_to_gpu =
        size == 256000 && sound.find_allocation(device, target, &around, NULL) == WSYNC_OK;
    TRY(sound.ops.copy(device, target, source, size, stream, error));
    return is_to_gpu ? sound.ops.zero(device, (char *)target + 800, 8, stream, error) : WSYNC_OK;
}

static wsync_status fail_to_connect(wsync_device device, const nccl_membership *place,
                                    void **handle, wsync_error *error) {
    (void)device, (void)place, (void)handle;
    if (planted == CRASH) {
        raise(SIGKILL);
    }
    return error_set(error, WSYNC_ERR_DEVICE, "the cable is loose");
}

static void plant_defect(void) {
    static gpu_backend gpus;
    static nccl_backend nccl;
    gpus = sound = *device_gpus();
    nccl = *nccl_installed();
    gpus.ops.copy = planted == WRONG_BYTES ? copy_and_damage : gpus.ops.copy;
    nccl.open = planted == CRASH || planted == LOOSE_CABLE ? fail_to_connect : nccl.open;
    device_install_gpus(&gpus);
    nccl_install(&nccl);
}

/* The linker puts this in the place of setenv, so that a mask hides fake cards as it does real
 * ones. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
int __real_setenv(const char *name, const char *value, int overwrites);
int __wrap_setenv(const char *name, const char *value, int overwrites);
int __wrap_setenv(const char *name, const char *value, int overwrites) {
    if (strcmp(name, "CUDA_VISIBLE_DEVICES") == 0) {
        char cards[16] = "";
        for (size_t i = 0; 2 * i < strlen(value); i++) {
            cards[i] = value[2 * i];
        }
        fake_gpu_install(cards);
        fake_gpu_set_faults((fake_gpu_faults){.reach_hidden_cards = true});
        fake_nccl_install(FAKE_NCCL_VERSION);
        if (strcmp(value, "5") == 0) {
            plant_defect();
        }
    }
    return __real_setenv(name, value, overwrites);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static char printed[1 << 16];
static wsync_error error = WSYNC_ERROR_INIT;

static wsync_status run_doctor(const char *mask, bool as_json) {
    interrupt_install();
    setenv("CUDA_VISIBLE_DEVICES", mask, 1);
    char words[][24] = {"doctor", "--security=none", "--bytes=256000", "--json"};
    char *arguments[] = {words[0], words[1], words[2], as_json ? words[3] : NULL, NULL};
    options *given = NULL;
    assert_ok(options_parse(&doctor_command, 3 + as_json, arguments, &given, &error));
    FILE *output = tmpfile();
    dup2(fileno(output), STDOUT_FILENO);
    wsync_status status = doctor_command.run(given, &error);
    options_destroy(given);
    rewind(output);
    ck_assert_uint_gt(fread(printed, 1, sizeof printed - 1, output), 0);
    fclose(output);
    return status;
}

static json_t *finding_of(json_t *pair, const char *transport) {
    return json_object_get(json_object_get(pair, "transports"), transport);
}

static void assert_works(json_t *finding) {
    ck_assert_msg(json_is_true(json_object_get(finding, "works")), "%s",
                  json_string_value(json_object_get(finding, "reason")));
    ck_assert(json_real_value(json_object_get(finding, "bytes_per_second")) > 0);
}

static int card_at(json_t *pair, const char *key) {
    return json_string_value(json_object_get(pair, key))[strlen("cuda:")] - '0';
}

/* The loop index is the number of cards. */
START_TEST(every_two_cards_are_tried_with_masks_and_without) {
    char mask[] = "7,5,3,1";
    mask[2 * _i - 1] = '\0';
    assert_ok(run_doctor(mask, true));
    json_t *found = json_loads(printed, 0, NULL);
    ck_assert_str_eq(json_string_value(json_object_get(found, "auto")), "cuda-direct");
    assert_works(finding_of(found, "nccl"));
    int tries[4][4][2] = {0};
    size_t index = 0;
    json_t *pair = NULL;
    json_array_foreach(json_object_get(found, "pairs"), index, pair) {
        int cards[] = {card_at(pair, "producer"), card_at(pair, "consumer")};
        bool is_masked = json_is_true(json_object_get(pair, "masked"));
        tries[SMALLER(cards[0], cards[1])][LARGER(cards[0], cards[1])][is_masked]++;
        assert_works(finding_of(pair, "nccl"));
        assert_works(finding_of(pair, "cuda-direct"));
        assert_works(finding_of(pair, "cuda-ipc"));
        ck_assert(finding_of(pair, "rdma") && !finding_of(pair, "tcp"));
    }
    for (int i = 0; i < _i * _i * 2; i++) {
        int a = i / 2 / _i;
        int b = i / 2 % _i;
        ck_assert_int_eq(tries[a][b][i % 2], a < b);
    }
    json_decref(found);
}
END_TEST

START_TEST(a_defect_of_one_card_is_named_and_the_rest_is_still_tried) {
    static const char *const symptoms[] = {[WRONG_BYTES] =
                                               "consumer: 1 of 32000 words differ from those sent",
                                           [CRASH] = "its process died: Killed",
                                           [LOOSE_CABLE] = "the cable is loose"};
    planted = (defect)_i;
    ck_assert_int_eq(run_doctor("7,5,3", false),
                     planted == WRONG_BYTES ? WSYNC_ERR_CORRUPT : WSYNC_OK);
    assert_contains(printed, symptoms[planted]);
    /* The words between the cause and its remedy depend on which end notices first. */
    if (planted == LOOSE_CABLE) {
        assert_contains(strstr(printed, symptoms[planted]), "; set NCCL_SOCKET_IFNAME");
    }
    const char *label = "cuda:0 to cuda:1 ";
    assert_contains(printed, label);
    char *rest = strstr(printed, label) + strlen(label);
    for (int column = 0; column < 3; column++) {
        ck_assert_msg(strtod(rest, &rest) >= 0 && rest[-3] == '.', "%s", printed);
    }
    assert_contains(printed, "cuda:2 to cuda:0, masked ");
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "cpu");
    tcase_add_loop_test(tests, every_two_cards_are_tried_with_masks_and_without, 2, 5);
    tcase_add_loop_test(tests, a_defect_of_one_card_is_named_and_the_rest_is_still_tried,
                        WRONG_BYTES, LOOSE_CABLE + 1);
}
