/* Random shardings from several ranks to several engines, compared element by element.
 *
 * TEST_SEED is the first case's seed and TEST_RUNS their number. A failure names its seed. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "tests/end_to_end/shards/draw.h"

typedef struct trial {
    uint64_t seed;
    bool has_gpus;
    bool deltas;
    bool lists; /* the offer has the list of tensors, so consumers can ask for pieces */
    draw_terms terms;
    size_t engine_count;
    uint64_t wanted[MOST_ENGINES];
    const char *transports[MOST_ENGINES];
} trial;

static size_t delta_updates;

static void everyone(const trial *self, child_process_step *for_ranks,
                     child_process_step *for_engines) {
    for (size_t i = 0; i < self->engine_count; i++) {
        fixture_post(fixture.engines[i], for_engines);
    }
    sharded_job_post(for_ranks);
    bool all_well = true;
    for (size_t i = 0; i < trainers.count + self->engine_count; i++) {
        child_process *next =
            i < trainers.count ? trainers.ranks[i] : fixture.engines[i - trainers.count];
        if (fixture_wait(next) != WSYNC_OK) {
            all_well = false;
            printf("%s (in %d, out %d, %s): %s\n", next->name, next->script.in, next->script.out,
                   next->script.settings, next->seen.error.message);
        }
    }
    ck_assert_msg(all_well, "seed %" PRIu64 " fails", self->seed);
}

/* Processes take turns on a real GPU, so there a chunk costs milliseconds. */
static int64_t draw_chunk_size(void) {
    int64_t least = fixture.is_real ? 2000 : 64;
    return least + draw_below(INT64_C(64) << draw_below(12));
}

static void draw_ranks(trial *self) {
    bool whole = trainers.count == 1 && !draw_one_in(3);
    draw_holdings(whole);
    way_in in = (way_in)draw_below(WAYS_IN);
    self->terms.keeps_ties = in != IN_ADD;
    self->lists = in != IN_ADD || !whole || draw_one_in(2);
    self->terms.narrowed = draw_one_in(4) ? WSYNC_FLOAT16 + draw_below(2) : 0;
    bool is_mixed = self->has_gpus && draw_one_in(4);
    bool digests = draw_one_in(2);
    int64_t chunk_size = 0;
    for (size_t rank = 0; rank < trainers.count; rank++) {
        child_process_script *script = &trainers.ranks[rank]->script;
        script->in = is_mixed && in != IN_ADD ? (way_in)draw_below(IN_ADD) : in;
        script->lists_ahead = self->lists;
        script->device =
            self->has_gpus && (!is_mixed || draw_one_in(2)) ? WSYNC_CUDA(0) : WSYNC_CPU;
        chunk_size = rank > 0 && draw_is_even() && !draw_one_in(5) ? chunk_size : draw_chunk_size();
        snprintf(script->settings, sizeof script->settings,
                 "endpoint=%s rank=%zu world_size=%zu consumers=%zu timeout=10 chunk_size=%" PRId64
                 " slots=%" PRId64 " digest=%s delta=%s delta_device=%s%s%s",
                 fixture.endpoint, rank, trainers.count, self->engine_count, chunk_size,
                 1 + draw_below(3), digests ? "true" : "false", self->deltas ? "true" : "false",
                 self->seed % 2 ? "cuda" : "cpu", self->terms.narrowed ? " dtype=" : "",
                 self->terms.narrowed ? wsync_dtype_name(self->terms.narrowed) : "");
    }
}

static void draw_wants(trial *self, size_t index) {
    child_process_script *script = &fixture.engines[index]->script;
    draw_terms terms = self->terms;
    terms.casts = draw_one_in(3);
    terms.selects = draw_one_in(4);
    script->patterns[0] = terms.selects ? DRAW_SELECTION : NULL;
    script->out = draw_one_in(2) ? OUT_APPLY : (way_out)draw_below(WAYS_OUT);
    script->poisons_first = draw_one_in(3);
    script->bind_flags = WSYNC_ALLOW_UNEXPECTED;
    bool applies = script->out == OUT_APPLY || script->out == OUT_BEGIN_APPLY_COMMIT;
    self->wanted[index] =
        applies ? draw_destinations(script->items, terms) : draw_load(script->items, terms);
}

static void draw_engine(trial *self, size_t index, bool in_replica) {
    child_process *engine = fixture.engines[index];
    bool all_on_gpus = true;
    for (size_t rank = 0; rank < trainers.count; rank++) {
        all_on_gpus = all_on_gpus && trainers.ranks[rank]->script.device != WSYNC_CPU;
    }
    engine->script.device = self->has_gpus && !draw_one_in(5) ? WSYNC_CUDA(0) : WSYNC_CPU;
    static const char *const transports[] = {"auto", "shm", "tcp", "auto", "cuda-ipc"};
    bool can_map = all_on_gpus && engine->script.device != WSYNC_CPU;
    self->transports[index] = transports[draw_below(can_map ? 5 : 3)];
    char place[64] = "";
    if (in_replica) {
        snprintf(place, sizeof place, "replica=one rank=%zu world_size=%zu", index,
                 self->engine_count);
    }
    bool verifies = draw_one_in(2);
    snprintf(engine->script.settings, sizeof engine->script.settings,
             "endpoint=%s name=%s timeout=10 cast=true transport=%s verify=%s digest=%s %s",
             fixture.endpoint, engine->name, self->transports[index], verifies ? "true" : "false",
             draw_one_in(2) ? "true" : "false", place);
    draw_wants(self, index);
}

static void sync_and_count(const trial *self, int64_t version) {
    sharded_job_set_version(version);
    everyone(self, trainer_publish, engine_receive);
    sharded_job_expect_one_report();
    for (size_t i = 0; i < self->engine_count; i++) {
        const child_process *engine = fixture.engines[i];
        const consumer_entry *entry = fixture_entry(engine);
        ck_assert(engine->seen.state == WSYNC_READY && engine->seen.held == version);
        bool may_be_delta = self->deltas && strcmp(entry->transport, "tcp") == 0;
        delta_updates += may_be_delta && entry->bytes < self->wanted[i] / 2;
        ck_assert_msg(!self->lists || ((may_be_delta || entry->bytes >= self->wanted[i]) &&
                                       entry->bytes <= self->wanted[i] * 102 / 100),
                      "seed %" PRIu64 ": %s wants %" PRIu64 " bytes, and got %" PRIu64 " over %s",
                      self->seed, engine->name, self->wanted[i], entry->bytes, entry->transport);
        ck_assert(strcmp(self->transports[i], "auto") == 0 ||
                  strcmp(self->transports[i], entry->transport) == 0);
    }
}

static void run_trial(uint64_t seed, size_t most, bool has_gpus) {
    draw_seed(seed);
    trial self = {.seed = seed, .has_gpus = has_gpus, .deltas = seed % 3 == 0};
    trainers.count = 1 + (size_t)draw_below((int64_t)most);
    self.engine_count = 1 + (size_t)draw_below((int64_t)most);
    draw_model();
    catalog_drift(fixture.items, self.deltas ? 20 : 0);
    draw_ranks(&self);
    bool in_replica = draw_one_in(3);
    for (size_t i = 0; i < self.engine_count; i++) {
        draw_engine(&self, i, in_replica);
    }
    everyone(&self, trainer_open, engine_open);
    sync_and_count(&self, 1);
    sync_and_count(&self, 2);
    if (draw_one_in(5)) {
        everyone(&self, child_process_release, child_process_release);
    }
    if (self.terms.keeps_ties && draw_one_in(4)) {
        child_process_script *script = &trainers.ranks[draw_below((int64_t)trainers.count)]->script;
        script->in = script->in == IN_VIEWS ? IN_REGISTER : IN_VIEWS;
    }
    if (draw_one_in(3)) {
        draw_wants(&self, 0);
        fixture_do(fixture.engines[0], engine_remake_tensors);
    }
    if (trainers.count > 1 && draw_one_in(3)) {
        sharded_job_do(trainer_unregister);
        draw_holdings(false);
        for (size_t i = 0; i < self.engine_count; i++) {
            draw_wants(&self, i);
        }
        everyone(&self, trainer_remake_tensors, engine_remake_tensors);
    }
    sync_and_count(&self, 1);
    everyone(&self, child_process_close_handle, child_process_close_handle);
    everyone(&self, child_process_close, child_process_close);
}

/* The same processes play every case, since a real GPU takes long to start. */
START_TEST(engines_hold_exactly_their_shards_and_receive_no_more) {
    fixture_open(_i);
    size_t most = fixture.is_real ? 3 : MOST_RANKS;
    sharded_job_cast_ranks(most, "");
    for (size_t i = 0; i < most; i++) {
        sharded_job_cast_engine("");
    }
    uint64_t first = suite_number("TEST_SEED", 1 + 1000 * (uint64_t)_i);
    uint64_t cases = suite_number("TEST_RUNS", fixture.is_real ? 16 : 50);
    for (uint64_t seed = first; seed < first + cases; seed++) {
        run_trial(seed, most, fixture.taken != HOST_TO_HOST);
    }
    ck_assert(delta_updates > 0 || cases < 60);
    trainers.count = most;
}
END_TEST

void add_tests(Suite *suite) {
    const TTest *test = engines_hold_exactly_their_shards_and_receive_no_more;
    TCase *cases[] = {sharded_job_case(suite, "host"), sharded_job_case(suite, "fake-gpu"),
                      sharded_job_gpu_case(suite, "gpu")};
    const int paths[] = {HOST_TO_HOST, GPU_DIRECT, REAL_GPU + GPU_DIRECT};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tcase_set_timeout(cases[i], 400 + (double)suite_number("TEST_RUNS", 0));
        tcase_add_loop_test(cases[i], test, paths[i], paths[i] + 1);
    }
}
