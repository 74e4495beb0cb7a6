"""Which of the LoRA adapters that came as updates still have the weights that they build on."""

from __future__ import annotations

from collections.abc import Sequence


class LoadedAdapters:
    """Of one engine. Over other weights an adapter would compute what no trainer has had."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._identity: str | None = None

    def note_weights(self, base: Sequence[str] | None) -> set[str]:
        """After a write to the model, with the driver's `Base` if any. Gives the names that end.

        The adapter that follows a base stays, so that requests which wait for it get the new one.
        """
        identity, following = base or (None, None)
        is_same = identity is not None and identity == self._identity
        ended = set() if is_same else self.names - {following}
        self.names -= ended
        self._identity = identity
        return ended
