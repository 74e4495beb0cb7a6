"""The publishes of one update: its weights, and before an adapter any base that an engine lacks.

Only rank 0 knows the engines, and each rank knows only its own part of the base. A publish that one
rank gives up fails on all of them with its reason, so that is how they come to the same decision.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial as bind
from typing import Any

from weightsync._errors import AbortedError, Error
from weightsync._producer.producer import BeforeOffer, Producer
from weightsync._report import Report
from weightsync.integrations._driver import workers as _workers
from weightsync.integrations._driver.engine import Base
from weightsync.integrations._driver.lora_base import PROMISE, BaseSource
from weightsync.integrations._driver.outgoing import Outgoing, Refused
from weightsync.integrations._driver.progress import Progress
from weightsync.integrations._driver.round import CONSUMER_FAULTS, Round
from weightsync.integrations._driver.snapshot import Snapshot

_NEW_BASE = "the trainer has a new base under its adapter"
_BASE_FIRST = "the base must go before its adapter"


class Publisher:
    def __init__(self, producer: Producer, outgoing: Outgoing, is_staged: bool) -> None:
        self._why_no_base = "apply = atomic" if is_staged else ""
        self._producer = producer
        self._outgoing = outgoing
        self._checksum: object = None
        """Of this rank's part of the base, at the last update of an adapter."""
        self._identity = ""
        """Of that base, for the engines. It is new unless all ranks have found theirs unchanged."""
        self._holders: set[int] = set()
        """The consumers whose workers hold that base. A restarted worker has another consumer."""

    def _publish(
        self, current: Round, weights: Any, options: Mapping[str, Any], offer: BeforeOffer
    ) -> Report:
        assert current.version is not None
        arguments, lora_name = self._outgoing.choose(weights, options, self._why_no_base)
        for progress in current.engines:
            progress.engine.lora_name = lora_name
        report: Report = self._producer.publish(
            version=current.version, before_offer=offer, **arguments
        )
        return report

    def publish(self, current: Round, weights: Any, options: Mapping[str, Any]) -> Report:
        assert current.version is not None
        holders, self._holders = self._holders, set()
        identity, self._identity = self._identity, uuid.uuid4().hex
        terms = current.version, bool(options.get("partial"))
        publish = bind(self._publish, current, weights, options)
        base = self._outgoing.base_under(weights)
        if base is None or self._why_no_base:
            return publish(bind(current.offer, *terms))
        lacking: list[Progress] = []

        def offer_if_held(listing: int) -> None:
            self._identity = identity
            # An adapter that does not fit must be refused before its base is written.
            current.check(*terms, listing)
            lacking.extend(self._lacking(current, holders))
            if lacking:
                raise AbortedError(_BASE_FIRST)
            current.offer(*terms, listing)

        def publish_if_held() -> Report | None:
            try:
                return publish(offer_if_held)
            except Error as error:
                if _BASE_FIRST not in str(error):
                    raise
            return None

        try:
            if self._has_changed(base):
                self._producer.publish(Refused(AbortedError(_NEW_BASE)), version=current.version)
            report = publish_if_held()
        except Error as error:
            if _NEW_BASE not in str(error):
                raise
            holders.clear()
            identity = uuid.uuid4().hex
            report = publish_if_held()
        if report is None:
            self._publish_base(current, base, lacking)
            report = publish(bind(current.offer, *terms))
        return report

    def take_snapshot(self, weights: Any, version: int, options: Mapping[str, Any]) -> Snapshot:
        self._holders = set()
        arguments, lora_name = self._outgoing.choose(weights, options, "wait=False")
        return Snapshot(self._producer, version, arguments, lora_name)

    def _has_changed(self, base: BaseSource) -> bool:
        last, self._checksum = self._checksum, None
        # A base that cannot be read fails in its publish, where the other ranks hear of it.
        with suppress(Exception):
            self._checksum = base.checksum()
        return last is None or self._checksum != last

    def _lacking(self, current: Round, holders: set[int]) -> list[Progress]:
        status = self._producer.status()

        def holds(progress: Progress) -> bool:
            ids = {row.id for row in _workers.connected(status, progress.engine.name)}
            return len(ids) >= max(progress.workers, 1) and ids <= holders

        return [each for each in current.engines if not each.failure and not holds(each)]

    def _publish_base(self, current: Round, base: BaseSource, lacking: list[Progress]) -> None:
        """The engines stay paused, and name no version, until they have the adapter too."""
        assert current.version is not None
        part = current.part(lacking)
        deadlines = [each.engine.deadlines for each in lacking]
        for each in lacking:
            each.engine.deadlines = replace(each.engine.deadlines, set_version=None)
            each.engine._base = Base(self._identity, base.adapter_name)
        report = None
        try:
            report = self._publish(part, base, {}, bind(part.offer, current.version, False))
        except CONSUMER_FAULTS as error:
            # The engines that had the base can still take the adapter.
            if (report := error.report) is None:
                raise
        finally:
            part.end_transfer(report)
            for each, own in zip(lacking, deadlines, strict=True):
                each.engine.deadlines, each.engine._base = own, None
        current.base_transfer = report
        part.conclude_base()
        for each in lacking:
            if each.failure and each.failure[0] == "check":
                reason = f"it refused the base under the adapter: {each.failure[1]}; {PROMISE}"
                each.failure = "check", reason

    def note_outcome(self, engines: list[Progress]) -> None:
        """After any other update, and after any failure, an engine's base counts as unknown."""
        served = (each for each in engines if each.engine.lora_name and not each.failure)
        self._holders = {consumer for each in served for consumer in each.consumers}
