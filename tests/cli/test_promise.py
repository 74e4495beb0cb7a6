"""The names that scripts depend on. A release may add to these, but not remove or change one."""

import re

import pytest
from program import PATIENCE, await_status

SETTINGS = """endpoint name transport device chunk_size slots stripes consumers timeout
    accept_timeout accept_grace snapshots snapshot_device rank world_size base_port replica apply
    spare_device cast dtype keep_dtype fp8 digest verify delta delta_device threads security
    key_file rdma_memory ucx_library ucx_transports"""

# Besides --json, --quiet, --verbose and --help. One that ends in = takes a value.
FLAGS = {
    "produce": "model= watch version=",
    "consume": "output= updates=",
    "status": "prometheus watch",
    "demo": "",
    "doctor": "listen= connect= bytes= engine= api-key-file= model= ignore= spare= unpack-experts",
    "config": "role=",
    "keygen": "",
    "bench sync": """model= layers= width= updates= producers= tensor-parallel consumer-device=
        producer-dtype= transposed snapshot""",
    "bench collectives": """world-size= one-process collective= dtype= elements= registered
        algorithm=""",
}

TIMES = "seconds waiting_seconds planning_seconds copying_seconds"
END = "device gpu dtype transposed"

# The keys of each command's JSON: at the top, and in the object or the list of objects at a key.
KEYS = {
    "produce": {
        "": f"version model ok late tensors bytes wire_bytes {TIMES} staged busy failed",
        "committed": "name transport passed_over reason bytes why_full loader_tensors why_loader",
    },
    "consume": {"": "version output tensors bytes transport seconds"},
    "status": {
        "": "endpoint activity version versions_published consumers_required",
        "consumers": """name id replica rank connection state version transport lag_versions
            lag_seconds last_error answered paused paused_seconds""",
    },
    "demo": {"": "version bytes consumers transport seconds verified"},
    "doctor": {
        "": "release gpus auto auto_if_trusted pairs",
        "transports": "cuda-direct cuda-ipc nccl shm rdma tcp",
        "transports.shm": "works reason bytes_per_second",
    },
    "config": {"": SETTINGS},
    "keygen": {"": "key_file"},
    "bench sync": {
        "": """model layers width tensors bytes wire_bytes fp8 producers tensor_parallel consumers
            most_received_bytes transport passed_over each_warm_seconds floor_seconds floor_method
            ratio extra_gpu_bytes verified""",
        "producer": END,
        "consumer": END,
        "first": TIMES,
        "warm": TIMES,
        "pause": "first_seconds seconds ratio",
        "stall": "first_seconds seconds floor_seconds floor_method ratio",
    },
    "bench collectives": {
        "": "collective algorithm world_size one_process registered gpu_count gpu verified",
        "results": "dtype elements seconds floor_seconds",
    },
}

# What makes a short run, for each command that needs no other.
ALONE = {
    "demo": "--consumers 1",
    "doctor": "",
    "config": "",
    "keygen": "key",
    "bench sync": "--model small --layers 0 --updates 1 --snapshot --apply atomic",
    "bench collectives": "--device cpu --dtype float32 --elements 8",
}

# Each also has the label endpoint. test_status.py has a consumer with a last error.
METRICS = {
    "version": "",
    "versions_published": "",
    "consumers_required": "",
    "consumers": "connection",
    "consumer_info": "consumer id connection state transport replica",
    "consumer_version": "consumer id",
    "consumer_lag_versions": "consumer id",
    "consumer_lag_seconds": "consumer id",
    "consumer_paused_seconds": "consumer id",
}


def assert_keys(command, result):
    for path, keys in KEYS[command].items():
        found = result
        for key in filter(None, path.split(".")):
            found = found[key][0] if isinstance(found[key], list) else found[key]
        assert set(keys.split()) <= found.keys(), f"{command}: {path}"


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(start, command):
    listed = re.findall(
        r"^  --(\S+)( [A-Z]+ )?", start(*command.split(), "-h").finish().output, re.M
    )
    found = {name + "=" * bool(value) for name, value in listed}
    assert {*FLAGS[command].split(), "json", "quiet", "verbose", "help"} <= found
    if command != "keygen":
        assert {"config", *SETTINGS.split()} <= {name.replace("-", "_") for name, _ in listed}


@pytest.mark.parametrize("command", ALONE)
def test_a_command_keeps_its_json_keys(start, command):
    arguments = f"{command} {ALONE[command]} --json".split()
    assert_keys(command, start(*arguments).finish().next_result())


def test_a_sync_keeps_its_json_keys_and_its_metrics(start, model, output):
    consumer = start("consume", "--output", output, "--updates", 0, "--name", "one", "--json")
    assert_keys("produce", start("produce", "--model", model, "--watch", "--json").next_result())
    assert_keys("consume", consumer.next_result())
    survey, _ = await_status(start, lambda seen: seen["one"]["state"] == "ready")
    assert_keys("status", survey)
    text = start("status", "--timeout", PATIENCE, "--prometheus").finish().output
    samples = dict(re.findall(r"^weightsync_(\w+){(.*)}", text, re.M))
    for name, labels in METRICS.items():
        assert {"endpoint", *labels.split()} <= set(re.findall(r'(\w+)="', samples[name]))
