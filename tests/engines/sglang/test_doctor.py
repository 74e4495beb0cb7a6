"""The doctor, against a server that is set up well and against one that is not."""

import pytest
from serving import KEY, PATIENCE, serving

from engine_doctor import *  # noqa: F403
from engine_doctor import examine
from engine_faults import mixture

pytestmark = pytest.mark.timeout(2 * PATIENCE)


def test_a_server_without_the_plugin_is_named_and_goes_on_serving(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "none")
    (tmp_path / "key").write_text(KEY)
    with serving(
        mixture(0).config, tmp_path, "--tp-size=1", "--skip-server-warmup", port=30001
    ) as server:
        before = server.generate()
        name, _, detail = examine(server.url)
        assert (name, "--api-key-file" in detail) == ("plugin", True), detail
        name, _, detail = examine(server.url, "--api-key-file", tmp_path / "key")
        assert (name, "SGLANG_PLUGINS" in detail) == ("plugin", True), detail
        assert server.generate() == before


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(mixture(0).config, tmp_path_factory.mktemp("model")) as started:
        yield started
