"""DTensors and FSDP2 modules on four processes, as the source and as the target."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensor_parallel
import weightsync
from formula import quantized
from sharding import (
    SIZES,
    Replica,
    assert_same_by_name,
    bytes_received,
    outcome_of,
    poisoned,
    row_shards,
    succeeded,
)
from support import PATIENCE, Peer, assert_same, consumer_on, load_all, packed, producer_on
from weightsync import layouts

pytestmark = pytest.mark.xdist_group("dtensors")

SIZE = 4


def join(path, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=SIZE)


def results(futures):
    return [future.result(PATIENCE) for future in futures]


@pytest.fixture(scope="module")
def processes():
    peers = [Peer() for _ in range(SIZE)]
    yield peers
    with ThreadPoolExecutor() as threads:
        list(threads.map(Peer.shutdown, peers))


@pytest.fixture(scope="module")
def on_all_ranks(processes, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "store"
    results([process.submit(join, path, rank) for rank, process in enumerate(processes)])
    yield lambda *call: [process.submit(*call) for process in processes]
    results([process.submit(dist.destroy_process_group) for process in processes])


def place():
    return {"rank": dist.get_rank(), "world_size": SIZE}


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def network(seed):
    """Over four ranks, 5 rows give 2, 2, 1 and 0, and one row leaves three ranks with none."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 5), nn.Linear(5, 5), nn.Linear(5, 1))
    model.append(nn.Sequential(nn.Linear(1, 5), nn.Linear(5, 5)))
    model[4][1].weight = model[2].weight
    model.register_buffer("steps", torch.tensor(seed))
    return model


def fsdp(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (SIZE,))
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def with_tensor_parallel(model):
    mesh = square()
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fsdp(model, mesh["outer"])


def with_checkpointing(model):
    model[0] = checkpoint_wrapper(model[0])
    return fsdp(model)


def with_mixed_precision(model):
    return fsdp(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))


def with_replicas(model):
    return fsdp(model, square())


def with_partial_gathering(model):
    return fsdp(model, reshard_after_forward=2)


each_style = pytest.mark.parametrize(
    "style",
    [
        fsdp,
        with_replicas,
        with_tensor_parallel,
        with_checkpointing,
        with_mixed_precision,
        with_partial_gathering,
    ],
)


@torch.no_grad()
def forward(model):
    return model(torch.arange(12.0).view(2, 6)).float().tolist()


def train(endpoint, style):
    """Doubles the weights between versions, and leaves a forward pass's copies in the module."""
    model = style(network(1))
    parameters = list(model.parameters())
    with producer_on(endpoint, **place()) as producer:
        producer.register(model)
        reports = []
        for version in (1, 2, 3, 4):
            given = model.state_dict() if version == 4 else None
            reports.append(producer.publish(given, version=version))
            forward(model)
            for parameter in parameters:
                parameter.detach().mul_(2)
    return reports


@each_style
def test_a_sharded_module_arrives_whole_and_once(on_all_ranks, endpoint, style):
    trained = on_all_ranks(train, endpoint, style)
    expected, target = network(1), network(2)
    with consumer_on(endpoint) as consumer:
        for _ in range(4):
            consumer.poll().apply(target)
            assert_same(target.state_dict(), expected.state_dict())
            for parameter in expected.parameters():
                parameter.detach().mul_(2)
        reports = results(trained)
    size = sum(tensor.nbytes for tensor in (*expected.parameters(), *expected.buffers()))
    assert [bytes_received(report) for own in reports for report in own] == [[size]] * 4 * SIZE


def wide_network():
    """Over four ranks, 300 rows cut every block, and 5 leave one rank with none."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.Linear(256, 300), nn.Linear(256, 5))


def publish_fp8(endpoint, style):
    model = style(wide_network())
    with producer_on(endpoint, consumers=2, fp8="*.weight", **place()) as producer:
        producer.register(model)
        producer.publish(version=1)


@pytest.mark.parametrize("style", [fsdp, with_replicas, with_tensor_parallel])
def test_uneven_shards_reach_a_fused_layout_as_the_fp8_of_the_whole(on_all_ranks, endpoint, style):
    state = wide_network().state_dict()
    whole = quantized(state, lambda name: name.endswith("weight"))
    first, second, third = (
        layouts.source(f"{i}.weight", state[f"{i}.weight"].shape) for i in range(3)
    )
    engines, targets = [], []
    for rank in range(2):
        parts = {
            "fused": layouts.fuse([first.split(0, rank, 2), second]),
            "narrow": third.split(1, rank, 2),
        }
        layout = layouts.Layout(parts).with_fp8("*.weight")
        engines.append(poisoned(layout.allocate(torch.float32)))
        targets.append(layout.bind(engines[-1]))
    published = on_all_ranks(publish_fp8, endpoint, style)
    with Replica(endpoint, 2) as replica:
        succeeded(replica.apply(targets, allow_unexpected=True))
        results(published)
    for rank, engine in enumerate(engines):
        expected = {}
        for suffix in ("", "_scale_inv"):
            a, b, c = (whole[f"{i}.weight{suffix}"] for i in range(3))
            expected[f"fused{suffix}"] = torch.cat([a.chunk(2)[rank], b])
            expected[f"narrow{suffix}"] = c.chunk(2, 1)[rank]
        assert_same_by_name(engine, expected)


def serve(endpoint, style, as_module):
    model = style(network(0))
    shards = model.state_dict()
    outputs = []
    with consumer_on(endpoint, replica="engine", **place()) as consumer:
        for version, target in ((1, model), (2, model if as_module else shards)):
            consumer.poll().apply(target)
            expected = style(network(version))
            at_once = forward(model)
            # Had only gathered copies been written, this would bring the old weights back.
            model.reshard()
            outputs.append((at_once, forward(model), forward(expected)))
    return outputs


@each_style
@pytest.mark.parametrize("as_module", [True, False])
def test_a_sharded_module_computes_with_what_was_applied(on_all_ranks, endpoint, style, as_module):
    served = on_all_ranks(serve, endpoint, style, as_module)
    with producer_on(endpoint, consumers=SIZE) as producer:
        for version in (1, 2):
            producer.publish(network(version), version=version)
        for first, second in results(served):
            assert first[0] == first[1] == first[2] != second[0] == second[1] == second[2]


PLACEMENTS = {
    "rows": (Shard(0), Shard(0)),
    "tiles": (Shard(1), Shard(0)),
    "columns": (Replicate(), Shard(1)),
    "copies": (Replicate(), Replicate()),
    "interleaved": (_StridedShard(1, split_factor=3), Replicate()),
}


def matrices():
    generator = torch.Generator().manual_seed(0)
    names = [*PLACEMENTS, "stage"]
    return {name: torch.rand(5, 12, generator=generator) for name in names}


def distributed(wholes):
    mesh = square()
    tensors = {
        name: distribute_tensor(wholes[name], mesh, placements, src_data_rank=None)
        for name, placements in PLACEMENTS.items()
    }
    two_ranks = dist.DeviceMesh("cpu", [1, 3])
    return tensors | {"stage": distribute_tensor(wholes["stage"], two_ranks, [Shard(0)])}


def publish_matrices(endpoint):
    with producer_on(endpoint, **place()) as producer:
        producer.publish(distributed(matrices()), version=1)


def apply_matrices(endpoint):
    target = distributed(poisoned(matrices()))
    with consumer_on(endpoint) as consumer:
        consumer.poll().apply(target)
    both = target, distributed(matrices())
    return [packed({name: t.to_local() for name, t in tensors.items()}) for tensors in both]


def test_placements_on_a_square_mesh_are_read_as_pytorch_cuts_them(on_all_ranks, endpoint):
    published = on_all_ranks(publish_matrices, endpoint)
    with consumer_on(endpoint) as consumer:
        assert_same(load_all(consumer.poll()), matrices())
        results(published)


def test_placements_on_a_square_mesh_are_written_as_pytorch_cuts_them(on_all_ranks, endpoint):
    applied = on_all_ranks(apply_matrices, endpoint)
    with producer_on(endpoint, consumers=SIZE) as producer:
        producer.publish(matrices(), version=1)
        for actual, expected in results(applied):
            assert actual == expected


def publish_placed(endpoint, placements, shape):
    tensor = DTensor.from_local(torch.ones(2, 2), square(), placements, shape=shape, stride=(1, 1))
    with producer_on(endpoint, **place()) as producer:
        return outcome_of(producer.publish, {"layer.w": tensor}, version=1)


@pytest.mark.parametrize(
    ("placements", "shape", "message"),
    [
        ([Shard(0), Partial()], (4, 2), "Partial(sum) is not a region"),
        ([Shard(0), _StridedShard(0, split_factor=2)], (8, 2), "in which order"),
        ([Shard(0), Replicate()], (6, 2), "give this rank [3, 2], but its local tensor is [2, 2]"),
    ],
)
def test_a_placement_that_is_no_known_region_is_refused_by_name(
    on_all_ranks, endpoint, placements, shape, message
):
    for error in results(on_all_ranks(publish_placed, endpoint, placements, shape)):
        assert "tensor 'layer.w' is a DTensor" in str(error)
        assert message in str(error)


def publish_alone(endpoint):
    tensors = distributed(matrices())
    gathered = {name: tensors[name].full_tensor() for name in ("rows", "tiles")}
    if dist.get_rank() != 0:
        return None
    with producer_on(endpoint) as producer:
        sharded = {"rows": tensors["rows"]}
        errors = [outcome_of(producer.publish, w, version=1) for w in (sharded, sharded.items())]
        whole = gathered | {"copies": tensors["copies"]}
        producer.publish(whole, version=2)
        producer.publish(iter(whole.items()), version=3)
    return errors


def test_one_rank_alone_can_publish_only_whole_dtensors(on_all_ranks, endpoint):
    published = on_all_ranks(publish_alone, endpoint)
    with consumer_on(endpoint) as consumer:
        for _ in range(2):
            expected = {name: matrices()[name] for name in ("rows", "tiles", "copies")}
            assert_same(load_all(consumer.poll()), expected)
        listed, iterated = results(published)[0]
    assert isinstance(listed, weightsync.InvalidError)
    assert "'rows'" in str(listed)
    assert "rank=dist.get_rank() and world_size=dist.get_world_size()" in str(listed)
    assert isinstance(iterated, weightsync.UnsupportedError)
    assert "'rows' is only a part" in str(iterated)


CONFIG = SIZES | {"model_type": "qwen3", "head_dim": 16, "num_key_value_heads": 1}


def checkpoint(version):
    generator = torch.Generator().manual_seed(version)
    parts = layouts.from_config(CONFIG).values()
    shapes = {piece.name: piece.whole for part in parts for piece in part._pieces if piece.name}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def publish_rows(endpoint, rank, device):
    shards = row_shards(checkpoint(0), rank, 2)
    for shard in shards.values():
        shard.tensor = shard.tensor.to(device, copy=True)
    settings = {"rank": rank, "world_size": 2, "consumers": 2, "dtype": torch.bfloat16}
    with producer_on(endpoint, **settings) as producer:
        producer.register(shards)
        for version in (1, 2):
            for name, fresh in row_shards(checkpoint(version), rank, 2).items():
                shards[name].tensor.copy_(fresh.tensor)
            report = producer.publish(version=version)
    return report


def apply_fused(endpoint, rank, device):
    layout = layouts.from_config(CONFIG, rank, 2)
    engine = poisoned(layout.allocate(torch.bfloat16, device))
    targets = layout.bind(engine)
    held = []
    with consumer_on(endpoint, replica="engine", rank=rank, world_size=2) as consumer:
        for _ in range(2):
            consumer.poll().apply(targets)
            consumer.verify(targets)
            held.append(packed(engine))
    return held


def test_two_processes_fill_two_fused_ones(processes, endpoint, device):
    calls = [(side, endpoint, r, device) for side in (publish_rows, apply_fused) for r in (0, 1)]
    futures = [process.submit(*call) for process, call in zip(processes, calls, strict=True)]
    report, _, *engines = succeeded(results(futures))

    transport = "cuda-direct" if device == "cuda" else "shm"
    assert [consumer.transport for consumer in report.committed] == [transport] * 2
    config = type("Config", (), CONFIG)
    for rank, held in enumerate(engines):
        for version, actual in enumerate(held, 1):
            state = {name: tensor.bfloat16() for name, tensor in checkpoint(version).items()}
            assert actual == packed(tensor_parallel.cut(state, config, rank, 2))
