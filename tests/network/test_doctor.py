"""`weightsync doctor` on two hosts, which are network namespaces."""

import json
import os
import subprocess
import sys

import pytest
from agents import PATIENCE, write_key
from test_rdma import OWN_SYSFS, UCX

MEETING = "tcp://10.77.0.1:7000"


@pytest.fixture
def doctor(network, tmp_path):
    key = write_key(tmp_path / "key")
    started = []

    def start(host, *flags):
        command = [sys.executable, "-m", "weightsync", "doctor", "--key-file", key, *flags]
        started.append(
            subprocess.Popen(
                [*network.host(host), *OWN_SYSFS, *command],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "UCX_NET_DEVICES": "eth0"},
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_both_hosts_learn_what_works_between_them_and_how_fast(network, doctor):
    network.throttle(2, "80mbit")
    both = [
        doctor(2, "--connect", MEETING, "--json"),
        doctor(1, "--listen", "tcp://*:7000", "--bytes", "2000000", "--json"),
    ]
    found, same = (json.loads(each.communicate(timeout=PATIENCE)[0]) for each in both)
    assert found == same
    assert [each.returncode for each in both] == [0, 0]
    assert [name for name, each in found["transports"].items() if each["works"]] == ["tcp"]
    assert found["auto"] == "tcp"
    # No more than the link allows, so the bytes did cross it.
    assert 0 < found["transports"]["tcp"]["bytes_per_second"] < 11e6
    assert "shared memory is not here" in found["transports"]["shm"]["reason"]


@pytest.mark.skipif(not UCX.exists(), reason="scripts/test-ucx.sh installs UCX")
def test_it_does_not_say_that_auto_takes_ucx_over_tcp(doctor):
    flags = ["--ucx-library", UCX, "--ucx-transports", "tcp", "--security", "trusted-network"]
    doctor(1, "--listen", MEETING, "--bytes", "65536", *flags)
    output, _ = doctor(2, "--connect", MEETING, "--json", *flags).communicate(timeout=PATIENCE)
    found = json.loads(output)
    assert found["transports"]["rdma"]["works"]
    assert found["auto"] == "tcp"


def test_a_doctor_says_why_it_cannot_meet_the_other(doctor, tmp_path):
    doctor(1, "--listen", MEETING)
    for flags, code, reason in [
        (["--connect", MEETING, "--key-file", write_key(tmp_path / "other")], 1, "authentication"),
        (["--connect", "tcp://10.77.0.3:7000", "--accept-timeout", "0.2"], 1, "within 0.2 s"),
        (["--connect", "tcp://nowhere.invalid:7000"], 1, "cannot find the host nowhere"),
        (["--connect", "tcp://*:7000"], 2, "the host that listens"),
        (["--connect", "tcp://10.77.0.1:0"], 2, "a port from 1 to 65534"),
        (["--connect", MEETING, "--listen", MEETING], 2, "--listen on one host"),
    ]:
        refused = doctor(2, *flags)
        assert reason in refused.communicate(timeout=PATIENCE)[1]
        assert refused.returncode == code
