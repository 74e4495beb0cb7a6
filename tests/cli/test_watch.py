"""produce --watch beside the ways in which trainers save."""

import os
import shutil
import signal
import time

import pytest
from program import PROGRAM, assert_holds, load_folder, small_language_model, weights, write_sharded
from safetensors.torch import save, save_file


@pytest.fixture
def watch(start, output):
    def starter(path):
        producer = start("produce", "--model", path, "--watch", "--verbose").await_log("watching")
        return producer, start("consume", "--output", output, "--updates", 0, "--json")

    return starter


def test_each_rename_into_place_is_a_version_and_ctrl_c_ends_it(watch, model, output):
    producer, consumer = watch(model)
    for version in (1, 2, 3):
        if version > 1:
            save_file(weights(version), model.with_name("draft"))
            model.with_name("draft").rename(model)
        assert consumer.next_result()["version"] == version
        assert_holds(output, weights(version))
    for run in (producer, consumer):
        run.process.send_signal(signal.SIGINT)
        run.finish()


@pytest.mark.parametrize("shard_size", ["1MB", "1GB"])
def test_each_save_pretrained_over_the_last_is_a_version(watch, tmp_path, output, shard_size):
    _, consumer = watch("saved")
    for version in (1, 2, 3):
        small_language_model(version).save_pretrained(tmp_path / "saved", max_shard_size=shard_size)
        assert consumer.next_result()["version"] == version
        assert_holds(output, load_folder(tmp_path / "saved"))


def test_an_atomic_consumer_writes_its_file_from_deltas(start, model, output):
    flags = ["--watch", "--json", "--delta", "--transport", "tcp"]
    producer = start("produce", "--model", model, *flags)
    consumer = start("consume", "--output", output, "--updates", 0, "--json", "--apply", "atomic")
    producer.next_result()
    consumer.next_result()
    changed = weights(1)
    max(changed.values(), key=lambda tensor: tensor.nbytes).view(-1)[0] += 1
    save_file(changed, model.with_name("draft"))
    model.with_name("draft").rename(model)
    result = producer.next_result()
    assert 0 < result["wire_bytes"] < result["bytes"] / 10
    assert consumer.next_result()["version"] == 2
    assert_holds(output, changed)


def test_a_pause_between_two_shards_never_gives_a_mix(watch, tmp_path, output):
    small_language_model(1).save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    small_language_model(2).save_pretrained(tmp_path / "next", max_shard_size="1MB")
    producer, consumer = watch("saved")
    consumer.next_result()
    for number, path in enumerate(sorted((tmp_path / "next").glob("model*"))):
        (tmp_path / "saved" / path.name).write_bytes(path.read_bytes())
        if number == 0:
            producer.await_log("may mix two saves")
    assert consumer.next_result()["version"] == 2
    assert_holds(output, load_folder(tmp_path / "next"))


def test_an_index_that_is_written_before_a_slow_ranks_shard_gives_no_mix(watch, tmp_path, output):
    folder, draft = write_sharded(tmp_path / "run"), write_sharded(tmp_path / "draft", seed=3)
    producer, consumer = watch("run")
    consumer.next_result()
    slow, *others = sorted(draft.glob("model*"))
    for path in others:
        shutil.copy(path, folder)
    producer.await_log("may mix two saves")
    for path in slow, others[-1]:
        shutil.copy(path, folder)
    assert consumer.next_result()["version"] == 2
    assert_holds(output, weights(3))


def set_times(folder, order):
    """Gives the shards, and then the index, times that are as many minutes after an hour ago."""
    for path, minutes in zip(sorted(folder.glob("model*")), order, strict=True):
        os.utime(path, (time.time() - 3600 + 60 * minutes,) * 2)


@pytest.mark.parametrize("order", [(4, 1, 2, 3), (4, 5, 2, 3), (2, 3, 0, 1), (4, 2, 3, 1)], ids=str)
@pytest.mark.parametrize("place", ["run", "run/checkpoint-7"])
def test_a_first_checkpoint_that_may_be_mixed_is_waited_for(order, place, watch, tmp_path, output):
    folder = write_sharded(tmp_path / place)
    set_times(folder, order)
    producer, consumer = watch("run")
    producer.await_log("may mix two saves")
    write_sharded(folder, seed=3)
    consumer.next_result()
    assert_holds(output, weights(3))


@pytest.mark.parametrize("order", [(3, 1, 2, 4), (2, 3, 4, 1)], ids=["last", "first"])
def test_a_first_checkpoint_may_have_its_index_last_or_first(order, watch, tmp_path, output):
    set_times(write_sharded(tmp_path / "run"), order)
    watch("run")[1].next_result()
    assert_holds(output, weights(2))


def test_an_earlier_step_that_is_being_saved_again_is_waited_for(watch, tmp_path, output):
    earlier = write_sharded(tmp_path / "run/checkpoint-1", seed=1)
    set_times(earlier, (1, 2, 3, 4))
    write_sharded(tmp_path / "run/checkpoint-2")
    producer, consumer = watch("run")
    assert consumer.next_result()["version"] == 2
    shutil.copy(min(write_sharded(tmp_path / "next", seed=3).iterdir()), earlier)
    producer.await_log("may mix two saves")
    write_sharded(earlier, seed=3)
    assert consumer.next_result()["version"] == 1
    assert_holds(output, weights(3))


@pytest.mark.parametrize("way", ["renamed", "linked", "touched"])
def test_files_that_were_downloaded_in_any_order_can_be_watched(way, watch, tmp_path, output):
    draft = write_sharded(tmp_path / "draft")
    set_times(draft, (4, 1, 3, 2))
    producer, consumer = watch("draft" if way == "touched" else "run")
    if way == "renamed":
        time.sleep(0.05)  # past the tick of the clock that stamps files
        draft.rename(tmp_path / "run")
    elif way == "linked":
        (tmp_path / "run").mkdir()
        for path in draft.iterdir():
            (tmp_path / "run" / path.name).symlink_to(path)
    else:
        producer.await_log("and then draft/model.safetensors.index.json")
        (draft / "model.safetensors.index.json").touch()
    consumer.next_result()
    assert_holds(output, weights(2))


def test_a_file_that_is_still_open_is_not_published(watch, tmp_path, output):
    producer, consumer = watch("slow.safetensors")
    contents = save(weights(1))
    with (tmp_path / "slow.safetensors").open("wb", buffering=0) as file:
        file.truncate(len(contents))
        file.write(contents[:1000])
        producer.await_log("open for writing")
        file.write(contents[1000:])
    consumer.next_result()
    assert_holds(output, weights(1))


def test_a_file_of_another_user_is_not_published_while_its_end_is_unwritten(start, output):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file to another user")
    contents = save(weights(1, size=100_000))
    path = output.with_name("slow.safetensors")
    with path.open("wb", buffering=0) as file:
        os.chown(path, 65534, 65534)
        file.truncate(len(contents))
        file.write(contents[:1000])
        # Without this capability, root cannot ask who is writing another user's file either.
        blind = ["--bounding-set=-lease", "--inh-caps=-lease", PROGRAM]
        producer = start(*blind, "produce", "--model", path, "--watch", program="setpriv")
        consumer = start("consume", "--output", output)
        producer.await_log("has not been written")
        file.write(contents[1000:])
    consumer.finish()
    assert_holds(output, weights(1, size=100_000))


def test_a_step_folder_gives_its_step_as_the_version(watch, tmp_path, output):
    (tmp_path / "run").mkdir()
    _, consumer = watch("run")
    for step in (500, 1000):
        draft = tmp_path / "run" / f"tmp-checkpoint-{step}"
        draft.mkdir()
        save_file(weights(step), draft / "model.safetensors")
        draft.rename(tmp_path / "run" / f"checkpoint-{step}")
        assert consumer.next_result()["version"] == step
        assert_holds(output, weights(step))


def test_an_earlier_step_is_sent_only_when_its_weights_are_saved_again(watch, tmp_path, output):
    earlier, later = tmp_path / "run/checkpoint-500", tmp_path / "run/checkpoint-1000"
    for folder in (earlier, later):
        folder.mkdir(parents=True)
        save_file(weights(1), folder / "model.safetensors")
        save_file(weights(2), folder / "optimizer.safetensors")
    _, consumer = watch("run")
    assert consumer.next_result()["version"] == 1000
    (earlier / "model.safetensors").unlink()
    time.sleep(1)
    save_file(weights(3), earlier / "model.safetensors")
    assert consumer.next_result()["version"] == 500
    assert_holds(output, weights(3))


def test_a_checkpoint_that_nobody_took_gives_way_to_a_newer_one(start, model, output):
    start("produce", "--model", model, "--watch").await_log("watching")
    time.sleep(0.5)
    save_file(weights(2), model)
    consumer = start("consume", "--output", output, "--updates", 0, "--json")
    consumer.next_result()
    assert_holds(output, weights(2))


@pytest.fixture
def held(start, model, output):
    """A producer, a consumer that has accepted, and a stopped one for which both are waiting."""
    producer = start("produce", "--model", model, "--watch", "--consumers", 2, "--verbose")
    stopped = start("consume", "--output", output.with_name("second"), "--name", "second")
    producer.await_log("consumer second connected")
    stopped.process.send_signal(signal.SIGSTOP)
    first = start("consume", "--output", output)
    return producer.await_log(" uses "), first, stopped


def test_a_consumer_that_waits_for_another_takes_the_newer_checkpoint(held, start, model, output):
    _, first, stopped = held
    save_file(weights(2), model)
    first.await_log("version 1 was not written")
    stopped.process.kill()
    start("consume", "--output", output.with_name("third")).finish()
    first.finish()
    assert_holds(output, weights(2))


def test_a_consumer_that_waits_for_another_fails_when_its_producer_goes(held):
    producer, first, _ = held
    producer.process.send_signal(signal.SIGINT)
    assert "aborted the update" in first.failure()


def test_a_checkpoint_is_read_again_for_a_consumer_that_was_not_waited_for(start, model, output):
    flags = ["--consumers", 2, "--accept-timeout", 100, "--json", "--verbose"]
    producer = start("produce", "--model", model, *flags)
    late = start("consume", "--output", output.with_name("late"), "--name", "late")
    producer.await_log("consumer late connected")
    late.process.send_signal(signal.SIGSTOP)
    start("consume", "--output", output, "--timeout", 2, "--name", "prompt").finish()
    late.process.kill()
    start("consume", "--output", output.with_name("other"), "--name", "other").finish()
    report = producer.finish().next_result()
    assert sorted(each["name"] for each in report["committed"]) == ["other", "prompt"]
    assert report["wire_bytes"] == 2 * report["bytes"]
    for path in (output, output.with_name("other")):
        assert_holds(path, weights(1))


def test_a_consumer_of_several_updates_outlives_its_producers(start, model, output):
    consumer = start("consume", "--output", output, "--updates", 2)
    for version in (1, 2):
        save_file(weights(version), model)
        start("produce", "--model", model).finish()
    consumer.finish()
    assert_holds(output, weights(2))


def test_a_trainer_that_saves_pickles_is_not_watched_in_silence(start, tmp_path):
    (tmp_path / "run/checkpoint-1").mkdir(parents=True)
    (tmp_path / "run/checkpoint-1/pytorch_model.bin").write_bytes(b"PK")
    start("produce", "--model", "run", "--watch").await_log("only the pickle")


def test_a_transport_that_needs_a_missing_gpu_ends_the_watch(start, model):
    flags = ["--watch", "--transport", "cuda-ipc"]
    producer = start("produce", "--model", model, *flags, variables={"CUDA_VISIBLE_DEVICES": ""})
    assert "needs a GPU" in producer.failure()


def test_a_consumer_that_joins_late_gets_the_last_checkpoint_and_others_are_left_alone(
    start, model, output
):
    producer = start("produce", "--model", model, "--watch", "--json")
    early = start("consume", "--output", output, "--updates", 0, "--json")
    assert not producer.next_result()["late"]
    start("consume", "--output", output.with_name("late"), "--name", "late").finish()
    assert_holds(output.with_name("late"), weights(1))
    result = producer.next_result()
    assert (result["late"], result["version"]) == (True, 1)
    assert [each["name"] for each in result["committed"]] == ["late"]
    save_file(weights(2), model)
    assert [early.next_result()["version"] for _ in range(2)] == [1, 2]


def test_a_late_joiner_is_not_served_a_folder_that_is_being_rewritten(start, tmp_path, output):
    small_language_model(1).save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    small_language_model(2).save_pretrained(tmp_path / "next", max_shard_size="1MB")
    producer = start("produce", "--model", "saved", "--watch", "--verbose")
    start("consume", "--output", output).finish()
    first, *rest = sorted((tmp_path / "next").glob("model*"))
    (tmp_path / "saved" / first.name).write_bytes(first.read_bytes())
    late = start("consume", "--output", output, "--json", "--name", "late")
    producer.await_log("consumer late connected").await_log("may mix two saves")
    time.sleep(0.5)
    for path in rest:
        (tmp_path / "saved" / path.name).write_bytes(path.read_bytes())
    assert late.next_result()["version"] == 2
    assert_holds(output, load_folder(tmp_path / "next"))
