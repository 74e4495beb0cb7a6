"""The checksum by which a driver notices a new base. `engine_lora` has the real engines' tests."""

import pytest
import torch

from weightsync import sources
from weightsync.integrations._driver.lora_base import BaseSource

VIEWS = {
    "whole": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T,
    "odd width": lambda matrix: matrix[:, 1:],
    "unaligned": lambda matrix: matrix.view(-1)[1:4097],
    "column": lambda matrix: matrix[:, 5],
    "one element": lambda matrix: matrix[:1, 5],
    "scalar": lambda matrix: matrix[3, 3],
    "experts": lambda matrix: matrix.view(2, 4, -1),
}


def base_of(tensor):
    model = torch.nn.Module()
    model.register_buffer("weight", tensor)
    return BaseSource(sources.lora_adapter(model, "policy"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("view", VIEWS)
def test_it_follows_the_values_wherever_they_lie(view, dtype):
    torch.manual_seed(0)
    tensor = VIEWS[view](torch.randn(8, 4096, dtype=dtype))
    base = base_of(tensor)
    seen = [base.checksum()]
    assert base_of(tensor.clone()).checksum() == seen[0]
    # Each changes the same bits of every element, which a narrow sum would lose.
    for factor in (-1, 2):
        tensor.data.mul_(factor)
        assert base.checksum() not in seen
        seen.append(base.checksum())


def test_it_notices_rows_that_change_places():
    matrix = torch.arange(64.0).view(8, 8)
    assert base_of(matrix).checksum() != base_of(matrix.flip(0)).checksum()
