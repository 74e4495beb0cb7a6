"""A copy of the trainer's weights, which goes only to the consumers that the driver invites."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from weightsync import _native
from weightsync._errors import Error
from weightsync._producer.producer import BeforeOffer, Producer
from weightsync._report import Report, conclude


class Snapshot:
    """The trainer's thread takes it, and one other thread offers it.

    Its first offer opens by itself, and holds up all later snapshots until it is made or declined.
    """

    def __init__(
        self, producer: Producer, version: int, arguments: Mapping[str, Any], lora_name: str | None
    ) -> None:
        """`arguments` are the other ones of `Producer.publish`."""
        self.version = version
        self.lora_name = lora_name
        self._native = producer._native
        self._native.invite_to_snapshots(True)
        try:
            delivery = producer.publish(version=version, wait=False, **arguments)
        finally:
            self._native.invite_to_snapshots(False)
        self._open: _native.Delivery | None = delivery._native

    @property
    def has_ended(self) -> bool:
        """Whether the open offer is over, as when a newer snapshot has overwritten this one."""
        return self._open is None or self._open.done()

    def offer(self, invite: BeforeOffer, is_last: bool = True) -> Report:
        """As a `publish` with `before_offer`. Raises `SupersededError` if the snapshot is gone.

        Unless it `is_last`, the trainer's other ranks wait, and no newer snapshot comes between.
        """
        delivery, self._open = self._open or self._native.offer_again(self.version), None
        if (listing := delivery.await_offer()) is not None:
            try:
                invite(listing)
            finally:
                self._open = delivery.end_inviting(not is_last)
                delivery.await_offer()
        return conclude(delivery.wait(0), 0.0)

    def decline(self) -> None:
        """Ends the offer that is open, if any, with nobody invited."""
        if self._open is not None:
            with suppress(Error):
                self.offer(lambda _: None)
