"""Whatever stops an update, the output is the old file or the new one, with nothing beside it."""

import os
import resource
import signal

import pytest
from program import assert_holds, weights
from safetensors.torch import save_file

OLD = b"the previous version"


@pytest.fixture
def underway(start, model, output):
    """A producer and a consumer, some way into an update of very many chunks."""
    save_file(weights(1, size=2_000_000), model)
    output.write_bytes(OLD)
    consumer = start("consume", "--output", output, terminal=True, variables={"TERM": "xterm"})
    producer = start("produce", "--model", model, "--chunk-size", 1024, "--device", "cpu")
    consumer.await_log("receiving [")
    return producer, consumer


def assert_untouched(output):
    assert list(output.parent.iterdir()) == [output]
    assert output.read_bytes() == OLD


@pytest.mark.parametrize("change", ["shrinks", "is rewritten", "is replaced"])
def test_a_file_that_changes_while_it_is_read_aborts_the_update(underway, model, output, change):
    producer, consumer = underway
    if change == "shrinks":
        os.truncate(model, 1000)
    elif change == "is rewritten":
        with model.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"news")
    else:
        save_file(weights(2), model.with_name("next"))
        model.with_name("next").rename(model)
    assert "while it was being read" in producer.failure()
    assert model.name in consumer.failure()
    assert_untouched(output)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("side", [0, 1])
def test_a_signal_to_either_side_ends_both(underway, output, side, number):
    stopped, other = underway[side], underway[1 - side]
    stopped.process.send_signal(number)
    if number == signal.SIGINT:
        assert "interrupted" in stopped.failure()
    assert ("consumer" if side else "producer") in other.failure()
    stopped.process.wait()
    assert_untouched(output)


def test_a_full_disk_is_reported_to_both_sides(start, model, output):
    output.write_bytes(OLD)
    consumer = start(
        "consume",
        "--output",
        output,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert output.name in start("produce", "--model", model).failure()
    assert output.name in consumer.failure()
    assert_untouched(output)


def test_an_output_that_cannot_be_written_fails_before_any_wait(start):
    assert "no/such" in start("consume", "--output", "no/such/file").failure()


def test_a_peer_that_never_comes_is_a_timeout(start, model, output, endpoint):
    assert endpoint in start("produce", "--model", model, "--timeout", "200ms").failure()
    assert endpoint in start("consume", "--output", output, "--timeout", "200ms").failure()
    assert not list(output.parent.iterdir())


def test_too_few_consumers_is_a_failure_that_counts_them(start, model, output):
    start("consume", "--output", output)
    producer = start("produce", "--model", model, "--consumers", 2, "--accept-timeout", 3)
    assert "1 of 2 consumers" in producer.failure()


def test_a_consumer_that_is_interrupted_while_others_gather_can_be_replaced(start, model, output):
    producer = start("produce", "--model", model, "--consumers", 2, "--verbose")
    stopped = start("consume", "--output", output, "--name", "stopped")
    producer.await_log("consumer stopped connected")
    stopped.process.send_signal(signal.SIGSTOP)
    first = start("consume", "--output", output, "--name", "first")
    producer.await_log("first uses")
    first.process.send_signal(signal.SIGINT)
    producer.await_log("first closed")
    start("consume", "--output", output, "--name", "second")
    producer.await_log("second uses")
    stopped.process.kill()
    start("consume", "--output", output.with_name("third")).finish()
    producer.finish()


def test_a_second_producer_is_refused_and_the_first_goes_on(start, model, output, endpoint):
    first = start("produce", "--model", model, "--version", 500).await_log("serving")
    assert endpoint in start("produce", "--model", model).failure()
    assert start("consume", "--output", output, "--json").finish().next_result()["version"] == 500
    first.finish()
    assert_holds(output, weights(1))


def test_a_restart_after_sigkill_works_and_leaves_nothing(start, model, output, tmp_path):
    (tmp_path / "run").mkdir()
    flags = ["--endpoint", "ipc://run/socket"]
    killed = start("produce", "--model", model, *flags).await_log("serving")
    assert (tmp_path / "run/socket").stat().st_mode & 0o077 == 0
    killed.process.kill()
    killed.process.wait()
    consumer = start("consume", "--output", output, *flags)
    start("produce", "--model", model, *flags).finish()
    consumer.finish()
    assert not list((tmp_path / "run").iterdir())
