"""The mistakes that all engines share, against two expert-parallel workers."""

import pytest
from serving import PATIENCE, SYNCED, Client, serve

from engine_faults import *  # noqa: F403
from engine_faults import mixture

pytestmark = pytest.mark.timeout(3 * PATIENCE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    mixture(0).config.save_pretrained(folder)
    flags = ["--tensor-parallel-size=2", "--enable-expert-parallel", "--skip-tokenizer-init"]
    with serve(folder, *SYNCED, *flags) as started:
        yield Client(started.url)
