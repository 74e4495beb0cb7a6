"""weightsync relay, as a process that is signalled, killed and damaged."""

import signal
from pathlib import Path

import pytest
from program import assert_holds, await_status, weights
from safetensors.torch import load_file, save_file

import weightsync


@pytest.fixture
def site(endpoint):
    return endpoint + "-site"


@pytest.fixture
def start_relay(start, endpoint, site):
    return lambda *flags: start("relay", "--from", endpoint, "--endpoint", site, *flags)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_after_the_trainer_has_gone_until_a_signal(
    start, start_relay, site, model, output, number
):
    relay = start_relay("--json")
    start("produce", "--model", model, "--version", 4).finish()
    start("consume", "--endpoint", site, "--output", output, "--name", "late").finish()
    assert_holds(output, load_file(model))
    result = relay.next_result()
    assert (result["version"], [row["name"] for row in result["committed"]]) == (4, ["late"])
    relay.process.send_signal(number)
    relay.finish()


def test_a_killed_relay_holds_up_nobody_else_and_its_workers_catch_up(start_relay, endpoint, site):
    relay = start_relay()
    targets = weights(0), weights(0)
    with (
        weightsync.Producer(endpoint) as trainer,
        weightsync.Consumer(endpoint) as near,
        weightsync.Consumer(site) as far,
    ):
        trainer.publish(weights(1), version=1, wait=False)
        near.poll(20).apply(targets[0])
        far.poll(20).apply(targets[1])
        relay.process.kill()
        relay.process.wait()
        delivery = trainer.publish(weights(2), version=2, wait=False)
        near.poll(20).apply(targets[0])
        assert (len(delivery.wait().committed), far.poll(0), far.version) == (1, None, 1)
        start_relay()
        far.poll(20).apply(targets[1])
        assert far.version == 2
        assert all(targets[1][name].equal(tensor) for name, tensor in weights(2).items())


def damage(process, pattern):
    """Flips a bit wherever the private memory of this test's child has the pattern."""
    found = 0
    with Path(f"/proc/{process.pid}/mem").open("r+b", buffering=0) as memory:
        for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
            begin, end = (int(address, 16) for address in line.split()[0].split("-"))
            if line.split()[1] == "rw-p" and end - begin < 1 << 28:
                memory.seek(begin)
                if (at := memory.read(end - begin).find(pattern)) >= 0:
                    memory.seek(begin + at)
                    found += memory.write(bytes([pattern[0] ^ 1]))
    return found


@pytest.mark.parametrize("rows", [1000, 500], ids=["whole", "shard"])
def test_damaged_memory_is_never_committed_and_is_fetched_again(start_relay, endpoint, site, rows):
    relay = start_relay()
    sent = {"table": weights(1)["table"]}
    held = weights(0)["table"][:rows]
    target = {"table": weightsync.Shard(held, (1000,), (0,)) if rows < 1000 else held}
    with weightsync.Producer(endpoint) as trainer:
        trainer.publish(sent, version=1, wait=False).wait()
        assert damage(relay.process, sent["table"][100:108].numpy().tobytes()) > 0
        with weightsync.Consumer(site) as consumer:
            with pytest.raises(weightsync.AbortedError, match="trainer's bytes of table"):
                consumer.poll(20).apply(target)
            assert consumer.dirty
            consumer.poll(20).apply(target)
            assert held.equal(sent["table"][:rows])
    relay.await_log("version 1 is no longer served")


def test_a_relay_that_is_its_own_upstream_under_another_name_exits(start, tmp_path):
    relay = start("relay", "--from", f"ipc://{tmp_path}/s", "--endpoint", "ipc://s")
    assert "leads back to this relay" in relay.failure(2)


def test_it_says_so_while_its_producer_is_absent(start, start_relay, endpoint, model):
    absent = f"no producer has answered on endpoint {endpoint} for 1 s"
    relay = start_relay("--timeout", 1).await_log(absent)
    start("produce", "--model", model).finish()
    relay.await_log(absent, after="reached the producer")


@pytest.mark.parametrize(
    ("flag", "side"), [("--transport", "send"), ("--from-transport", "receive")]
)
def test_a_transport_that_needs_a_gpu_is_refused_at_the_start(start_relay, flag, side):
    assert f"cannot {side} over nccl" in start_relay(flag, "nccl").failure(2)


def test_it_follows_a_trainer_that_restarts_with_another_model(
    start, start_relay, site, output, tmp_path
):
    start_relay()
    consumer = start("consume", "--endpoint", site, "--output", output, "--updates", 0, "--json")
    renamed = {f"other.{name}": tensor for name, tensor in weights(3, 400).items()}
    for version, sent in [(9, weights(1)), (3, weights(2, 400)), (3, renamed), (3, weights(4))]:
        save_file(sent, tmp_path / "sent.safetensors")
        start("produce", "--model", tmp_path / "sent.safetensors", "--version", version).finish()
        assert consumer.next_result()["version"] == version
        assert_holds(output, sent)


def test_the_trainers_status_lists_each_consumer_behind_a_relay_once(
    start, start_relay, endpoint, site
):
    def await_far(**facts):
        return await_status(start, lambda seen: facts.items() <= seen.get("far/0", {}).items())[0]

    relay = start_relay("--name", "first")
    with weightsync.Producer(endpoint) as trainer, weightsync.Consumer(site, name="far/0") as far:
        trainer.publish(weights(1), version=5)
        await_far(relay="first", state="empty", lag_versions=1)
        far.poll(20).apply(weights(0))
        await_far(version=5, lag_versions=0, paused=False)
        trainer._mark_paused("far", True)
        trainer.publish(weights(2), version=6)
        await_far(version=5, lag_versions=1, paused=True)
        head, _, _, row = start("status").finish().output.splitlines()
        assert head.endswith("1 consumers (1 required), and 1 behind relays")
        assert row.split()[:6] == ["far/0", "paused", "5", "via", "first", "1"]

        relay.process.kill()
        await_far(connection="lost", lag_versions=1)
        start_relay("--name", "second")
        status = await_far(connection="connected", relay="second", lag_versions=1)
        assert [each["name"] for each in status["consumers"]] == ["first", "second", "far/0"]
