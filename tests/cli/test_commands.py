"""Usage, settings, and the commands that need no checkpoint."""

import glob
import json

import pytest
import torch
from program import PROGRAM, ROOT, assert_holds, weights


def test_help_lists_the_commands_and_their_settings(start):
    listed = start("--help").finish().output
    assert all(name in listed for name in ("produce", "consume", "doctor", "config", "bench sync"))
    assert "--chunk-size" in start("produce", "--help").finish().output


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["prodce"], 'did you mean "produce"'),
        (["produce"], "--model"),
        (["produce", "--model", "x", "--chunk-sise", "1"], "--chunk-size"),
        (["produce", "--model", "x", "--slots", "many"], "many"),
        (["config", "--slot", "3"], "unknown flag --slot; did you mean --slots?"),
        (["config", "--de=1"], "unknown flag --de;"),
        (["config", "-json"], "unknown flag -json; did you mean --json?"),
        (["config", "--slots"], "--slots needs a value: --slots N"),
        (["config", "--name", "--json"], "--name needs a value: --name NAME"),
        (["config", "--json=yes"], "--json takes no value"),
        (["config", "--json", "yes"], 'unexpected argument "yes"'),
        (["keygen", "-"], "unknown flag -;"),
        (["keygen", "one", "--", "--two"], 'unexpected argument "--two"'),
        (["consume", "--output", "x", "--updates", "-1"], "--updates"),
        (["config", "--config", "absent.yaml"], "absent.yaml"),
        (["bench", "sync", "--model", "gpt-9"], "qwen3-8b"),
        (["bench", "sync", "--producer-dtype", "fp16"], "bfloat16 or float32"),
        (["bench", "collectives", "--collective", "scatter"], "all_reduce or all_gather"),
        (["bench", "collectives", "--device", "cpu", "--algorithm", "nccl"], "needs a GPU"),
        (["config", "--role", "weightsync"], "producer or consumer"),
    ],
)
def test_bad_usage_exits_with_2(start, arguments, text):
    assert text in start(*arguments).failure(code=2)


def test_a_flag_may_be_spelt_in_several_ways(start):
    flags = "--Chunk_Size=1KiB --slots 2 --slots 3 --digest false --cast --verify=on --name=--A_b"
    values = start("config", *flags.split(), "--json").finish().next_result()
    keys = ["chunk_size", "slots", "digest", "cast", "verify", "name"]
    assert [values[key] for key in keys] == [1024, 3, False, True, True, "--A_b"]
    assert "--chunk-size" in start("produce", "-h", "--unknown").finish().output


def test_a_flag_of_the_other_side_is_not_ignored_in_silence(start, output):
    consumer = start("consume", "--output", output, "--dtype", "bf16", "--timeout", "100ms")
    warnings = [line for line in consumer.finish(code=1).log.splitlines() if "warning" in line]
    assert warnings == ["weightsync: warning: --dtype has no effect on consume"]


def test_a_bad_file_is_named_with_its_line(start, tmp_path):
    (tmp_path / "run.yaml").write_text("slots: 3\nchunk_sise: 1MiB\n")
    message = start("config", "--config", "run.yaml").failure(code=2)
    assert "run.yaml:2" in message
    assert "did you mean chunk_size" in message


def test_config_shows_each_value_and_where_it_came_from(start, tmp_path):
    (tmp_path / "run.ini").write_bytes(b"\xef\xbb\xbfChunk_Size = 512 mib ; note\r\nslots = 3\r\n")
    arguments = ["config", "--config", "run.ini", "--timeout", "500ms"]
    variables = {"WEIGHTSYNC_SLOTS": "4"}
    values = start(*arguments, "--json", variables=variables).finish().next_result()
    assert (values["chunk_size"], values["slots"], values["timeout"]) == (512 << 20, 4, 0.5)
    shown = start(*arguments, variables=variables).finish().output
    assert all(origin in shown for origin in ("run.ini:1", "WEIGHTSYNC_SLOTS", "argument"))


@pytest.mark.parametrize("role", ["producer", "consumer"])
def test_the_two_example_files_mean_the_same(start, role):
    values = [
        start("config", "--json", "--role", role, "--config", ROOT / "configs" / name).next_result()
        for name in ("weightsync.yaml", "weightsync.ini")
    ]
    assert values[0] == values[1] != start("config", "--json", "--role", role).next_result()


def test_doctor_says_what_works_and_why_the_rest_does_not(start):
    found = start("doctor", "--json").finish().next_result()
    gpus = torch.cuda.device_count()
    assert "transport = auto" not in str(found)
    rdma = found["transports"].pop("rdma")
    assert glob.glob("/dev/infiniband/uverbs*") or "no RDMA card" in rdma["reason"]
    assert {name: each["works"] for name, each in found["transports"].items()} == {
        "cuda-direct": gpus > 0,
        "cuda-ipc": gpus > 0,
        "nccl": gpus > 1,
        "shm": True,
        "tcp": True,
    }
    assert ("two ranks on one GPU" in found["transports"]["nccl"]["reason"]) == (gpus == 1)
    for each in found["transports"].values():
        assert each["bytes_per_second"] > 0 if each["works"] else each["reason"]
    assert len(found["pairs"]) == gpus * (gpus - 1)
    hidden = start("doctor", "--transport", "cuda-ipc", variables={"CUDA_VISIBLE_DEVICES": ""})
    assert "cuda-ipc, which does not work here; set transport = auto" in hidden.failure()
    assert "takes shm" in hidden.output


def test_doctor_tries_the_key_but_not_a_jobs_ranks(start):
    ranks = {"WEIGHTSYNC_RANK": "1", "WEIGHTSYNC_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    found = (
        start("doctor", "--json", "--key-file", "absent", variables=ranks).finish().next_result()
    )
    assert found["transports"]["shm"]["works"]
    assert "cannot read the key file" in found["transports"]["tcp"]["reason"]


def test_demo_verifies_every_version_on_two_consumers(start):
    lines = [json.loads(line) for line in start("demo", "--json").finish().output.splitlines()]
    assert [(each["version"], each["consumers"]) for each in lines] == [(v, 2) for v in range(1, 5)]


def test_demo_prints_a_few_lines_and_no_log(start):
    run = start("demo", "--device", "cpu").finish()
    assert (len(run.output.splitlines()), run.log) == (6, "")
    assert run.output.count("every element verified on 2 of 2") == 4


def test_a_trial_inside_a_job_takes_neither_its_ranks_nor_its_replica(start):
    job = {"WEIGHTSYNC_RANK": "1", "WEIGHTSYNC_WORLD_SIZE": "2", "WEIGHTSYNC_REPLICA": "theirs"}
    flags = ["--model", "small", "--layers", 0, "--updates", 1, "--json"]
    assert start("bench", "sync", *flags, variables=job).finish().next_result()["verified"]


def test_bench_sync_reports_its_floor_and_median(start):
    flags = ["--model", "qwen3-30b-a3b", "--layers", 1, "--width", 8, "--updates", 3, "--json"]
    result = start("bench", "sync", *flags).finish().next_result()
    assert result["tensors"] == 3 + 9 + 3 * 128
    assert result["warm"]["seconds"] == sorted(result["each_warm_seconds"])[1]
    assert result["ratio"] == pytest.approx(result["warm"]["seconds"] / result["floor_seconds"])


def test_bench_sync_times_the_stall_of_a_snapshot(start):
    flags = ["--snapshot", "--layers", 1, "--width", 8, "--updates", 1, "--json"]
    result = start("bench", "sync", "--model", "small", *flags).finish().next_result()
    stall = result["stall"]
    assert 0 < stall["seconds"] < result["warm"]["seconds"]
    assert stall["ratio"] == pytest.approx(stall["seconds"] / stall["floor_seconds"])


def test_bench_sync_runs_over_tcp(start):
    flags = ["--transport", "tcp", "--endpoint", "tcp://127.0.0.1:0", "--layers", 1, "--updates", 1]
    result = start("bench", "sync", *flags, "--json").finish().next_result()
    assert (result["transport"], result["verified"]) == ("tcp", True)


def test_bench_sync_sends_each_rank_of_a_replica_only_its_part(start):
    flags = ["--producers", 3, "--consumers", 2, "--tensor-parallel", "--layers", 1, "--updates", 1]
    result = start("bench", "sync", *flags, "--json").finish().next_result()
    assert (result["producers"], result["consumers"]) == (3, 2)
    assert 0.5 <= result["most_received_bytes"] / result["bytes"] < 0.501


def test_bench_sync_reports_the_pause_of_an_atomic_consumer(start):
    flags = ["--layers", 1, "--updates", 2, "--consumers", 2, "--apply", "atomic", "--json"]
    result = start("bench", "sync", "--model", "small", *flags).finish().next_result()
    pause = result["pause"]
    assert pause["first_seconds"] > 0
    assert pause["ratio"] == pytest.approx(pause["seconds"] / result["floor_seconds"])


def test_bench_collectives_takes_the_words_of_the_settings(start):
    flags = ["--device", "cpu", "--world-size", 3, "--dtype", "BF16", "--collective", "all-gather"]
    result = start("bench", "collectives", *flags, "--elements", 9, "--json").finish().next_result()
    assert (result["world_size"], result["collective"]) == (3, "all_gather")
    assert [(row["dtype"], row["elements"]) for row in result["results"]] == [("bfloat16", 9)]


def test_an_atomic_consumer_is_reported_as_staged_and_writes_the_same_file(start, model, tmp_path):
    consumers = [
        start("consume", "--output", mode, "--name", mode, "--apply", mode)
        for mode in ("in-place", "atomic")
    ]
    report = start("produce", "--model", model, "--consumers", 2, "--json").finish().next_result()
    names = [[each["name"] for each in report[key]] for key in ("committed", "staged", "failed")]
    assert names == [["in-place"], ["atomic"], []]
    for consumer in consumers:
        consumer.finish()
    assert (tmp_path / "atomic").read_bytes() == (tmp_path / "in-place").read_bytes()


def test_a_consumers_name_stays_text(start, model, output):
    name = 'a"b\n\x1b[2J%s'
    for flags in ([], ["--json"]):
        start("consume", "--output", output, "--name", name)
        producer = start("produce", "--model", model, *flags).finish()
        assert "\x1b" not in producer.output + producer.log
    assert producer.next_result()["committed"][0]["name"] == name


def test_a_tcp_endpoint_admits_only_the_holder_of_its_key(start, model, output, tmp_path):
    for name in ("right", "wrong"):
        start("keygen", name).finish()
    assert (tmp_path / "right").stat().st_mode & 0o777 == 0o600
    assert "already exists" in start("keygen", "right").failure()
    listening = ["--endpoint", "tcp://127.0.0.1:0", "--key-file", "right"]
    producer = start("produce", "--model", model, *listening).await_log("\n")
    arguments = ["consume", "--output", output, "--endpoint", producer.log.split()[-1]]
    assert "authentication failed" in start(*arguments, "--key-file", "wrong").failure()
    start(*arguments, "--key-file", "right", "--transport", "tcp").finish()
    assert "uses tcp" in producer.finish().log
    assert_holds(output, weights(1))


def test_the_c_examples_work_together(start):
    examples = PROGRAM.parents[1] / "examples"
    consumer = start(program=examples / "consumer")
    assert "version 2: 32 bytes" in start(program=examples / "producer").finish().output
    assert consumer.finish().output.splitlines() == [
        "applied version 1: weight[1][2] = 105, bias[1] = -1",
        "loaded linear.weight, which starts with 200",
        "loaded linear.bias, which starts with -2",
        "holding version 2",
    ]
