"""The guides that need no engine, from their own text. The others run under tests/engines."""

import re
import uuid
from urllib.request import ProxyHandler, build_opener

import numpy
import prometheus_client
import pytest
import torch
from safetensors.numpy import load_file, save_file

import weightsync
from engine_server import Server, weights_for
from manual import PATIENCE, Page, free_port, run, started
from weightsync.integrations import Driver


@pytest.fixture(autouse=True)
def endpoint(monkeypatch, tmp_path):
    """The pages use the default endpoint and the user's own key, which a test must leave alone."""
    name = f"docs-{uuid.uuid4().hex[:16]}"
    monkeypatch.setenv("WEIGHTSYNC_ENDPOINT", name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("WEIGHTSYNC_ACCEPT_TIMEOUT", "120")
    return name


def trainer_and_worker(page, folder, saved, command="python trainer.py &\npython worker.py"):
    """Gives their output, and what each of them ends with under the expression in `saved`."""
    titles = "trainer.py", "worker.py"
    for title, value in zip(titles, saved, strict=True):
        (folder / title).write_text(f"{page.program(title)}torch.save({value}, '{title}.pt')")
    return run(command, folder), *(torch.load(folder / f"{title}.pt") for title in titles)


def test_getting_started(tmp_path):
    page, saved = Page("docs/getting-started.md"), ["model.state_dict()"] * 2
    output, trainer, worker = trainer_and_worker(page, tmp_path, saved, page.block("trainer.py &"))
    assert output == page.block("serving version 1")
    torch.testing.assert_close(worker, trainer, atol=0, rtol=0)


def test_fewer_bytes(tmp_path):
    saved = ["model.bfloat16().state_dict()", "model.state_dict()"]
    output, trainer, worker = trainer_and_worker(
        Page("docs/guides/fewer-bytes.md"), tmp_path, saved
    )
    first, *later = map(int, re.findall(r"sent (\d+)%", output))
    assert (first, len(later)) == (100, 2)
    assert max(later) < 20
    torch.testing.assert_close(worker, trainer, atol=0, rtol=0)


def test_shorter_pauses_without_a_driver(tmp_path):
    Page("docs/guides/shorter-pauses.md").save_programs(tmp_path)
    assert run("python staged.py", tmp_path) == "[1. 1. 1. 1.]\n"


def test_a_recorder_for_your_own_engine(tmp_path):
    page, saved = Page("docs/guides/your-own-engine.md"), ["weights", "model.gate_up.data"]
    _, sent, fused = trainer_and_worker(page, tmp_path, saved)
    assert torch.equal(fused, torch.cat([sent["gate"], sent["up"]]))


@pytest.fixture
def server():
    names = {}
    exec(Page("docs/guides/your-own-engine.md").program("my_engine.py"), names)
    running = Server("mine", workers=2, client=names["MyEngine"])
    yield running
    running.stop()


def test_a_driver_for_your_own_engine(server):
    with Driver([server.engine]) as driver:
        driver.update(weights_for(1), version=1)
    assert server.steps == ["connect", "pause", "transfer", "reset_cache", "resume"]
    assert server.holds(1)


def test_monitoring(server, endpoint, tmp_path, monkeypatch):
    port, serve, exporters = free_port(), prometheus_client.start_http_server, []
    page = Page("docs/guides/monitoring.md", {"9400": str(port), "my-run": endpoint})

    def serve_and_note(*arguments, **options):
        exporters.append(serve(*arguments, **options)[0])

    monkeypatch.setattr(prometheus_client, "start_http_server", serve_and_note)
    with Driver([server.engine]) as driver:
        exec(page.program("export.py"), {"driver": driver})
        driver.update(weights_for(7), version=7)
        status = run(page.block("weightsync status"), tmp_path).splitlines()
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
            scraped = answer.read().decode()
    exporters[0].shutdown()
    assert f'weightsync_version{{endpoint="{endpoint}"}} 7.0' in scraped
    assert status[1].split() == page.block("CONSUMER").splitlines()[1].split()
    assert status[2].split()[1:3] == ["ready", "7"]


def save_checkpoint(folder, version):
    folder.mkdir(parents=True)
    save_file(weights_for(version), folder / "model.safetensors")


def test_one_checkpoint(tmp_path):
    save_checkpoint(tmp_path / "path/to/model", 1)
    run(Page("docs/guides/checkpoints.md").block("consume"), tmp_path)
    numpy.testing.assert_equal(load_file(tmp_path / "received.safetensors"), weights_for(1))


def test_following_a_trainers_saves(tmp_path):
    held, command = weights_for(0), Page("docs/guides/checkpoints.md").block("--watch")
    with started(command, tmp_path), weightsync.Consumer() as consumer:
        save_checkpoint(tmp_path / "output/checkpoint-500", 500)
        consumer.poll().apply(held)
        assert consumer.version == 500
    numpy.testing.assert_equal(held, weights_for(500))


def test_several_hosts(tmp_path):
    address = f"127.0.0.1:{free_port(after=1)}"
    page = Page("docs/guides/several-hosts.md", {"10.0.0.1:7000": address})
    steps = [block.text for block in page.blocks]
    script = "".join(steps).replace("# on the trainer's host", "&") + "weightsync config"
    output = run(script, tmp_path, HOME=str(tmp_path))
    assert len(re.findall(r"^tcp +works", output, re.MULTILINE)) == 2
    for value in (f"tcp://{address}", "trusted-network", str(tmp_path / "run.key")):
        assert value in output


def test_relays(tmp_path):
    trainer, relay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    changes = {"tcp://10.0.0.1:7000": trainer, "tcp://10.1.0.1:7001": relay}
    command, held = Page("docs/guides/relays.md", changes).block("relay"), weights_for(0)
    with weightsync.Producer(trainer) as producer, started(command, tmp_path):
        producer.publish(weights_for(1), version=1)
        with weightsync.Consumer(relay) as consumer:
            consumer.poll(PATIENCE).apply(held)
    numpy.testing.assert_equal(held, weights_for(1))
