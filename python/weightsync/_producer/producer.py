"""The trainer's side."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Literal, Protocol, overload

from weightsync import _native
from weightsync._checks import checked_integer, checked_numbers
from weightsync._errors import (
    CancelledError,
    InvalidError,
    UnsupportedError,
    reason_for_peer,
)
from weightsync._handle import Handle, Path
from weightsync._producer.delivery import Delivery
from weightsync._producer.iterator_origins import Ties, check_ties
from weightsync._producer.iterator_sender import IteratorSender, Transform, list_pairs
from weightsync._producer.tensor_list import Declared, TensorList, TensorListReader
from weightsync._report import Report, conclude
from weightsync._status import ConsumerStatus, Overview, make_overview, make_status
from weightsync._tensors.source import Source
from weightsync._tensors.values import Tensor
from weightsync._tensors.weight_changes import checking_changes, has_other_threads
from weightsync._tensors.weights import (
    ComputedWeights,
    TensorTable,
    Weights,
    WeightsReader,
    is_listable,
    is_module,
)

BeforeOffer = Callable[[int], object]

_MOST_CONSUMERS = 65536


def _checked_version(version: int) -> int:
    return checked_integer("version", version, -(2**63))


def _checked_terms(version: int, partial: bool, consumers: int | None) -> tuple[int, bool, int]:
    quorum = 0 if consumers is None else checked_integer("consumers", consumers, 1, _MOST_CONSUMERS)
    return _checked_version(version), partial, quorum


def _check_source(weights: object, transform: object) -> None:
    if weights is None:
        raise InvalidError("there is nothing to publish: pass weights, or register them first")
    if transform is not None and not callable(transform):
        raise InvalidError(f"transform must be callable, not a {type(transform).__name__}")


def _is_at_hand(weights: object) -> bool:
    """Whether all its tensors exist at once, so that it can be gone through again."""
    comes_singly = isinstance(weights, Iterator | ComputedWeights)
    return is_module(weights) or (isinstance(weights, Sized) and not comes_singly)


def _check_before_offer(before_offer: object, wait: bool) -> None:
    if before_offer is None:
        return
    if not callable(before_offer) or inspect.iscoroutinefunction(before_offer):
        raise InvalidError(f"before_offer must be a plain function, not {before_offer!r}")
    if not wait:
        raise UnsupportedError(
            "before_offer needs wait=True: a snapshot is offered in the background, and to every "
            "consumer"
        )


class _Watcher(Protocol):
    """See `metrics.export`."""

    def watch(self, publish: Callable[[], Report | Delivery]) -> Report | Delivery:
        """Calls it once, and gives or raises what it does."""


class Producer(Handle[_native.Producer]):
    """Binds an endpoint, and publishes versions of some weights to the consumers there.

    Every setting is a keyword argument, and `config` names a YAML or INI file of them. One thread
    at a time may use a producer; any may call `status`, `invite` and `drop`.
    """

    def __init__(
        self, endpoint: str | None = None, *, config: Path | None = None, **settings: object
    ) -> None:
        super().__init__(_native.Producer, config, {"endpoint": endpoint, **settings})
        self._endpoint = self._native.endpoint()
        self._is_alone = self.setting("world_size") in ("1", "auto")
        self._passed = WeightsReader(writable=False, alone=self._is_alone)
        self._kept = WeightsReader(writable=False, alone=self._is_alone)
        self._declared = TensorListReader(self._streams, alone=self._is_alone)
        self._registered: Weights | None = None
        self._registered_table: _native.Table | None = None
        self._watcher: _Watcher | None = None
        self._paused_since: dict[str, float] = {}
        """By the name of each engine that a driver has paused."""
        self._hidden_ties: Ties = []
        """Those that the last full update did not show, since its tensors went one at a time."""

    @property
    def endpoint(self) -> str:
        """What consumers should connect to, with the real port if 0 was asked for."""
        return self._endpoint

    @overload
    def publish(
        self,
        weights: Weights | Iterable[tuple[str, Tensor]] | None = None,
        *,
        version: int,
        partial: bool = False,
        consumers: int | None = None,
        transform: Transform | None = None,
        tensors: TensorList | None = None,
        before_offer: BeforeOffer | None = None,
        wait: Literal[True] = True,
    ) -> Report: ...

    @overload
    def publish(
        self,
        weights: Weights | Iterable[tuple[str, Tensor]] | None = None,
        *,
        version: int,
        partial: bool = False,
        consumers: int | None = None,
        transform: Transform | None = None,
        tensors: TensorList | None = None,
        before_offer: BeforeOffer | None = None,
        wait: Literal[False],
    ) -> Delivery: ...

    @overload
    def publish(
        self,
        weights: Weights | Iterable[tuple[str, Tensor]] | None = None,
        *,
        version: int,
        partial: bool = False,
        consumers: int | None = None,
        transform: Transform | None = None,
        tensors: TensorList | None = None,
        before_offer: BeforeOffer | None = None,
        wait: bool,
    ) -> Report | Delivery: ...

    def publish(
        self,
        weights: Weights | Iterable[tuple[str, Tensor]] | None = None,
        *,
        version: int,
        partial: bool = False,
        consumers: int | None = None,
        transform: Transform | None = None,
        tensors: TensorList | None = None,
        before_offer: BeforeOffer | None = None,
        wait: bool = True,
    ) -> Report | Delivery:
        """Sends one version, and returns once enough consumers have committed it.

        `weights` is a module, a mapping, or an iterable of (name, tensor) that is run once, to its
        end even if the update fails. Without it, the registered weights are sent. Tensors are read
        after the work on PyTorch's current stream. With `world_size` above 1, every rank calls it
        with its own shards, and all get the same report or all fail.

        `partial` declares that these are the only tensors that changed since the last publish.
        `consumers` replaces the setting of that name for this version.
        `transform(name, tensor)` gives what to send in each one's place: a tensor, a (name, tensor)
        pair, several pairs, or None for nothing.
        `tensors` lists what an iterator or a transform will give, in order, so that consumers know
        it in advance: rows of (name, dtype, shape), or a module or a mapping with such tensors.
        Each of several ranks lists its own shards. There an iterator or a transform needs the list.

        `before_offer(listing)` makes the update one by invitation; see `invite`. It is called once,
        on rank 0, when the weights have been checked and nobody has been offered them. `listing`
        stays the same for as long as the names, dtypes and shapes do, and is 0 for an iterator with
        no list. It may take as long as it needs, and an exception in it aborts the update.

        With `wait=False` it returns a `Delivery` as soon as it has copied the weights. That
        snapshot is sent in the background, and then to every consumer that joins late.
        """
        arguments = weights, (version, partial, consumers), transform, tensors, before_offer, wait
        if self._watcher is None:
            return self._publish(*arguments)
        return self._watcher.watch(lambda: self._publish(*arguments))

    def _publish(
        self,
        weights: Any,
        terms: tuple[int, bool, int | None],
        transform: Transform | None,
        tensors: TensorList | None,
        before_offer: BeforeOffer | None,
        wait: bool,
    ) -> Report | Delivery:
        source = self._registered if weights is None else weights
        version, partial, _ = terms
        revision = self._native.revision()
        sender = None
        try:
            if transform is None and is_listable(source):
                return self._publish_listed(weights, terms, tensors, before_offer, wait)
            with self._declining(version, wait):
                _check_source(source, transform)
                self._ask_source(source)
            if isinstance(source, ComputedWeights) and wait and not self._is_alone:
                # A rank that had failed above would leave the others in a collective call.
                with self._native as native:
                    native.meet_ranks(bool(partial))
            with self._declining(version, wait):
                items = self._iterate(source)
            sender = IteratorSender(
                items,
                transform,
                are_all_at_hand=_is_at_hand(source),
                partial_of=self._hidden_ties if partial else None,
            )
            list_ahead = functools.partial(self._list_ahead, source, transform, tensors, wait)
            return self._publish_iterator(sender, list_ahead, terms, before_offer, wait)
        except BaseException:
            # The trainer has these values all the same, and no consumer may go on without them.
            names = self._names_meant(source, sender) if partial else None
            self._native.note_failure(revision, names)
            raise

    def _ask_source(self, weights: object, is_publish: bool = True) -> None:
        if isinstance(weights, Source):
            weights._check_producer(self.setting, is_publish)
        if is_publish:
            is_part = isinstance(weights, Source) and weights._is_part_of_model
            self._native.allow_unused_patterns(is_part)

    @contextlib.contextmanager
    def _declining(self, version: int, wait: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._native:
                self._decline(error, version, wait)
            raise

    @staticmethod
    def _names_meant(source: object, sender: IteratorSender | None) -> list[str] | None:
        """All that a publish which failed would have sent, or None if that is not known."""
        if sender is not None:
            return sender.all_names()
        with contextlib.suppress(Exception):
            return WeightsReader(writable=False).listing(source)[0]
        return None

    def _publish_listed(
        self,
        weights: Weights | None,
        terms: tuple[int, bool, int | None],
        tensors: TensorList | None,
        before_offer: BeforeOffer | None,
        wait: bool,
    ) -> Report | Delivery:
        started = time.perf_counter()
        source = self._registered if weights is None else weights
        with self._native as native:
            try:
                _check_before_offer(before_offer, wait)
                if tensors is not None:
                    raise InvalidError(
                        "tensors= lists what an iterator or a transform will give; a module or a "
                        "mapping is its own list"
                    )
                self._ask_source(source)
                if wait:
                    native.alert()
                found = self._register(source) if weights is None else self._passed.read(source)
                options = *_checked_terms(*terms), self._streams.after(found.place)
                if not options[1]:
                    self._hidden_ties = []
                elif self._hidden_ties:
                    check_ties(self._hidden_ties, set(found.rows.names))
            except Exception as error:
                self._decline(error, terms[0], wait)
                raise
            table = None if weights is None else found.table
            may_change = before_offer is not None or has_other_threads()
            with checking_changes(found) if may_change else contextlib.nullcontext() as check:
                if not wait:
                    return Delivery(native.snapshot(options, table, check), options[0])
                checking = time.perf_counter() - started
                outcome = native.publish(options, table, before_offer, check)
        return conclude(outcome, checking)

    def _decline(self, error: Exception, version: int, wait: bool) -> None:
        """The other ranks would wait for this one, and then take its next publish for this one."""
        if self._is_alone or isinstance(error, CancelledError):
            return
        if wait:
            self._native.decline(reason_for_peer(error))
            return
        with contextlib.suppress(InvalidError):
            self._native.begin_snapshot((_checked_version(version), False, 0, 0))
            self._native.abort(reason_for_peer(error))

    def _iterate(self, weights: Any) -> Iterator[Any]:
        if isinstance(weights, Mapping):
            return iter(weights.items())
        if is_module(weights):
            return zip(*self._passed.listing(weights), strict=True)
        is_sequence_of_other = isinstance(weights, str | bytes) or hasattr(weights, "__dlpack__")
        if is_sequence_of_other or not isinstance(weights, Iterable):
            raise InvalidError(
                "weights must be a torch.nn.Module, a mapping or an iterable of (name, tensor), "
                f"not a {type(weights).__name__}"
            )
        return iter(weights)

    def _list_ahead(
        self, source: Any, transform: Transform | None, tensors: TensorList | None, wait: bool
    ) -> Declared | None:
        """What the weights will give. Only a snapshot or a producer of one rank can do without."""
        if tensors is not None and not wait:
            raise InvalidError(
                "tensors= needs wait=True: a snapshot is offered with its list anyway"
            )
        if tensors is None and transform is None and wait and isinstance(source, ComputedWeights):
            tensors = source.tensors
        if tensors is not None:
            return self._declared.read(tensors)
        if self._is_alone or not wait:
            return None
        if transform is not None or not _is_at_hand(source):
            raise UnsupportedError(
                "the ranks of a producer plan from a list of their tensors, and an iterator or a "
                "transform is run only once; list what it gives on this rank in tensors=, as "
                "tensors=model does for the model's own shards, or publish it with wait=False"
            )
        return self._declared.read(list_pairs(self._iterate(source)))

    def _publish_iterator(
        self,
        sender: IteratorSender,
        list_ahead: Callable[[], Declared | None],
        terms: tuple[int, bool, int | None],
        before_offer: BeforeOffer | None,
        wait: bool,
    ) -> Report | Delivery:
        try:
            # Ctrl-C may come between any two calls, so nothing lies between a step and its undoing.
            with self._native as native:
                try:
                    try:
                        # First, since listing a source may make collective calls on every rank.
                        declared = list_ahead()
                        options = *_checked_terms(*terms), 0
                        _check_before_offer(before_offer, wait)
                    except Exception as error:
                        self._decline(error, terms[0], wait)
                        raise
                    if not wait:
                        native.begin_snapshot(options)
                    elif declared is None:
                        native.begin(options, before_offer)
                    else:
                        native.begin(options, before_offer, *declared)
                    has_shards = declared is not None and declared.parts is not None
                    sender.send(native, self._streams, has_shards or not self._is_alone)
                    if not options[1]:
                        self._hidden_ties = sender.sources.ties
                    if not wait:
                        return Delivery(native.finish_snapshot(), options[0])
                    outcome = native.finish()
                except BaseException as error:
                    native.abort(reason_for_peer(error))
                    raise
        except Exception:
            sender.drain()
            raise
        return conclude(outcome, 0.0)

    def status(self) -> list[ConsumerStatus]:
        """What the producer knows of each consumer. It asks none of them, and never waits."""
        return [make_status(raw) for raw in self._native.survey()]

    def _overview(self) -> Overview | None:
        """None once it is closed. Any thread."""
        return make_overview(self._native.overview())

    def _mark_paused(self, engine: str, is_paused: bool) -> None:
        """For `weightsync status` and the metrics. Any thread."""
        if is_paused:
            self._paused_since.setdefault(engine, time.monotonic())
        else:
            self._paused_since.pop(engine, None)
        self._native.mark_paused(engine, is_paused)

    def invite(self, ids: Iterable[int], *, awaited: bool = True) -> None:
        """Offers the open update, which must have a `before_offer`, to these consumers.

        Once that has returned, sending starts when all that are `awaited` have accepted or failed,
        and `accept_grace` later if others are undecided. From then on this does nothing.
        """
        self._native.invite(checked_numbers("ids", ids), awaited)

    def drop(self, ids: Iterable[int], reason: str) -> None:
        """Fails these consumers and their replicas in the open update, short of their commit.

        If one is waiting in `poll`, that call raises `AbortedError` with the reason.
        """
        self._native.drop(checked_numbers("ids", ids), reason_for_peer(reason))

    def register(self, weights: Weights) -> None:
        """Names the module or mapping that `publish` sends when it is given none.

        Consumers on this host may then map its GPU memory and copy straight from it, which also
        lets them write to it, unless it is in expandable segments. The storages are kept alive
        until `unregister` or `close`. Tensors that are later replaced, moved or given other memory
        are noticed, and registered anew.
        """
        with self._native:
            self._ask_source(weights, is_publish=False)
            self._register(weights)
            self._registered = weights

    def _register(self, weights: Weights) -> TensorTable:
        found = self._kept.read(weights, is_kept=self._registered_table is not None)
        if found.table is not self._registered_table:
            self._registered_table = None
            self._native.register(found.table, found.owners)
            self._registered_table = found.table
        return found

    def unregister(self) -> None:
        """Returns once no consumer maps the registered weights. If it raises, they are kept."""
        with self._native as native:
            self._registered_table = None
            native.unregister()
            self._registered = None

    def release(self) -> None:
        """Frees the rings and snapshots once no consumer maps them. The next update makes more."""
        with self._native as native:
            native.release()

    def close(self) -> None:
        super().close()
        self._registered = None

    def __repr__(self) -> str:
        return f"<weightsync.Producer on {self._endpoint!r}>"
