"""weightsync status, against a live producer."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import pytest
from program import await_status, weights
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

import weightsync
from weightsync import metrics

AWKWARD = 'gen "1"\\\n\x1b[31m%s é'


def test_status_names_the_consumer_that_fell_behind_in_every_format(start, model, tmp_path):
    start("consume", "--output", "a.safetensors", "--updates", 0, "--name", "steady")
    sleeper = start("consume", "--output", "b.safetensors", "--updates", 0, "--name", AWKWARD)
    flags = "--watch", "--json", "--timeout", 2, "--accept-timeout", 60, "--accept-grace", 60
    producer = start("produce", "--model", tmp_path / "later.safetensors", *flags)
    status, consumers = await_status(start, lambda seen: len(seen) == 2)
    assert status["version"] is None
    assert {
        (each["state"], each["version"], each["lag_versions"]) for each in consumers.values()
    } == {("empty", None, 0)}

    model.rename(tmp_path / "later.safetensors")
    assert len(producer.next_result()["committed"]) == 2
    sleeper.process.send_signal(signal.SIGSTOP)
    save_file(weights(2), tmp_path / "later.safetensors")
    assert producer.next_result()["version"] == 2
    status, consumers = await_status(start, lambda seen: seen["steady"]["version"] == 2)
    steady, behind = consumers["steady"], consumers[AWKWARD]
    assert (status["version"], status["versions_published"]) == (2, 2)
    assert (steady["state"], steady["transport"], steady["lag_versions"]) == ("ready", "shm", 0)
    assert steady["last_error"] is None
    assert (behind["connection"], behind["version"], behind["lag_versions"]) == ("silent", 1, 1)
    assert behind["lag_seconds"] > 0
    assert "silent" in behind["last_error"]

    table = start("status").finish().output
    assert len(table.splitlines()) == 4
    assert "\x1b" not in table
    assert ["steady", "ready", "2", "shm", "0", "-"] in [
        line.split() for line in table.splitlines()
    ]

    families = text_string_to_metric_families(start("status", "--prometheus").finish().output)
    samples = {
        (sample.name, sample.labels.get("consumer")): sample
        for family in families
        for sample in family.samples
    }
    assert samples["weightsync_version", None].value == 2
    assert samples["weightsync_consumer_paused_seconds", "steady"].value == 0
    assert samples["weightsync_consumer_version", AWKWARD].value == 1
    assert samples["weightsync_consumer_lag_versions", AWKWARD].value == 1
    assert samples["weightsync_consumer_info", "steady"].labels["state"] == "ready"
    assert "silent" in samples["weightsync_consumer_last_error", AWKWARD].labels["last_error"]
    assert ("weightsync_consumer_last_error", "steady") not in samples


def samples_in(text):
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {
        (each.name, *sorted(each.labels.items())): each.value
        for each in samples
        if "consumer" not in each.name and "stall" not in each.name
    }


def test_status_gives_prometheus_the_same_totals_as_an_export_in_python(start, endpoint):
    def fail(batch):
        raise RuntimeError("out of order")

    def failing():
        yield from weights(4).items()
        raise RuntimeError("out of order")

    registry = CollectorRegistry()
    with weightsync.Producer(endpoint, accept_grace=60) as trainer, ThreadPoolExecutor(1) as thread:
        metrics.export(trainer, registry=registry)
        start("consume", "--output", "a.safetensors", "--updates", 0)
        trainer.publish(weights(1), version=1)
        with weightsync.Consumer(endpoint) as broken:
            await_status(start, lambda seen: len(seen) == 2)
            for version, consumers in [(2, 1), (3, 2)]:
                loading = thread.submit(lambda: broken.poll().load(fail))
                with suppress(weightsync.PeerError):
                    trainer.publish(weights(version), version=version, consumers=consumers)
                assert loading.exception()
        with pytest.raises(RuntimeError):
            trainer.publish(failing(), version=4)
        printed = samples_in(start("status", "--prometheus").finish().output)
        exported = samples_in(generate_latest(registry).decode())
        totals = start("status", "--json").next_result()["totals"]
    updated_at = "weightsync_last_update_timestamp_seconds", ("endpoint", endpoint)
    assert printed.pop(updated_at) == pytest.approx(exported.pop(updated_at), abs=30)
    # Python's reports count its own work on the tensors as planning too.
    for key in [key for key in exported if "seconds_sum" in key[0] or ("phase", "planning") in key]:
        assert 0 < printed.pop(key) <= exported.pop(key)
    assert printed == pytest.approx(exported, abs=1e-6)
    assert totals["updates"] == {"ok": 1, "degraded": 1, "failed": 2, "superseded": 0}
    assert totals["failures"] == {"trainer": 1, "accept": 0, "transfer": 2}
    assert sum(totals["sync_buckets"]) == 3


def test_the_commands_produce_and_relay_give_their_sync_times_and_bytes(start, endpoint, model):
    site, size = f"{endpoint}-site", sum(each.nbytes for each in load_file(model).values())
    start("produce", "--model", model, "--watch")
    relay = start("relay", "--from", endpoint, "--endpoint", site, "--json")
    start("consume", "--endpoint", site, "--output", "a.safetensors").finish()
    relay.next_result()
    for asked in (endpoint, site):
        seen = samples_in(start("status", "--prometheus", "--endpoint", asked).finish().output)
        own = {key[0]: value for key, value in seen.items() if key[1:] == (("endpoint", asked),)}
        assert own["weightsync_wire_bytes_total"] == own["weightsync_tensor_bytes_total"] == size
        assert own["weightsync_sync_seconds_count"] == 1
        assert own["weightsync_sync_seconds_sum"] > 0


def test_status_with_no_producer_names_the_endpoint(start, endpoint):
    assert endpoint in start("status", "--timeout", "100ms").failure()
    assert "one of" in start("status", "--json", "--prometheus").failure(2)
    assert "from a timer" in start("status", "--watch", "--prometheus").failure(2)


def next_status(watcher, condition):
    while not condition(status := watcher.next_result()):
        pass
    return status


def test_a_restarted_consumer_is_listed_once_but_two_of_one_name_are_both_listed(start, tmp_path):
    def consume():
        return start("consume", "--output", "a.safetensors", "--updates", 0, "--name", "gen")

    def await_connections(*connections):
        def have_come(status):
            return tuple(each["connection"] for each in status["consumers"]) == connections

        return [each["id"] for each in next_status(watcher, have_come)["consumers"]]

    start("produce", "--model", tmp_path / "absent", "--watch", "--timeout", 1)
    watcher, first = start("status", "--watch", "--json"), consume()
    [old] = await_connections("connected")
    first.process.kill()
    assert await_connections("lost") == [old]
    second = consume()
    assert await_connections("connected") != [old]
    # As on a host that has lost its power, and come back.
    second.process.send_signal(signal.SIGSTOP)
    [old] = await_connections("silent")
    third = consume()
    assert await_connections("connected") != [old]
    second.process.send_signal(signal.SIGCONT)
    await_connections("connected", "connected")
    third.process.send_signal(signal.SIGSTOP)
    await_connections("connected", "silent")


def test_a_watch_prints_only_changes_and_outlasts_its_producer(start, model):
    watcher = start("status", "--watch", "--json", "--timeout", "300ms").await_log("still watching")
    start("consume", "--output", "a.safetensors", "--updates", 0)
    for version in (1, 7):
        producer = start("produce", "--model", model, "--watch", "--version", version)
        held = [version]
        next_status(
            watcher, lambda seen, held=held: [c["version"] for c in seen["consumers"]] == held
        )
        time.sleep(0.5)
        producer.process.kill()
        producer.process.wait()
    watcher.process.send_signal(signal.SIGINT)
    lines = watcher.finish().output.splitlines()
    # It prints a status again only after the producer has failed to answer.
    repeats = sum(line == following for line, following in pairwise(lines))
    assert repeats < watcher.log.count("still watching")
