"""The rdma transport between network namespaces, with UCX over TCP. It needs root."""

from pathlib import Path

import pytest
from agents import sync
from test_hosts import ENDPOINT, TIMEOUT, await_recovery, cut_during_update

UCX = Path(__file__).parents[2] / ".ucx/wheel/libucx/lib/libucp.so.0"
# UCX lists interfaces from /sys, which shows those of the namespace that mounted it.
OWN_SYSFS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


@pytest.mark.skipif(not UCX.exists(), reason="scripts/test-ucx.sh installs UCX")
def test_two_ranks_on_two_hosts_are_read_by_a_third_and_outlast_its_cut_link(network, fleet):
    def host(number):
        return [*network.host(number), *OWN_SYSFS, "env", "UCX_NET_DEVICES=eth0"]

    fleet.model = 6, 64
    fleet.settings |= {"transport": "rdma", "ucx_library": str(UCX), "ucx_transports": "tcp"}
    fleet.settings |= {"timeout": TIMEOUT, "accept_timeout": 10}
    # Over TCP, UCX aborts a producer that still has answers to send when their reader goes.
    ring = {"chunk_size": "4KiB", "slots": 1}
    ranks = [
        fleet.producer(ENDPOINT, host(1 + rank), rank=rank, world_size=2, **ring)
        for rank in range(2)
    ]
    consumer = fleet.consumer(ENDPOINT, host(3))
    sync(ranks, [consumer], transport="rdma")
    _, seconds = cut_during_update(network, ranks, consumer, 3)
    assert seconds < 3 * TIMEOUT
    network.restore(3)
    await_recovery(ranks, consumer)
