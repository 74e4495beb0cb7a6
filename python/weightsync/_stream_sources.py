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
        self._by_address: dict[int, tuple[weakref.ref[Any], str, list[str]]] = {}
        self._ties: dict[int, list[str]] = {}

    def note(self, item: Any) -> list[str]:
        """Takes what the iterator gave, and gives a list for the names that are sent for it."""
        if not isinstance(item, tuple | list):
            return []
        try:
            name, tensor = item
            address, reference = address_of(tensor), weakref.ref(tensor)
        except (TypeError, ValueError):
            return []
        earlier = self._by_address.get(address)
        if earlier and address and self._is_tie(earlier[0](), tensor):
            self._ties[id(earlier[2])] = earlier[2]
            return earlier[2]
        sent: list[str] = []
        self._by_address[address] = reference, name, sent
        return sent

    def _is_tie(self, earlier: Any, tensor: Any) -> bool:
        if earlier is None or earlier.shape != tensor.shape:
            return False
        if earlier is not tensor:
            return address_of(earlier) == address_of(tensor)
        torch = sys.modules.get("torch")
        return self._are_all_at_hand or bool(torch and isinstance(tensor, torch.nn.Parameter))

    def names_by_address(self) -> dict[int, str]:
        return {address: name for address, (_, name, _) in self._by_address.items()}

    @property
    def ties(self) -> Ties:
        return list(self._ties.values())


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
