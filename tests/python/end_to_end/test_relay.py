"""Relays between real producers and consumers, which are all in this process."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import pytest
import torch

import weightsync
from support import SMALL, assert_same, load_all, weights_of
from weightsync import Consumer, Producer, Relay, Shard

PATIENCE = 20
LOOPBACK = "tcp://127.0.0.1:0"
MATRIX = {"w": (torch.bfloat16, (512, 256)), "b": (torch.float32, (9,))}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def opened(pool, tmp_path, monkeypatch):
    """Opens a handle that closes with the test, and so before the pool is waited for."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ExitStack() as stack:
        yield lambda kind, *arguments, **settings: stack.enter_context(
            kind(*arguments, **{"timeout": PATIENCE} | settings)
        )


@pytest.fixture
def trainer(opened, endpoint):
    return opened(Producer, endpoint)


@pytest.fixture
def relay(opened, endpoint):
    return opened(Relay, endpoint, endpoint + "-site")


def eventually(condition):
    end = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.005)
    return found


def reports_until(relay, version, count=1):
    """The rows of the first `count` consumers to commit that version."""
    rows = []

    def are_there():
        reports = [each for each in relay.take_reports() if each.version == version]
        rows.extend(row for report in reports for row in report.committed)
        return len(rows) >= count

    eventually(are_there)
    return rows


def take(consumer, target, version):
    update = consumer.poll()
    assert update.version == version
    update.apply(target)
    return update


def test_whole_tensors_shards_and_late_joiners_cost_the_trainer_one_copy(
    opened, trainer, relay, pool
):
    whole, halves = weights_of(MATRIX, 0), [weights_of(MATRIX, 0) for _ in range(2)]
    targets = [whole] + [
        {"w": Shard(each["w"][:, :128], (512, 256), (0, 128 * rank)), "b": each["b"]}
        for rank, each in enumerate(halves)
    ]
    consumers = [opened(Consumer, relay.endpoint)] + [
        opened(Consumer, relay.endpoint, replica="pair", rank=rank, world_size=2)
        for rank in range(2)
    ]
    for version in (1, 2, 1):
        weights = weights_of(MATRIX, version)
        report = trainer.publish(weights, version=version)
        assert (len(report.staged), report.committed, report.wire_bytes) == (1, [], report.bytes)
        list(pool.map(take, consumers, targets, [version] * 3))
        assert_same(whole, weights)
        joined = torch.cat([each["w"][:, :128] for each in halves], 1)
        assert_same({"w": joined, "b": halves[1]["b"]}, weights)
        assert len(reports_until(relay, version, 3)) == 3
    trainer.close()
    assert_same(load_all(opened(Consumer, relay.endpoint).poll()), weights)
    assert relay.version == 1
    eventually(lambda: [row.version for row in relay.status()] == [1] * 4)


def test_shards_of_a_model_that_is_reread_in_several_steps_are_committed(opened, trainer, relay):
    rows = 9 << 20
    weights = {"b": torch.ones(3), "w": torch.arange(rows), "last": torch.ones(5)}
    target = {"b": torch.zeros(3), "last": torch.zeros(5)}
    tail = torch.zeros(4, dtype=torch.int64)
    trainer.publish(weights, version=1)
    take(opened(Consumer, relay.endpoint), target | {"w": Shard(tail, (rows,), (rows - 4,))}, 1)
    assert (tail.tolist(), target["last"].tolist()) == (list(range(rows - 4, rows)), [1] * 5)


def test_deltas_cross_a_chain_of_relays_with_a_key_for_each_link(opened, tmp_path):
    keys = [tmp_path / name for name in "abc"]
    for number, key in enumerate(keys, 1):
        key.write_text(f"weightsync-key-v1 {f'{number}' * 64}\n")
        key.chmod(0o600)
    link = {"transport": "tcp", "delta": True}
    trainer = last = opened(Producer, LOOPBACK, key_file=keys[0], **link)
    for above, own in pairwise(keys):
        upstream = {"key_file": above}
        last = opened(
            Relay, last.endpoint, LOOPBACK, key_file=own, upstream_settings=upstream, **link
        )
    consumer = opened(Consumer, last.endpoint, key_file=keys[2], name="far")
    weights, target = weights_of(MATRIX, 1), weights_of(MATRIX, 0)
    for version in (1, 2, 3):
        weights["w"][version] = version
        report = trainer.publish(weights, version=version)
        take(consumer, target, version)
        assert_same(target, weights)
        (row,) = reports_until(last, version)
        assert [size < report.bytes / 20 for size in (report.wire_bytes, row.bytes)] == [
            version > 1
        ] * 2
    eventually(lambda: ("far", 3) in [(row.name, row.version) for row in trainer.status()])

    with pytest.raises(weightsync.AuthError):
        opened(Relay, trainer.endpoint, LOOPBACK, key_file=keys[1]).serve_forever()


@pytest.mark.parametrize("form", [dict, lambda weights: iter(weights.items())])
def test_a_partial_update_stays_partial_only_for_those_that_can_take_it(
    opened, trainer, relay, form
):
    weights, target = weights_of(SMALL, 1), weights_of(SMALL, 0)
    consumer = opened(Consumer, relay.endpoint)
    trainer.publish(form(weights), version=1)
    take(consumer, target, 1)
    for version, name in enumerate(["steps", "layer.0.weight"], 2):
        weights[name] = weights_of(SMALL, version)[name]
        late = opened(Consumer, relay.endpoint)
        trainer.publish(form({name: weights[name]}), version=version, partial=True)
        assert take(consumer, target, version).partial
        assert_same(target, weights)
        assert_same(load_all(late.poll()), weights)
        late.close()
    trainer.publish(form(weights_of(SMALL, 4)), version=4)
    assert not take(consumer, target, 4).partial
    assert_same(target, weights_of(SMALL, 4))


def test_ties_travel_once_until_a_partial_update_splits_them(opened, trainer, relay):
    first, second, third = (weights_of(MATRIX, version)["w"] for version in (1, 2, 3))
    empty = torch.empty(0, 4)
    for version, (embed, head) in enumerate([(first, first), (second, second), (third, first)]):
        weights = {"embed": embed, "head": head, "empty": empty}
        sent = trainer.publish(weights, version=version, partial=version > 0)
        with Consumer(relay.endpoint, timeout=PATIENCE) as consumer:
            assert_same(load_all(consumer.poll()), weights)
        assert [row.bytes for row in reports_until(relay, version)] == [sent.bytes]


def test_fp8_arrives_as_it_does_directly_whatever_the_shared_file_says(opened, endpoint, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("producer: {fp8: w, dtype: float16, consumers: 2}\n")
    trainer = opened(Producer, endpoint, config=config)
    relay = opened(Relay, endpoint, endpoint + "-site", config=config)
    direct = opened(Consumer, endpoint)
    trainer.publish({"w": torch.randn(200, 300), "b": torch.randn(5)}, version=1, wait=False)
    expected = load_all(direct.poll())
    assert list(expected) == ["w", "w_scale_inv", "b"]
    assert_same(load_all(opened(Consumer, relay.endpoint).poll()), expected)


def test_the_shards_of_several_ranks_are_put_together(opened, endpoint, relay, pool):
    ranks = [opened(Producer, endpoint, rank=rank, world_size=2) for rank in range(2)]
    consumer, target = opened(Consumer, relay.endpoint, name="w"), weights_of(MATRIX, 0)

    def publish(rank, version, **options):
        weights = weights_of(MATRIX, version)
        weights["w"] = Shard(weights["w"].chunk(2, 1)[rank], (512, 256), (0, 128 * rank))
        return ranks[rank].publish(weights, version=version, **options)

    def invite(_):
        ranks[0].invite(row.id for row in ranks[0].status() if row.name == "w")

    for version, options in enumerate([{}, {"partial": True}, {"before_offer": invite}], 1):
        sent = [pool.submit(publish, rank, version, **options) for rank in range(2)]
        take(consumer, target, version)
        assert_same(target, weights_of(MATRIX, version))
        committed = [[row.name for row in each.result().committed] for each in sent]
        assert committed == [["w"] if version == 3 else []] * 2
        eventually(lambda: len(ranks[0].status()) == 2)


def test_a_trainer_that_fails_midway_harms_no_worker_and_a_new_one_is_followed(
    opened, endpoint, relay
):
    def failing():
        yield from weights_of(MATRIX, 2).items()
        raise RuntimeError("out of order")

    consumer, target = opened(Consumer, relay.endpoint), weights_of(MATRIX, 0)
    with Producer(endpoint, chunk_size="16KiB", timeout=PATIENCE) as trainer:
        trainer.publish(weights_of(MATRIX, 7), version=7)
        take(consumer, target, 7)
        with pytest.raises(RuntimeError):
            trainer.publish(failing(), version=8)
    assert opened(Consumer, relay.endpoint, apply="atomic").poll(0.2) is None
    assert (relay.version, consumer.poll(0), consumer.version) == (None, None, 7)
    opened(Producer, endpoint).publish(weights_of(MATRIX, 1), version=1)
    take(consumer, target, 1)
    assert_same(target, weights_of(MATRIX, 1))


def test_an_invitation_reaches_through_two_relays_and_no_further(opened, trainer, relay, pool):
    inner = opened(Relay, relay.endpoint, relay.endpoint + "-host")
    chosen, other = (opened(Consumer, inner.endpoint, name=name) for name in ("chosen", "other"))
    eventually(lambda: len(trainer.status()) == 4)
    loaded = pool.submit(lambda: load_all(chosen.poll()))

    def invite(_):
        trainer.invite(row.id for row in trainer.status() if row.name == "chosen")

    report = trainer.publish(weights_of(SMALL, 1), version=1, before_offer=invite)
    assert ([row.name for row in report.committed], len(report.staged)) == (["chosen"], 2)
    assert_same(loaded.result(), weights_of(SMALL, 1))
    assert other.poll(0.2) is None


def test_relays_in_a_circle_stop(opened, endpoint):
    with pytest.raises(weightsync.SettingsError, match="its own endpoint"):
        Relay(endpoint, endpoint)
    pair = [opened(Relay, endpoint + a, endpoint + b) for a, b in ("ab", "ba")]
    with pytest.raises(weightsync.SettingsError, match="leads back to this relay"):
        eventually(lambda: [each.version for each in pair] == "never")


@pytest.mark.parametrize("setting", [{"dtype": "float16"}, {"digest": False}, {"consumers": 2}])
def test_a_setting_that_a_relay_cannot_follow_is_refused(endpoint, setting):
    with pytest.raises(weightsync.SettingsError, match=f"leave out {min(setting)}"):
        Relay(endpoint, endpoint + "-site", **setting)


def test_serving_ends_with_ctrl_c_or_a_close(relay, ctrl_c, pool):
    ctrl_c(0.05)
    with pytest.raises(KeyboardInterrupt):
        relay.serve_forever()
    serving = pool.submit(relay.serve_forever)
    relay.close()
    assert serving.result(PATIENCE) is None
