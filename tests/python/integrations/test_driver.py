"""The driver, against HTTP servers that wrap real consumers."""

import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import weightsync
from engine_server import PATIENCE, Client, Server, weights_for
from weightsync.integrations import Deadlines, Driver, EngineError
from weightsync.integrations._driver.workers import connected, watch
from weightsync.integrations.vllm import Vllm

STEPS = ["connect", "pause", "transfer", "finish", "reset_cache", "set_version", "resume"]
SETTINGS = Path(__file__).parents[3] / "docs/reference/settings.md"


@pytest.fixture
def servers():
    both = Server("good", workers=2), Server("other", workers=2)
    yield both
    for server in both:
        server.stop()


@pytest.fixture
def driver(servers, endpoint):
    with Driver([server.engine for server in servers], endpoint) as opened:
        yield opened


def refuse(handler):
    raise RuntimeError("out of order")


def update(driver, version):
    return driver.update(weights_for(version), version=version)


def failure_of(driver, version):
    with pytest.raises(EngineError) as caught:
        update(driver, version)
    return caught.value


def assert_serves(server, version):
    assert (server.is_paused, server.version) == (False, version)
    assert server.holds(version)


def test_engines_go_through_the_steps_in_order_and_connect_once(servers, driver):
    update(driver, 1)
    report = update(driver, 2)
    for server in servers:
        assert server.steps == STEPS + STEPS[1:]
        assert_serves(server, 2)
    assert (report.version, report.failed, len(report.transfer.committed)) == (2, [], 4)
    assert [engine.name for engine in report.updated] == ["good", "other"]
    for engine in report.updated:
        assert list(engine.seconds) == STEPS[1:]
        assert engine.pause_seconds >= sum(engine.seconds.values()) > 0
    assert report.stall_seconds >= report.transfer.seconds


@pytest.mark.parametrize("step", STEPS)
def test_engines_take_each_step_side_by_side(servers, driver, step):
    both = threading.Barrier(2)
    for server in servers:
        server.before[step] = lambda _: both.wait(20)
    assert len(update(driver, 1).updated) == 2


def test_nothing_is_offered_until_every_engine_has_paused(servers, driver):
    good, slow = servers
    seen = []
    slow.before["pause"] = lambda _: seen.extend([good.consumers[0].poll(0.5), *good.steps])
    update(driver, 1)
    assert seen == [None, "connect", "pause"]


@pytest.mark.parametrize("step", STEPS)
def test_an_engine_that_fails_is_named_and_left_and_later_catches_up(servers, driver, step):
    good, bad = servers
    bad.before[step] = refuse
    error = failure_of(driver, 1)
    assert f"1 of 2 engines took version 1; engine other failed at {step}: " in str(error)
    assert f'POST /{step} gave 500: "out of order"' in str(error)
    assert [(each.name, each.step) for each in error.engines.failed] == [("other", step)]
    assert bad.steps == STEPS[: STEPS.index(step) + 1]
    assert bad.is_paused == (step not in ("connect", "pause"))
    assert not any(consumer.dirty for consumer in bad.consumers)
    assert_serves(good, 1)

    bad.before.clear()
    update(driver, 2)
    assert_serves(bad, 2)
    assert good.steps.count("connect") == 1


@pytest.mark.parametrize("step", [step for step in STEPS if step != "transfer"])
def test_a_step_that_hangs_ends_at_its_deadline(servers, driver, step):
    good, bad = servers
    bad.before[step] = bad.hang
    driver.deadlines = Deadlines(**{step: 4})
    (failed,) = failure_of(driver, 1).engines.failed
    assert (failed.name, failed.step) == ("other", step)
    assert "within 4 s" in failed.reason
    assert_serves(good, 1)


def test_an_engine_that_hangs_before_it_accepts_is_left_at_accept_timeout(servers, endpoint):
    good, bad = servers
    bad.before["transfer"] = bad.hang
    with Driver([good.engine, bad.engine], endpoint, accept_timeout=8) as driver:
        assert "other/0: it was busy, and did not accept" in str(failure_of(driver, 1))
    assert_serves(good, 1)


@pytest.mark.parametrize("how", ["pause", "transfer", "death", "freeze"])
def test_an_engine_that_has_failed_is_not_waited_for(servers, endpoint, how):
    good, bad = servers

    def die(handler):
        bad.disconnect()
        (refuse if how == "death" else bad.hang)(handler)

    bad.before = {how: refuse} if how in STEPS else {"transfer": die}
    with Driver([good.engine, bad.engine], endpoint, accept_timeout="1h") as driver:
        (failed,) = failure_of(driver, 1).engines.failed
        assert failed.name == "other"
        assert "too late" not in failed.reason
        assert_serves(good, 1)
        bad.released.set()
        bad.before.clear()
        report = update(driver, 2)
    assert report.transfer.busy + report.transfer.failed == []
    assert_serves(bad, 2)


def test_workers_that_accept_after_their_request_failed_push_out_no_engine(servers, endpoint):
    late, bad = servers

    def lose_the_answer(handler):
        for rank in range(2):
            threading.Thread(target=bad.receive, args=(rank,)).start()
        refuse(handler)

    bad.before["transfer"] = lose_the_answer
    bad.hides_errors = True
    late.before["transfer"] = lambda _: late.released.wait(4)
    with Driver([late.engine, bad.engine], endpoint, required=1) as driver:
        assert [each.name for each in update(driver, 1).failed] == ["other"]
    assert_serves(late, 1)


def test_an_engine_that_dies_in_a_partial_update_is_not_waited_for(servers, endpoint):
    good, bad = servers
    with Driver([good.engine, bad.engine], endpoint, accept_timeout="1h", required=1) as driver:
        update(driver, 1)
        bad.before["transfer"] = lambda _: bad.disconnect()
        report = driver.update(weights_for(2), version=2, partial=True)
        assert [each.name for each in report.failed] == ["other"]
        bad.before.clear()
        (failed,) = driver.update(weights_for(3), version=3, partial=True).failed
    assert "it needs a full update" in failed.reason
    assert_serves(good, 3)


@pytest.mark.parametrize(
    ("source", "expected"),
    [("argument", "3min"), ("variable", "3min"), ("file", "3min"), ("timeout", "1min")],
)
def test_the_drivers_accept_timeout_yields_to_the_users(
    servers, endpoint, source, expected, tmp_path, monkeypatch
):
    (tmp_path / "run.yaml").write_text("producer: {accept_timeout: 180}")
    options = {
        "argument": {"accept_timeout": 180},
        "file": {"config": tmp_path / "run.yaml"},
        "timeout": {"timeout": 180},
    }
    if source == "variable":
        monkeypatch.setenv("WEIGHTSYNC_ACCEPT_TIMEOUT", "180")
    with Driver([servers[0].engine], endpoint, **options.get(source, {})) as driver:
        driver.connect()
        for handle in (driver.producer, *servers[0].consumers):
            assert handle.setting("accept_timeout") == expected


def test_workers_may_read_a_file_that_the_trainer_lacks(servers, endpoint, tmp_path):
    file = tmp_path / "workers.yaml"
    with Driver([servers[0].engine], endpoint, engine_settings={"config": file}) as driver:
        file.write_text("stripes: 3")
        driver.connect()
    assert servers[0].consumers[0].setting("stripes") == "3"


def test_an_engine_that_is_slow_to_accept_is_waited_for_beyond_the_grace(servers, endpoint):
    slow = servers[1]
    slow.before["transfer"] = lambda _: slow.released.wait(2)
    with Driver([server.engine for server in servers], endpoint, accept_grace=0) as driver:
        report = update(driver, 1)
    assert (len(report.updated), report.transfer.failed) == (2, [])


def test_an_engine_that_was_restarted_is_connected_again_and_misses_nothing(servers, driver):
    good, restarted = servers
    update(driver, 1)
    restarted.disconnect()
    watch(driver.producer, PATIENCE, lambda status: not connected(status, "other"))
    update(driver, 2)
    assert (good.steps.count("connect"), restarted.steps.count("connect")) == (1, 2)
    assert_serves(restarted, 2)


def test_an_answer_that_trickles_in_does_not_outlast_the_deadline(servers, driver):
    def trickle(handler):
        while not servers[1].released.wait(0.05):
            handler.wfile.write(b"H")

    servers[1].before["finish"] = trickle
    driver.deadlines = Deadlines(finish=3)
    assert "other failed at finish: it did not finish within 3 s" in str(failure_of(driver, 1))


def test_an_engine_resumes_while_another_is_still_finishing(servers, driver):
    good, slow = servers
    resumed = threading.Event()
    good.before["resume"] = lambda _: resumed.set()
    slow.before["finish"] = lambda handler: resumed.wait(20) or refuse(handler)
    assert len(update(driver, 1).updated) == 2


@pytest.mark.parametrize("step", ["pause", "finish", "reset_cache", "set_version", "resume"])
def test_a_step_can_be_turned_off(servers, driver, step):
    driver.deadlines = Deadlines(**{step: None})
    update(driver, 1)
    assert servers[0].steps == [other for other in STEPS if other != step]
    assert servers[0].holds(1)


def test_engines_that_connect_and_poll_by_themselves_need_neither_step(servers, endpoint):
    server = servers[0]
    server.connect({"name": "good", "endpoint": endpoint})
    off = Deadlines(connect=None, transfer=None)
    with Driver([server.engine], endpoint, deadlines=off) as driver, ThreadPoolExecutor() as pool:
        pool.map(server.receive, range(2))
        update(driver, 1)
    assert server.steps == ["pause", *STEPS[3:]]
    assert_serves(server, 1)


def test_a_worker_that_connects_by_itself_a_little_later_is_waited_for(servers, endpoint):
    server = servers[0]

    def serve(rank):
        time.sleep(0.3 * rank)
        with weightsync.Consumer(endpoint, name=f"good/{rank}") as consumer:
            consumer.poll(PATIENCE).apply(server.weights[rank])

    off = Deadlines(connect=None, transfer=None)
    with Driver([server.engine], endpoint, deadlines=off) as driver, ThreadPoolExecutor() as pool:
        pool.map(serve, range(2))
        update(driver, 1)
    assert server.holds(1)


def test_an_engine_that_connects_by_itself_stays_paused_if_any_worker_fails(servers, endpoint):
    server = servers[0]
    server.hides_errors = True
    server.weights[1]["b"] = numpy.zeros(8, dtype=numpy.int64)

    def open_replicas_of_one(_):
        server.consumers = [weightsync.Consumer(endpoint, name=f"good/{n}") for n in range(2)]

    server.before["pause"] = open_replicas_of_one
    options = {"deadlines": Deadlines(connect=None), "accept_grace": PATIENCE}
    with Driver([server.engine], endpoint, **options) as driver:
        driver.pause()
        watch(driver.producer, PATIENCE, lambda status: len(connected(status, "good")) == 2)
        driver.transfer(weights_for(1), version=1)
        with pytest.raises(EngineError, match="good/1: "):
            driver.resume()
    assert server.is_paused


def test_a_failure_that_only_the_producer_hears_of_keeps_the_engine_paused(servers, driver):
    good, bad = servers
    bad.hides_errors = True
    bad.weights[1]["b"] = numpy.zeros(8, dtype=numpy.int64)
    (failed,) = failure_of(driver, 1).engines.failed
    assert "0 of its 2 workers committed" in failed.reason
    assert "other/1: " in failed.reason
    assert bad.is_paused
    assert_serves(good, 1)


def test_a_rank_that_never_polls_leaves_its_replica_clean(servers, endpoint):
    good, bad = servers
    with Driver([good.engine, bad.engine], endpoint, accept_timeout=8) as driver:
        update(driver, 1)
        bad.idle_ranks = (1,)
        assert "rank 1 of replica other did not accept" in str(failure_of(driver, 2))
    assert [consumer.version for consumer in bad.consumers] == [1, 1]
    assert bad.holds(1)
    assert_serves(good, 2)


def test_a_dead_engine_is_not_waited_for_and_need_not_be_required(servers, endpoint, caplog):
    good, dead = servers
    with Driver([good.engine, dead.engine], endpoint, required=1, accept_timeout="1h") as driver:
        update(driver, 1)
        dead.stop()
        report = update(driver, 2)
    assert [each.name for each in report.failed] == ["other"]
    assert re.search(r"engine other failed at (\w+): POST /\1 got no answer", caplog.text)
    assert_serves(good, 2)


@pytest.mark.parametrize("step", ["connect", "pause", "transfer"])
def test_an_update_that_no_engine_takes_ends_and_still_runs_its_iterator(servers, driver, step):
    for server in servers:
        server.before[step] = refuse
    weights = iter(weights_for(1).items())
    with pytest.raises(EngineError, match="0 of 2 engines took version 1"):
        driver.update(weights, version=1)
    assert next(weights, None) is None
    for server in servers:
        server.before.clear()
    assert len(update(driver, 2).updated) == 2


def test_a_cancelled_update_is_raised_even_if_no_engine_is_required(servers, endpoint):
    server = servers[0]
    with Driver([server.engine], endpoint, required=0) as driver:
        server.idle_ranks = (0, 1)
        server.before["transfer"] = lambda _: driver.producer.cancel()
        with pytest.raises(weightsync.CancelledError):
            update(driver, 1)
    assert server.is_paused


def test_workers_that_cannot_reach_the_endpoint_are_found_before_any_pause(servers, endpoint):
    elsewhere = {"endpoint": f"{endpoint}-not"}
    options = {"engine_settings": elsewhere, "deadlines": Deadlines(connect=5)}
    with (
        Driver([servers[0].engine], endpoint, **options) as driver,
        pytest.raises(EngineError, match=f"0 of its 2 workers reached endpoint {endpoint}-not"),
    ):
        driver.connect()
    assert servers[0].steps == ["connect"]


def test_engines_learn_a_tcp_port_and_can_be_added_between_updates(servers, tmp_path):
    key = tmp_path / "key"
    subprocess.run([sys.executable, "-m", "weightsync", "keygen", key], check=True)
    options = {"key_file": key, "engine_settings": {"transport": "tcp"}}
    with Driver([servers[0].engine], "tcp://127.0.0.1:0", **options) as driver:
        update(driver, 1)
        driver.engines.append(servers[1].engine)
        report = update(driver, 2)
    assert [each.transport for each in report.transfer.committed] == ["tcp"] * 4
    assert_serves(servers[1], 2)


def test_only_rank_0_of_a_trainer_drives_and_all_ranks_fail_together(servers, endpoint):
    engines = [server.engine for server in servers]
    options = {"world_size": 2}

    def publish(rank, version):
        weights = {"ab"[rank]: weights_for(version)["ab"[rank]]}
        return ranks[rank].update(weights, version=version)

    with (
        Driver(engines, endpoint, rank=0, **options) as first,
        Driver(engines, endpoint, rank=1, **options) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        ranks = first, second
        for server in servers:
            server.before["pause"] = refuse
        for call in [pool.submit(publish, rank, 1) for rank in range(2)]:
            assert isinstance(call.exception(PATIENCE), weightsync.Error)
        for server in servers:
            server.before.clear()
        reports = list(pool.map(publish, range(2), [2, 2]))
        assert [rank.producer.setting("accept_timeout") for rank in ranks] == ["1min", "10min"]
    assert [len(report.updated) for report in reports] == [2, 0]
    assert [len(report.transfer.committed) for report in reports] == [4, 4]
    for server in servers:
        assert server.steps == STEPS[:2] + STEPS
        assert_serves(server, 2)


@pytest.mark.parametrize("step", ["pause", "transfer"])
def test_one_failed_engine_fails_no_rank_of_a_trainer_that_requires_none(servers, endpoint, step):
    good, bad = servers
    bad.before[step] = refuse
    options = {"world_size": 2, "required": 0}

    def publish(rank):
        with Driver([good.engine, bad.engine], endpoint, rank=rank, **options) as driver:
            report = driver.update({"ab"[rank]: weights_for(1)["ab"[rank]]}, version=1)
            both.wait(PATIENCE)
        return report

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(publish, range(2)))
    assert [[each.name for each in report.failed] for report in reports] == [["other"], []]
    assert_serves(good, 1)


def test_too_few_engines_are_refused_with_the_reason(servers, endpoint):
    with Driver([], endpoint) as driver, pytest.raises(weightsync.InvalidError, match="no engines"):
        update(driver, 1)
    with Driver([], endpoint, required=0) as driver:
        assert update(driver, 1).updated == []
    with Driver([servers[0].engine], endpoint, required=2) as driver:
        assert "1 of 1 engines took version 1, but 2 are required" in str(failure_of(driver, 1))


def test_settings_that_only_workers_read_are_not_dropped():
    keys = re.findall(r"^\| `(\w+)` \|[^|]*\| C \|", SETTINGS.read_text(), re.MULTILINE)
    assert "verify" in keys
    for key in set(keys) - {"name", "replica"}:
        with pytest.raises(weightsync.SettingsError, match=f"{key}; put it in engine_settings"):
            Driver([], **{key: "auto"})


@pytest.mark.parametrize("options", [{"version": 1.5}, {"partal": True}, {"consumers": 2}])
def test_an_update_that_cannot_work_pauses_nothing(servers, driver, options):
    with pytest.raises(weightsync.InvalidError):
        driver.update(weights_for(1), **{"version": 1} | options)
    assert servers[0].steps == []


def test_the_phases_can_be_called_apart_but_only_in_order(servers, driver):
    with pytest.raises(weightsync.InvalidError, match="after each pause"):
        driver.transfer(weights_for(1), version=1)
    with pytest.raises(weightsync.InvalidError, match="after each pause"):
        driver.resume()
    driver.pause()
    driver.transfer(weights_for(1), version=1)
    assert servers[0].is_paused
    driver.resume()
    assert_serves(servers[0], 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Client("127.0.0.1:8000"), "is like http://HOST:PORT"),
        (lambda: Client("http://127.0.0.1:port"), "is like http://HOST:PORT"),
        (lambda: Client("http://me:secret@127.0.0.1"), "in headers="),
        (lambda: Client("http://127.0.0.1", name="n" * 201), "at most 200 bytes"),
        (lambda: Deadlines(pause=0), "deadline of pause"),
        (lambda: Deadlines(pause=float("nan")), "deadline of pause"),
        (lambda: Client("http://127.0.0.1/a b"), "is like http://HOST:PORT"),
        (lambda: Client(8000), "is a str, not a int"),
        (lambda: Client("http://127.0.0.1", name="a\nb"), "printable text"),
        (lambda: Client("http://127.0.0.1", name=1), "printable text"),
        (lambda: Driver(Client("http://127.0.0.1")), "must be a list"),
        (lambda: Driver([], deadlines={"pause": 1}), "must be a Deadlines"),
        (lambda: Driver(["http://127.0.0.1"]), "expected an Engine"),
        (lambda: Driver([Client("http://127.0.0.1")] * 2), "two engines are called"),
        (lambda: Driver([], consumers=2), "set required instead"),
        (lambda: Driver([], engine_settings="verify"), "must be a mapping"),
        (lambda: Driver([], required=-1), "required must be"),
        (lambda: Driver([], max_paused=0), "max_paused must be"),
        (lambda: Vllm("http://127.0.0.1", pause_mode="drain"), "abort, wait or keep"),
        (lambda: Vllm("http://127.0.0.1", workers=0), "workers must be"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(weightsync.InvalidError, match=message):
        make()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stripes": "many"}, "stripes must be"),
        ({"strpes": 2}, "did you mean stripes"),
        ({"replica": "r"}, "each worker gets its own replica"),
    ],
)
def test_bad_settings_for_the_workers_never_reach_an_engine(settings, message):
    with pytest.raises(weightsync.SettingsError, match=message):
        Driver([], engine_settings=settings)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Client("http://me:s3cret@127.0.0.1:port"),
        lambda: Client("http://127.0.0.1?key=s3cret"),
        lambda: Client("http://127.0.0.1", headers={"Authorization": "Bearer s3cret\n"}),
        lambda: Client("http://127.0.0.1", headers={"Authorization: Bearer s3cret": ""}),
        lambda: Client("http://127.0.0.1", headers="Bearer s3cret"),
        lambda: Driver(["http://me:s3cret@127.0.0.1"]),
    ],
)
def test_a_refusal_quotes_no_secret(make):
    with pytest.raises(weightsync.InvalidError) as caught:
        make()
    assert "s3cret" not in str(caught.value)
