"""Checkpoints, whole and damaged, on their way from produce to consume."""

import json
import os
import struct
from pathlib import Path

import pytest
import torch
from program import assert_holds, load_folder, small_language_model, weights, write_sharded
from safetensors.torch import save_file


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    text += b" " * (len(text) % 2 == 0)  # so that no tensor is aligned
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def send_to_two(start, tmp_path, folder, *flags):
    paths = [tmp_path / f"{name}.safetensors" for name in ("one", "two")]
    consumers = [start("consume", "--output", path, "--name", path.stem) for path in paths]
    producer = start("produce", "--model", folder, "--consumers", 2, "--json", *flags)
    report = producer.finish().next_result()
    expected = load_folder(folder)
    for consumer, path in zip(consumers, paths, strict=True):
        consumer.finish()
        assert_holds(path, expected)
    assert sorted(each["name"] for each in report["committed"]) == ["one", "two"]
    assert report["tensors"] == len(expected)
    assert report["bytes"] == sum(tensor.nbytes for tensor in expected.values())
    return {each["transport"] for each in report["committed"]}


def test_a_pretrained_model_goes_from_the_hub_cache_to_two_consumers(start, tmp_path):
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    assert send_to_two(start, tmp_path, path.parent, "--device", "cpu") == {"shm"}


@pytest.mark.parametrize("transport", ["shm", "cuda-ipc"])
def test_a_sharded_save_of_transformers_arrives_bit_for_bit(start, tmp_path, transport, request):
    if transport == "cuda-ipc":
        request.getfixturevalue("gpu")
    small_language_model(1).save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 2
    flags = ["--transport", transport, "--chunk-size", "300kB"]
    assert send_to_two(start, tmp_path, tmp_path / "saved", *flags) == {transport}


def test_every_dtype_and_odd_shape_arrives_through_chunks_of_100_bytes(sync, tmp_path):
    names = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
        float64 complex64 float8_e4m3fn float8_e5m2"""
    tensors = {
        name: torch.randint(2 if name == "bool" else 256, (3, 40), dtype=torch.uint8).view(
            getattr(torch, name)
        )
        for name in names.split()
    }
    tensors |= {"scalar": torch.tensor(2.5), "hollow": torch.empty(2, 0, 3)}
    tensors['quote " percent %s \n tab \t ü'] = torch.ones(1)
    save_file(tensors, tmp_path / "all.safetensors")
    assert_holds(sync("all.safetensors", "--chunk-size", 100), tensors)


def test_an_unpadded_header_loads(sync, tmp_path):
    values = torch.arange(5.0)
    header = {"__metadata__": {"format": "pt"}, "a": entry("F32", [5], 0, 20)}
    path = write_raw(tmp_path / "raw.safetensors", header, values.numpy().tobytes())
    assert_holds(sync(path), {"a": values})


def test_a_file_with_no_tensors_is_refused(start, tmp_path):
    path = write_raw(tmp_path / "none.safetensors", {}, b"")
    assert "must have some weights" in start("produce", "--model", path).failure()


def test_a_folder_of_symlinked_shards_loads(sync, tmp_path):
    blobs = write_sharded(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for path in list(blobs.iterdir()):
        blob = path.rename(blobs / path.name.encode().hex())
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{blob.name}")
    assert_holds(sync("snapshot"), weights(2))


def test_dtype_narrows_a_checkpoint_as_pytorch_does(sync, tmp_path):
    tensors = {"w": torch.randn(700_000), "norm": torch.randn(9), "step": torch.tensor(3)}
    save_file(tensors, tmp_path / "wide.safetensors")
    received = sync("wide.safetensors", "--dtype", "bfloat16", "--keep-dtype", "norm")
    assert_holds(received, tensors | {"w": tensors["w"].bfloat16()})


def peak_memory(run):
    status = Path(f"/proc/{run.process.pid}/status").read_text()
    return int(status.split("VmHWM:" if "VmHWM" in status else "VmRSS:")[1].split()[0]) * 1024


def test_memory_is_bounded_by_the_ring_and_not_by_the_model(start, tmp_path, output):
    size = 1 << 29
    path = write_raw(tmp_path / "big.safetensors", {"a": entry("U8", [size], 0, size)}, b"")
    os.truncate(path, path.stat().st_size + size)
    consumer = start("consume", "--output", output, "--updates", 0, "--json", "--device", "cpu")
    producer = start("produce", "--model", path, "--watch", "--json", "--device", "cpu")
    for run in (producer, consumer):
        assert run.next_result()["bytes"] == size
        assert peak_memory(run) < size / 4
    output.unlink()


@pytest.mark.parametrize(
    ("header", "data", "cause"),
    [
        ({"a": entry("U8", [4], 0, 4), "b": entry("U8", [4], 2, 6)}, b"123456", "overlap"),
        ({"a": entry("F32", [4], 0, 8)}, b"12345678", "tensor a"),
        ({"a": entry("F33", [1], 0, 4)}, b"1234", "F33"),
        ({"a": entry("U8", [1 << 62, 1 << 62], 0, 0)}, b"", "tensor a"),
        ({"a": entry("U8", [-1], 0, 1)}, b"1", "tensor a"),
        ({"a": entry("U8", [9], 0, 9)}, b"1234", "truncated"),
        ([1, 2], b"", "header"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(start, tmp_path, header, data, cause):
    write_raw(tmp_path / "bad.safetensors", header, data)
    message = start("produce", "--model", "bad.safetensors").failure()
    assert "bad.safetensors" in message
    assert cause in message


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"", "empty"),
        (b"\xff" * 64, "header"),
        (struct.pack("<Q", 500) + b'{"a":', "truncated"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_refused(start, model, contents, cause):
    model.write_bytes(contents)
    message = start("produce", "--model", model.parent).failure()
    assert model.name in message
    assert cause in message


def test_a_missing_shard_is_named(start, tmp_path):
    (write_sharded(tmp_path / "m") / "model-00002-of-00003.safetensors").unlink()
    message = start("produce", "--model", "m").failure()
    assert "missing" in message
    assert "model-00002-of-00003.safetensors" in message


@pytest.mark.parametrize(
    ("numbers", "total", "lacking"),
    [((2, 3, 4), 4, 1), ((1, 2, 4), 4, 3), ((1, 2, 3), 4, 4), ((0, 1, 3), 4, 2)],
)
def test_an_index_that_leaves_out_a_numbered_shard_is_refused(
    numbers, total, lacking, start, tmp_path
):
    name = f"model-{{:05}}-of-{total:05}.safetensors".format
    write_sharded(tmp_path / "m", names=[name(number) for number in numbers])
    assert f"no tensor of {name(lacking)}" in start("produce", "--model", "m").failure()


@pytest.mark.parametrize(("numbers", "lacking"), [((0, 1, 2), 3), ((1, 2, 3), 0)])
def test_an_index_that_leaves_out_a_shard_in_the_folder_is_refused(
    numbers, lacking, start, tmp_path, model
):
    name = "model-{}-of-3.safetensors".format
    folder = write_sharded(tmp_path / "m", names=[name(number) for number in numbers])
    model.rename(folder / name(lacking))
    assert f"no tensor of {name(lacking)}" in start("produce", "--model", "m").failure()


@pytest.mark.parametrize(
    "parts",
    [
        ("00000-of-00002", "00001-of-00002", "00002-of-00002"),
        ("0-of-3", "1-of-3", "2-of-3"),
        ("1-of-2", "2-of-2", "vision-1-of-1"),
    ],
)
def test_shards_may_count_from_zero_or_form_several_series(parts, sync, tmp_path):
    write_sharded(tmp_path / "m", names=[f"model-{part}.safetensors" for part in parts])
    assert_holds(sync("m"), weights(2))


def test_a_file_that_is_open_for_writing_is_refused(start, model):
    with model.open("r+b"):
        assert "still open for writing" in start("produce", "--model", model).failure()


def test_a_shard_outside_the_folder_is_refused(start, tmp_path, model):
    index = write_sharded(tmp_path / "m") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"bias": f"../{model.name}"}}))
    assert "is outside the model's folder" in start("produce", "--model", "m").failure()


def test_a_missing_model_and_a_pickle_are_explained(start, tmp_path):
    assert "nowhere: No such file" in start("produce", "--model", "nowhere").failure()
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    assert "only the pickle" in start("produce", "--model", tmp_path).failure()
