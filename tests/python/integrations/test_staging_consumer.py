"""The consumer that an engine's worker opens to stage its updates."""

import pytest
import torch

import weightsync
from weightsync.integrations._staging import open_consumer

GIB = 1 << 30
PLACE = {"name": "engine/0", "replica": "engine", "rank": 0, "world_size": 2}


@pytest.fixture
def consumer(endpoint):
    with open_consumer({"endpoint": endpoint, "apply": "atomic", **PLACE}) as opened:
        yield opened


def test_its_spare_stays_off_the_gpu_by_default_and_it_needs_no_other_rank(consumer, endpoint):
    assert consumer.setting("spare_device") == "cpu"
    with pytest.raises(weightsync.InvalidError, match="update through a driver"):
        consumer.poll()
    with weightsync.Producer(endpoint) as producer:
        producer.publish({"w": torch.ones(3)}, version=1)
    assert consumer.poll().version == 1
    with pytest.raises(weightsync.InvalidError, match="have not agreed"):
        consumer.check_agreed()


@pytest.mark.parametrize(
    ("free", "budget", "room"), [(7, None, None), (5, None, 3), (70, 1, 1), (70, -2, 0)]
)
def test_a_spare_on_the_gpu_must_fit_beside_what_the_engine_counts_on(
    consumer, monkeypatch, free, budget, room
):
    monkeypatch.setattr(consumer, "setting", {"spare_device": "cuda"}.get)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free * GIB, 80 * GIB))
    arguments = None, [("w", "bfloat16", [2, GIB])], False, "shrink it", budget and budget * GIB
    if room is None:
        consumer.prepare(*arguments)
        # Its own spare does not count against the next one.
        free -= 4
        consumer.prepare(*arguments)
        return
    with pytest.raises(MemoryError, match=rf"takes 4\.00 GiB.* leaves {room}\.00 GiB.*shrink it"):
        consumer.prepare(*arguments)
