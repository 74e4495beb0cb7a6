"""Takes updates into a model that has a `load_weights`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

from weightsync._consumer.update import TensorInfo, Update
from weightsync._errors import InvalidError, MismatchError
from weightsync._recorder import messages
from weightsync._recorder.coverage import Need
from weightsync._recorder.destinations import MOST_STAGED, Destinations, places_of, staged_bytes
from weightsync._recorder.dry_run import Tensors
from weightsync._recorder.loading import Loading
from weightsync._recorder.model_state import Outline, Weight, preserved, weights_of
from weightsync._recorder.recording import Recording, record
from weightsync._recorder.strides import storage_of
from weightsync.layouts._layout import Patterns, _matcher

if TYPE_CHECKING:
    from weightsync._consumer.update import Batch

# Checkpoints have these tables, which every engine computes for itself.
_COMPUTED = _matcher(
    "*.inv_freq,*.cos_cached,*.sin_cached,*.position_ids,*.num_batches_tracked,"
    "*.attn.bias,*.attention.bias,*.masked_bias"
)
_LONGEST_UPDATE = 600.0


class Recorder:
    """Records what `model.load_weights` does with an update's tensors, and replays that.

    The loader takes an iterable of (name, tensor). It is recorded on tensors without data, which
    leaves the model as it is, and again whenever the tensors or the model change. `ignore` matches
    the model's weights that no checkpoint fills, and `spare` the tensors that it may do without.
    """

    def __init__(self, model: Any, *, ignore: Patterns = (), spare: Patterns = ()) -> None:
        if not (hasattr(model, "named_modules") and hasattr(model, "load_weights")):
            kind = type(model).__name__
            raise InvalidError(f"expected a torch.nn.Module with a load_weights, not a {kind}")
        self.model = model
        self._is_ignored = _matcher(ignore)
        self._is_listed_spare = _matcher(spare)
        self._spoilt: set[str] = set()
        """The weights that a failed update may have written."""
        self._recording: Recording | None = None
        self._outline: Outline | None = None
        self._unused: list[int] = []
        self._left_alone: list[Weight] = []
        """The weights that the recording does not write, and `ignore` excuses."""
        self._why_no_replay = ""
        self._iterator_source: object = None
        """The consumer whose last update came from an iterator, and was the recorded one."""
        self._destinations: Destinations | None = None
        self._addresses: list[int] = []

    # ---- What an engine's adapter may override ----

    _writes_before_start = True
    """Whether `_start` only changes how the model views its memory. It then follows the copies, so
    an update that fails before its first write leaves the model able to serve."""

    _notes: tuple[str, ...] = ()
    """Attributes in which the loader only keeps track of itself, so a replay need not set them."""

    def _load_weights(self, tensors: Tensors) -> Any:
        return self.model.load_weights(tensors)

    def _start(self, recording: Recording | None) -> None:
        """Makes the model ready for its loader. There is no recording of an unknown iterator."""

    def _finish(self, recording: Recording | None) -> None:
        """Makes it ready to serve."""

    def _unwind(self) -> None:
        """After a failure between those two, makes it ready for the next `_start`."""

    @contextmanager
    def _seeming_started(self) -> Iterator[None]:
        """`_start` for a dry run. Writes are left out, and the model's attributes are put back."""
        yield

    def _need(self, weight: Weight) -> Need:
        return Need(0 if self._is_ignored(weight.name) or _COMPUTED(weight.name) else None)

    def _is_spare(self, name: str) -> bool:
        return self._is_listed_spare(name) or _COMPUTED(name)

    def _tied_embedding(self) -> Any:
        """The weight that the model also uses as its head, if that has no name of its own."""

    def _why_only_loader(self) -> str:
        """Why no copy may be replayed, if that is so."""
        return ""

    def _check_partial(self, recording: Recording | None) -> None:
        """Raises unless the weights that it leaves out will keep their values."""

    def _check_left_alone(self, weights: list[Weight], recording: Recording) -> None:
        """Raises unless these ignored weights have good values, and will keep them."""

    # ---- Recording ----

    def _give_to_loader(self, tensors: Tensors) -> Any:
        """Some loaders fail at a name that they do not know, even a spare one."""
        own = {weight.name for weight in weights_of(self.model)}

        def is_given(pair: tuple[str, Any]) -> bool:
            return pair[0] in own or not self._is_listed_spare(pair[0])

        return self._load_weights(filter(is_given, tensors))

    @contextmanager
    def _as_for_loading(self) -> Iterator[None]:
        with preserved(self.model), self._seeming_started():
            yield

    def _record(self, tensors: Sequence[TensorInfo]) -> Recording:
        last = self._recording
        is_known = last and (last.tensors is tensors or last.tensors == tensors)
        if last and is_known and self._outline and self._outline.is_current():
            # The next comparison is then one of identity.
            last.tensors = tensors
            return last
        self._recording = self._destinations = self._iterator_source = None
        with self._as_for_loading():
            head = self._tied_embedding()
            made = record(self.model, self._give_to_loader, tensors, self._need, head, self._notes)
        self._recording, self._outline = made, Outline(self.model, made.consulted)
        self._unused = [i for i in made.unused if not self._is_spare(tensors[i].name)]
        written = _weights_written(made)
        unwritten = (each for each in weights_of(self.model) if each.name not in written)
        self._left_alone = [each for each in unwritten if self._is_ignored(each.name)]
        self._why_no_replay = self._why_only_loader()
        if not self._why_no_replay and staged_bytes(made) > MOST_STAGED:
            self._why_no_replay = f"too many to set aside: {_why_loaded(made)}"
        return made

    def _check_full(self, recording: Recording) -> None:
        if recording.refusal:
            raise MismatchError(recording.refusal)
        if self._left_alone:
            if spoilt := [each.name for each in self._left_alone if each.name in self._spoilt]:
                raise messages.spoilt(spoilt)
            self._check_left_alone(self._left_alone, recording)

    def _approve(self, update: Update, tensors: Sequence[TensorInfo]) -> Recording:
        if not tensors:
            raise MismatchError(f"version {update.version} has no tensors")
        recording = self._record(tensors)
        if update.partial:
            self._check_partial(recording)
        else:
            self._check_full(recording)
        if names := [tensors[index].name for index in update.find_unused(self._unused)]:
            weights = [weight.name for weight in weights_of(self.model)]
            raise messages.unused(names, names[0] in recording.read_in_part, weights)
        return recording

    def check(self, update: Update, *, seconds: float = _LONGEST_UPDATE) -> None:
        """Refuses the update, and raises, if `apply` would for its names or shapes.

        It writes nothing, so the model may go on serving, and the next `poll` gives the update
        again. Every rank of a replica must call it, or none.
        """
        with _aborting(update, seconds):
            if (tensors := update._listing()) is not None:
                self._approve(update, tensors)

    # ---- Writing ----

    def apply(self, update: Update, *, seconds: float = _LONGEST_UPDATE) -> None:
        """Writes the update into the model and commits it, within `seconds`.

        It raises `MismatchError` unless every weight is written whole, and every tensor is used by
        some rank of the replica. With an iterator that has no list, that shows only afterwards.
        """
        is_expected = self._is_expected(update)
        self._iterator_source = None
        with _aborting(update, seconds):
            tensors = update._listing()
            if tensors is not None:
                recording = self._approve(update, tensors)
            elif is_expected and self._recording:
                recording = self._record(self._recording.tensors)
            else:
                recording = None
                if update.partial:
                    self._check_partial(None)
            if recording and not self._why_no_replay:
                with self._noting_damage(update, lambda: recording):
                    self._replay(update, recording)
                    update.commit()
            else:
                self._load(update, recording if tensors else None)
        if tensors is None and not update.partial:
            self._iterator_source = update._consumer

    def _is_expected(self, update: Update) -> bool:
        """Whether an update with no list is taken to have the recorded tensors."""
        return self._iterator_source is update._consumer and not update.partial

    @contextmanager
    def _noting_damage(self, update: Update, written_by: Callable[[], Recording]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            update.abort(error)
            if update._consumer.dirty:
                try:
                    self._spoilt |= _weights_written(written_by())
                except MismatchError:
                    self._spoilt |= {weight.name for weight in weights_of(self.model)}
            raise
        if self._spoilt and self._recording and not update.partial:
            self._spoilt -= _weights_written(self._recording)

    @contextmanager
    def _started(self, update: Update, recording: Recording | None) -> Iterator[None]:
        try:
            self._start(recording)
            yield
        except BaseException as error:
            # The trainer need not wait for the unwinding.
            update.abort(error)
            self._destinations = None
            self._unwind()
            raise

    def _replay(self, update: Update, recording: Recording) -> None:
        is_listed = update._listing() is not None
        if self._writes_before_start:
            destinations = self._bind_before_start(recording)
            self._write(update, destinations)
        else:
            update.begin()
        with self._started(update, recording):
            if not self._writes_before_start:
                destinations = self._bind(recording)
                self._write(update, destinations)
            elif places_of(recording) != destinations.places:
                raise MismatchError("the engine moved its weights while they were written")
            destinations.fill_padding()
            if recording.calls_loader:
                loading = Loading(self.model, self._give_to_loader, _in_ties(recording))
                loading.run([list(destinations.staged.items())])
                loading.check_ties(recording.tied)
            self._finish(recording)
        if not is_listed:
            self._confirm_iterator(update, recording)
        update.report_loader(len(recording.loaded), _why_loaded(recording))
        self._let_go_of_moved()

    def _bind(self, recording: Recording) -> Destinations:
        if self._destinations is None or self._destinations.places != places_of(recording):
            self._destinations = Destinations(recording)
        return self._destinations

    def _bind_before_start(self, recording: Recording) -> Destinations:
        self._let_go_of_moved()
        if self._destinations is None:
            with self._as_for_loading():
                self._destinations = Destinations(recording)
        return self._destinations

    def _let_go_of_moved(self) -> None:
        """Views of memory that the model has given up would keep it allocated."""
        addresses = self._outline.addresses() if self._outline else []
        if addresses != self._addresses:
            self._destinations, self._addresses = None, addresses

    def _write(self, update: Update, destinations: Destinations) -> None:
        # The names are checked against the recording, which knows more than the library.
        update.apply(destinations.shards, strict=False, cast=True)

    def _confirm_iterator(self, update: Update, replayed: Recording) -> None:
        arrived = update._listing() or ()
        recording = self._approve(update, arrived)
        if recording is not replayed and _writes_of(recording) != _writes_of(replayed):
            changed = sorted({each.name for each in {*arrived} ^ {*replayed.tensors}})
            raise MismatchError(
                f"the iterator was taken to give the same tensors as last time, but "
                f"{messages.some(changed)} changed; send the update again"
            )

    def _load(self, update: Update, recording: Recording | None) -> None:
        """With no recording, one is made afterwards, to find what the loader left out."""
        self._destinations = None
        why = self._why_only_loader() or (
            self._why_no_replay if recording else "the iterator's tensors were not known ahead"
        )
        # Not borrowed: a loader may hold a tensor until its partner comes.
        batches: Iterator[Batch] = update.batches(framework="torch")
        first = next(batches, None)
        if first is None:
            raise MismatchError(f"version {update.version} has no tensors")
        may_be_tied = _in_ties(recording) if recording else _may_be_tied_in(self.model)
        loading = Loading(self.model, self._give_to_loader, may_be_tied)
        with self._noting_damage(update, lambda: recording or self._record(loading.given)):
            with self._started(update, recording):
                loading.run(chain([first], batches))
                self._finish(recording)
            approved = recording or self._approve(update, update._listing() or ())
            loading.check_ties(approved.tied)
            update.report_loader(len(approved.tensors), why)
            update.commit()


@contextmanager
def _aborting(update: Update, seconds: float) -> Iterator[None]:
    try:
        update.hold(seconds)
        yield
    except BaseException as error:
        update.abort(error)
        raise


def _may_be_tied_in(model: Any) -> Callable[[str], bool]:
    """A head may have no weight of its own, so every name outside the layers may be tied too."""
    homes = {weight.name: storage_of(weight.tensor) for weight in weights_of(model)}
    counts = Counter(homes.values())
    shared = {name for name, home in homes.items() if counts[home] > 1}
    return lambda name: name in shared or not any(map(str.isdigit, name.split(".")))


def _weights_written(recording: Recording) -> set[str]:
    return {weight.name for weight, _ in recording.layouts}


def _in_ties(recording: Recording) -> Any:
    return {*recording.tied, *recording.tied.values()}.__contains__


def _why_loaded(recording: Recording) -> str:
    """For the commonest reasons."""
    examples = {why: name for name, why in reversed(recording.loaded.items())}
    counts = Counter(recording.loaded.values()).most_common(3)
    return "; ".join(f"the loader {why} ({count} like {examples[why]})" for why, count in counts)


def _writes_of(recording: Recording) -> tuple[set[Any], set[TensorInfo]]:
    """In terms that do not depend on the dry run."""
    names = {view.storage: weight.name for weight, view in recording.layouts}
    copies = {
        (*copy[:2], names[copy.target.storage], *copy.target[1:]) for copy in recording.copies
    }
    return copies, {each for each in recording.tensors if each.name in recording.loaded}
