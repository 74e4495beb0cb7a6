"""The recipe for torchrun, from its own text, with all four of its hosts on loopback."""

from contextlib import ExitStack

from manual import Page, free_port, output_of, started


def test_torchrun(tmp_path):
    changes = {"10.0.0.1": "127.0.0.1", ":7000": f":{free_port()}"}
    changes["--nproc-per-node gpu"] = f"--nproc-per-node 1 --master-port {free_port()}"
    page = Page("docs/guides/launchers.md", changes)
    page.save_programs(tmp_path)
    exports, trainer, worker = page.block("$NODE").split("\n\n")
    assert "trainer.py" in trainer
    assert "worker.py" in worker

    hosts = [(trainer, "0"), (trainer, "1"), (worker, ""), (worker, "")]
    variables = {"XDG_CONFIG_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": "-1"}
    variables["GLOO_SOCKET_IFNAME"] = "lo"
    with ExitStack() as stack:
        shells = [
            stack.enter_context(started(f"{exports}\n{command}", tmp_path, NODE=node, **variables))
            for command, node in hosts
        ]
        outputs = [output_of(shell).splitlines() for shell in shells]
    assert outputs[2:] == [[f"version {version} over shm" for version in (1, 2, 3)]] * 2
