"""What a producer asks of a source, before it reads any of its tensors."""

from __future__ import annotations

from collections.abc import Callable


class Source:
    """Weights that know more of themselves than their tensors show."""

    def _check_ranks(self, world_size: int) -> None:
        """Raises if reading the tensors takes a collective call of more ranks than that."""

    def _check_producer(self, setting: Callable[[str], str]) -> None:
        """Raises if a producer with these settings could not send it as it is."""
        self._check_ranks(int(setting("world_size").replace("auto", "1")))
