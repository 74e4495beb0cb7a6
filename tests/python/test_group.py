"""Groups from Python, against torch.distributed and against values that each rank can work out."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import weightsync
from support import PATIENCE, assert_same, run_python, tensor_of

WORLD_SIZE = 3


@pytest.fixture
def on_ranks(peer, second_peer, endpoint):
    """Runs `function(group, *arguments)` in three processes, and gives the results by rank."""

    def run(function, *arguments):
        others = [
            process.submit(as_rank, endpoint, rank, function, *arguments)
            for rank, process in enumerate([peer, second_peer], 1)
        ]
        first = as_rank(endpoint, 0, function, *arguments)
        return [first, *(other.result(PATIENCE) for other in others)]

    return run


def as_rank(endpoint, rank, function, *arguments):
    with weightsync.Group(endpoint, rank=rank, world_size=WORLD_SIZE, timeout=60) as group:
        return function(group, *arguments)


def test_collectives_agree_with_gloo_under_torchrun(device):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", WORLD_SIZE]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = Path(__file__).parent / "helpers/compare_with_gloo.py"
    output = run_python(*launcher, *meeting, program, device, GLOO_SOCKET_IFNAME="lo")
    assert sorted(output.splitlines()) == [f"rank {rank} agrees" for rank in range(WORLD_SIZE)]


def write_and_verify(group, device):
    """Each rank writes its own part of every rank's buffer, and then reads all of them."""
    part = 1000
    buffer = group.shared_buffer(part * WORLD_SIZE, device)
    views = [buffer.tensor(rank) for rank in range(WORLD_SIZE)]
    assert [view.data_ptr() for view in views] == buffer.pointers
    assert buffer.tensor().data_ptr() == buffer.pointers[group.rank]
    assert {view.device.type for view in views} == {device}
    assert not any(view.any() for view in views)

    def pattern(version, writer, owner):
        return tensor_of(f"{writer} to {owner}", version, torch.uint8, (part,), device=device)

    for version in (1, 2, 1):
        group.barrier()
        for owner, view in enumerate(views):
            view.view(WORLD_SIZE, part)[group.rank] = pattern(version, group.rank, owner)
        group.synchronize()
        group.barrier()
        for owner, view in enumerate(views):
            expected = [pattern(version, writer, owner) for writer in range(WORLD_SIZE)]
            assert torch.equal(view, torch.cat(expected))
    pointers = buffer.pointers
    buffer.free()
    with pytest.raises(weightsync.InvalidError, match="has been freed"):
        buffer.tensor()
    return len(set(pointers))


def test_every_rank_writes_and_reads_every_shared_buffer(on_ranks, device):
    assert on_ranks(write_and_verify, device) == [WORLD_SIZE] * WORLD_SIZE


def use_strided_tensors(group, device):
    def of_rank(rank):
        return (torch.arange(24.0, device=device).view(4, 6) * (rank + 1)).t()

    total = sum(map(of_rank, range(WORLD_SIZE)))
    parameter = torch.nn.Parameter(of_rank(group.rank))
    whole = torch.zeros(6, 8, device=device)
    results = {
        "gathered": group.all_gather(parameter, dim=0),
        "out": group.all_reduce(parameter, out=whole[:, ::2]),
        "between": whole[:, 1::2],
        "in place": group.all_reduce(parameter),
        "broadcast": group.broadcast(of_rank(group.rank), src=2),
        "scalars": group.all_gather(torch.tensor(group.rank, device=device)),
    }
    expected = {
        "gathered": torch.cat([of_rank(rank) for rank in range(WORLD_SIZE)]),
        "out": total,
        "between": torch.zeros(6, 4),
        "in place": total,
        "broadcast": of_rank(2),
        "scalars": torch.arange(WORLD_SIZE),
    }
    assert_same(results, expected)
    return results["in place"] is parameter


def test_tensors_may_be_strided_and_require_grad(on_ranks, device):
    assert all(on_ranks(use_strided_tensors, device))


def use_numpy(group):
    values = np.array([[group.rank, 10 - group.rank]], np.int64)
    buffer = group.shared_buffer(1)
    buffer.tensor(framework="numpy")[0] = 7 * group.rank
    return [
        group.all_gather(values, dim=0).tolist(),
        group.all_reduce(values[:, ::-1], "max").tolist(),
        group.broadcast(np.array([group.rank], np.uint8), src=1).tolist(),
        buffer.tensor(2, framework="numpy").tolist(),
    ]


def test_numpy_arrays_work(on_ranks):
    expected = [[[0, 10], [1, 9], [2, 8]], [[10, 2]], [1], [14]]
    assert on_ranks(use_numpy) == [expected] * WORLD_SIZE


def replay_a_graph(group):
    values, output = torch.zeros(4096, device="cuda"), torch.zeros(4096, device="cuda")
    shared = group.register(values)
    group.prepare("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        group.all_reduce(values, out=output)
    sums = []
    for step in (1, 2):
        values.fill_(step * (group.rank + 1))
        graph.replay()
        sums += output.unique().tolist()
    seen = shared.tensor(1).view(torch.float32).unique().tolist()
    del graph
    shared.free()
    return sums, seen


@pytest.mark.gpu
def test_an_allreduce_of_a_registered_tensor_is_captured_in_a_graph(on_ranks):
    assert on_ranks(replay_a_graph) == [([6, 12], [4])] * WORLD_SIZE


def disagree(group):
    with pytest.raises(weightsync.Error) as caught:
        group.all_reduce(torch.ones(10 + (group.rank == 1)))
    return type(caught.value)


def test_ranks_that_disagree_all_get_an_error(on_ranks):
    assert weightsync.MismatchError in on_ranks(disagree)


def test_threads_may_be_ranks_because_waits_release_the_gil(endpoint):
    def add(group):
        return group.all_reduce(np.array([group.rank + 1], np.int32)).item()

    with ThreadPoolExecutor(WORLD_SIZE) as threads:
        sums = threads.map(lambda rank: as_rank(endpoint, rank, add), range(WORLD_SIZE))
        assert list(sums) == [6] * WORLD_SIZE


BAD_CALLS = {
    "op must be": lambda group: group.all_reduce(torch.ones(1), "mean"),
    "float64": lambda group: group.all_reduce(torch.ones(1, dtype=torch.float64)),
    "meta device": lambda group: group.all_reduce(torch.ones(1, device="meta")),
    "'tensor' is expanded": lambda group: group.all_reduce(torch.ones(1).expand(4)),
    "'out' is read-only": lambda group: group.all_gather(np.ones(2), out=np.broadcast_to(1.0, 2)),
    "src must be": lambda group: group.broadcast(torch.ones(1), src=1),
    "dim must be": lambda group: group.all_gather(torch.ones(1), dim=1),
    r"\[3\]": lambda group: group.all_gather(torch.ones(1), out=torch.ones(3)),
    "nbytes must be": lambda group: group.shared_buffer(-1),
    "device must be": lambda group: group.shared_buffer(1, "tpu"),
    "on a GPU": lambda group: group.register(torch.ones(1)),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_a_bad_call_is_refused_and_the_group_goes_on(endpoint, cause):
    with weightsync.Group(endpoint) as group:
        with pytest.raises(weightsync.Error, match=cause):
            BAD_CALLS[cause](group)
        assert (group.rank, group.world_size) == (0, 1)
        assert group.all_gather(torch.ones(2)).tolist() == [1, 1]


def test_a_name_beside_an_endpoint_is_refused(endpoint):
    with pytest.raises(weightsync.InvalidError, match="only one of the two"):
        weightsync.Group(endpoint, endpoint=f"{endpoint}-other")


def test_an_endpoint_of_none_leaves_a_group_its_name(endpoint):
    with weightsync.Group(endpoint, endpoint=None) as group:
        assert group.setting("endpoint") == endpoint
