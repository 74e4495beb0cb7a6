"""What a producer asks of a source, before it reads any of its tensors."""

from __future__ import annotations

import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from weightsync._errors import SettingsError

HALVES = ("bfloat16", "float16")


def _check_spared(names: list[str], setting: Callable[[str], str]) -> None:
    """A producer's `keep_dtype` is fixed when it opens, before it sees a model, and may have no
    pattern that matches nothing. So it can be neither filled in later nor given a default."""
    spared = [each.strip() for each in f"{setting('keep_dtype')},{setting('fp8')}".split(",")]
    rounded = [n for n in names if not any(n == each or fnmatchcase(n, each) for each in spared)]
    if rounded:
        patterns = sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in rounded})
        raise SettingsError(
            f"dtype = {setting('dtype')} would round {rounded[0]}, which the checkpoint keeps in "
            f'float32; leave dtype unset, or add "{",".join(patterns)}" to keep_dtype'
        )


class Source:
    """Weights that know more of themselves than their tensors show."""

    _is_part_of_model = False
    """If so, `_check_producer` checks the settings' patterns in the library's place."""

    def _check_ranks(self, world_size: int) -> None:
        """Raises if reading the tensors takes a collective call of more ranks than that."""

    def _float32_names(self, dtype: str) -> list[str]:
        """The tensors that a checkpoint of this dtype keeps in float32."""
        return []

    def _check_producer(self, setting: Callable[[str], str], is_publish: bool = True) -> None:
        """Raises if a producer with these settings could not send it as it is."""
        world_size, dtype = int(setting("world_size").replace("auto", "1")), setting("dtype")
        self._check_ranks(world_size)
        # Only some ranks may hold such a tensor, and only a publish tells the others of a refusal.
        if dtype in HALVES and (is_publish or world_size == 1):
            _check_spared(self._float32_names(dtype), setting)
