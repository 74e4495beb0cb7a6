"""The lint of layers, on small trees with planted faults."""

import subprocess
import sys
from pathlib import Path

import pytest

LINT = Path(__file__).resolve().parents[2] / "scripts/layers.py"

SOUND = {
    "common/base/text.h": "int text_length(const char *text);",
    "common/base/text.c": '#include "common/base/text.h"',
    "common/base/log.h": '#include "common/base/text.h"\nvoid log_write(const char *text);',
    "common/base/log_file.c": '#include "common/base/log.h"\nvoid log_write(const char *text) {}',
    "producer/ranks/group.h": '#include "common/base/log.h"',
    "producer/send/send.h": '#include "producer/ranks/group.h"',
    "producer/producer.c": '#include "producer/send/send.h"',
}


@pytest.fixture
def lint(tmp_path):
    def run(planted):
        for name in SOUND | planted:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{planted.get(name, '')}\n{SOUND.get(name, '')}\n")
        result = subprocess.run([sys.executable, LINT, tmp_path], capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (1 if result.stdout else 0, "")
        return {line.strip() for line in result.stdout.splitlines()}

    return run


def test_includes_that_point_down_pass(lint):
    assert lint({}) == set()


@pytest.mark.parametrize(
    ("path", "layer", "header"),
    [
        ("common/base/clock.c", "common/base", "producer/send/send.h"),
        ("producer/ranks/join.c", "producer/ranks", "producer/send/send.h"),
        ("producer/send/offer.c", "producer/send", "producer/report.h"),
        ("consumer/consumer.c", "consumer", "producer/ranks/group.h"),
        ("common/transport/tcp/tcp.c", "common/transport/tcp", "common/transport/nccl/nccl.h"),
    ],
)
def test_an_include_that_points_up_or_sideways_is_named(lint, path, layer, header):
    assert lint({path: f'#include "{header}"'}) == {f"{path}: {layer} may not include {header}"}


def test_a_circle_is_named(lint):
    assert lint({"common/base/text.c": '#include "common/base/log.h"'}) == {
        "a circle of includes:",
        "common/base/text.c includes common/base/log.h",
        "common/base/log.h includes common/base/text.h",
    }


def test_a_source_without_a_header_belongs_to_the_one_that_declares_its_functions(lint):
    planted = {
        "common/base/log_file.c": '#include "common/base/file.h"',
        "common/base/file.h": '#include "common/base/log.h"',
    }
    assert lint(planted) == {
        "a circle of includes:",
        "common/base/log_file.c includes common/base/file.h",
        "common/base/file.h includes common/base/log.h",
    }


def test_a_folder_that_is_in_no_layer_is_named(lint):
    assert lint({"common/new/new.c": '#include "common/base/log.h"'}) == {
        "common/new/new.c: common/new/new.c is in no layer"
    }
