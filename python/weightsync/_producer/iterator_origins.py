"""Where the tensors of an iterator or a transform came from. The library sees only their values."""

from __future__ import annotations

import sys
from collections.abc import Container
from typing import Any

from weightsync._errors import MismatchError
from weightsync._tensors.shards import address_of, plain_tensor

Ties = list[list[str]]
"""Each has the names that were sent for one of the trainer's tensors, which it ties."""


def _is_models_own(tensor: Any) -> bool:
    """A parameter, or its alias in a `state_dict`, and so not a buffer or a temporary."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if not isinstance(tensor, torch.nn.Parameter):
        tensor = plain_tensor(tensor)
    if type(tensor) is not torch.Tensor:
        return isinstance(tensor, torch.nn.Parameter)
    if isinstance(tensor._base, torch.nn.Parameter):
        return True
    # This tensor and the storage's own object are two of the users.
    storage = tensor.untyped_storage()
    return tensor._base is None and torch._C._storage_Use_Count(storage._cdata) > 2


class IteratorOrigins:
    def __init__(self, are_all_at_hand: bool) -> None:
        """Unless they `are_all_at_hand`, one tensor may be a buffer that is filled again."""
        self._are_all_at_hand = are_all_at_hand
        self.names_by_address: dict[int, str] = {}
        self.renamed: dict[str, list[str]] = {}
        """What a transform sent for each name."""
        self._tied: dict[str, list[str]] = {}

    def note(self, name: str, tensor: Any) -> None:
        address = address_of(tensor)
        if address and (first := self.names_by_address.setdefault(address, name)) is not name:
            self.note_repeat(first, name, tensor)

    def note_repeat(self, first: str, name: str, tensor: Any) -> None:
        """The tensor has the address that `first` had."""
        if self._are_all_at_hand or _is_models_own(tensor):
            self._tied.setdefault(first, [first]).append(name)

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
