"""Where the tensors of an iterator or a transform came from. The library sees only their values."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Container
from typing import Any

from weightsync._errors import MismatchError
from weightsync._shards import address_of

Ties = list[list[str]]
"""Each has the names that were sent for one of the trainer's tensors, which it ties."""


class StreamSources:
    def __init__(self, are_all_at_hand: bool) -> None:
        """Unless they `are_all_at_hand`, one tensor may be a buffer that is filled again."""
        self._are_all_at_hand = are_all_at_hand
        self.names_by_address: dict[int, str] = {}
        self.renamed: dict[str, list[str]] = {}
        """What a transform sent for each name."""
        self._tensors: dict[int, weakref.ref[Any]] = {}
        self._tied: dict[str, list[str]] = {}

    def note(self, name: str, tensor: Any) -> None:
        """It runs for every tensor, so it leaves all that it can for later."""
        try:
            address = tensor.data_ptr()
        except (AttributeError, RuntimeError):
            address = 0
        if not (address := address or address_of(tensor)):
            return
        if address in self._tensors and self._is_tie(self._tensors[address](), tensor):
            first = self.names_by_address[address]
            self._tied.setdefault(first, [first]).append(name)
        else:
            self._tensors[address] = weakref.ref(tensor)
            self.names_by_address[address] = name

    def _is_tie(self, earlier: Any, tensor: Any) -> bool:
        if earlier is None or earlier.shape != tensor.shape:
            return False
        if earlier is not tensor:
            return address_of(earlier) == address_of(tensor)
        torch = sys.modules.get("torch")
        return self._are_all_at_hand or bool(torch and isinstance(tensor, torch.nn.Parameter))

    @property
    def ties(self) -> Ties:
        return [
            [sent for name in names for sent in self.renamed.get(name, [name])]
            for names in self._tied.values()
        ]


def check_ties(ties: Ties, sent: Container[str]) -> None:
    """For a partial update. Consumers check the ties of a module or a mapping themselves."""
    for names in ties:
        present = next((name for name in names if name in sent), None)
        absent = next((name for name in names if name not in sent), None)
        if present is not None and absent is not None:
            raise MismatchError(
                f"the partial update has {present}, but not {absent}, which the producer has tied "
                "to it and sent separately; send both"
            )
