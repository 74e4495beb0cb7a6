"""The consumer in one of SGLang's workers. Importing this does not import SGLang."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from weightsync import __version__
from weightsync._consumer.consumer import Consumer
from weightsync._errors import AbortedError, InvalidError, MismatchError
from weightsync.integrations import _inspection
from weightsync.integrations._lora import check_base, read
from weightsync.integrations._models import DAMAGED, RESTARTED, TAKEN, check_same_release
from weightsync.integrations._polling import polled
from weightsync.integrations._staging import StagingConsumer, open_consumer

if TYPE_CHECKING:
    from weightsync.integrations.sglang._model import SglangRecorder

LOADER = "weightsync.integrations.sglang.load"


class Worker:
    """The hooks keep its public flags true to what SGLang does to the weights."""

    def __init__(self) -> None:
        self.has_written = False
        """In the present request."""
        self.is_damaged = False
        self.is_released = False
        """The weights' addresses are unmapped, so a write would end the CUDA context."""
        self.is_discarded = False
        """They were released with no copy kept, and have not been loaded since."""
        self.is_replaced = False
        """One of SGLang's own routes has written to them since our last full update."""
        self.is_held: bool | None = None
        """It refuses requests. None until anything has changed that since the start."""
        self.lora_manager: Any = None
        self._has_weights = False
        self._has_taken_model = False
        """Through the present consumer, whose trainer then counts on those weights."""
        self._is_from_checkpoint: bool | None = None
        self._has_defaults = True
        self._spoilt: set[str] = set()
        """The recorder's, which must outlive it."""
        self._consumer: Consumer | None = None
        self._connection_id: str | None = None
        self._options: dict[str, Any] = {}
        self._recorder: SglangRecorder | None = None

    def note_checkpoint(self, is_held: bool) -> None:
        """Whether the weights that no update writes are a checkpoint's from now on."""
        self._is_from_checkpoint = self._has_defaults = self._has_weights = is_held
        self._spoilt.clear()

    @property
    def staging(self) -> StagingConsumer | None:
        return self._consumer if isinstance(self._consumer, StagingConsumer) else None

    def run(self, model: Any, device: Any, step: str, **arguments: Any) -> None:
        connection_id = arguments.pop("connection_id", None)
        if step == "connect":
            self._connect(device, **arguments)
            self._connection_id = connection_id
        elif step == "inspect":
            self._inspect(model, device, **arguments)
        elif step == "hold":
            self.is_held = True
        elif self._consumer is not None and connection_id not in (None, self._connection_id):
            # An earlier driver would give its version's name to a later one's weights.
            raise AbortedError(TAKEN)
        elif step == "cancel":
            self._cancel()
        elif step == "confirm":
            if self._consumer is None:
                raise AbortedError(RESTARTED)
        elif step == "prepare":
            self._prepare(model, device, **arguments)
        else:
            self._poll(model, device, step == "transfer", **arguments)

    def _prepare(
        self, model: Any, device: Any, tensors: list[Any] | None, is_partial: bool, is_adapter: bool
    ) -> None:
        if self.staging is None:
            raise InvalidError("this worker has not been connected with apply = atomic")
        self._check_weights(is_partial)
        recorder = None if is_adapter else self._recorder_of(model, device)
        self.staging.prepare(recorder, tensors, is_partial, "lower --mem-fraction-static")

    def _poll(
        self,
        model: Any,
        device: Any,
        writes: bool,
        unused_by_all: list[int] | None = None,
        **arguments: Any,
    ) -> None:
        """`unused_by_all` is for the second check of a staged version."""
        if self.staging and writes:
            self.staging.check_agreed()
        elif self.staging:
            self.staging.unused_by_all = unused_by_all
        if unused_by_all == []:
            return
        if "lora_name" in arguments:
            self._take_adapter(writes, **arguments)
        else:
            self._take(model, device, writes, **arguments)

    def _connect(self, device: Any, settings: dict[str, Any], options: dict[str, Any]) -> None:
        from sglang.srt.runtime_context import get_model, get_parallel

        parallel, engine = get_parallel(), settings["name"]
        place = {"replica": engine, "rank": parallel.tp_rank, "world_size": parallel.tp_size}
        settings = {"device": device, **settings, **place, "name": f"{engine}/{parallel.tp_rank}"}
        consumer = open_consumer(settings)
        if self._consumer is not None:
            self._consumer.close()
        self._consumer, self._has_taken_model = consumer, False
        if self._is_from_checkpoint is None:
            self.note_checkpoint(get_model().load_format != "dummy")
        if options != self._options:
            self._options, self._recorder = options, None

    def _inspect(
        self, model: Any, device: Any, release: str, tensors: list[Any], options: dict[str, Any]
    ) -> None:
        """For the doctor. With no tensors, it only shows that the plugin answers."""
        from sglang.srt.distributed.communication_op import control_request_all_gather_object
        from sglang.srt.runtime_context import get_model

        from weightsync.integrations.sglang._model import SglangRecorder

        def make_recorder() -> SglangRecorder:
            self._check_not_released()
            made = SglangRecorder(model, device, **options)
            known = self._is_from_checkpoint
            made.is_from_checkpoint = get_model().load_format != "dummy" if known is None else known
            made._spoilt = set(self._spoilt)
            return made

        check_same_release(__version__, release)
        if tensors:
            finding = _inspection.inspect(make_recorder, tensors)
            if refusal := _inspection.refusal_of(control_request_all_gather_object(finding)):
                raise MismatchError(refusal)

    def _cancel(self) -> None:
        if self.is_damaged:
            raise AbortedError(DAMAGED)
        if self.is_released or self.is_discarded:
            raise AbortedError("the weights were released, so there is no version to go back to")

    def _connected(self) -> Consumer:
        if self._consumer is None:
            raise InvalidError("this worker has not been connected to a trainer")
        return self._consumer

    def _take_adapter(
        self, writes: bool, version: int, seconds: float, lora_name: str, lora_id: str = ""
    ) -> None:
        from weightsync.integrations.sglang import _lora

        with polled(self._connected(), version) as update:
            update.hold(seconds)
            self._check_weights(update.partial)
            layers = _lora.check(update, self.lora_manager)
            # No base goes before a staged adapter, whose transfer comes only after the pause.
            if writes or self.staging:
                is_stale = self._has_taken_model and self.is_replaced
                check_base(self._has_weights and not self.is_damaged and not is_stale)
            if not writes:
                return
            tensors = read(update, self.lora_manager.dtype)
            update.commit()
        # Only now have all workers got it, so that none serves another adapter than the rest.
        self.has_written = self.is_damaged = True
        _lora.install(tensors, layers, self.lora_manager, lora_name, lora_id)
        self.is_damaged = False

    def _recorder_of(self, model: Any, device: Any) -> SglangRecorder:
        from weightsync.integrations.sglang._model import SglangRecorder, restore_cache_scales

        if not self._has_defaults:
            restore_cache_scales(model)
            self._has_defaults = True
        if self._recorder is None or self._recorder.model is not model:
            self._recorder = SglangRecorder(model, device, **self._options)
        self._recorder.is_from_checkpoint = bool(self._is_from_checkpoint)
        self._recorder._spoilt = self._spoilt
        return self._recorder

    def _take(self, model: Any, device: Any, writes: bool, version: int, seconds: float) -> None:
        with polled(self._connected(), version) as update:
            self._check_weights(update.partial)
            recorder = self._recorder_of(model, device)
            if not writes:
                recorder.check(update, seconds=seconds)
                return
            try:
                recorder.apply(update, seconds=seconds)
            except BaseException:
                self.has_written = update._consumer.dirty
                self.is_damaged |= self.has_written
                raise
        self.has_written = self._has_weights = self._has_taken_model = True
        self.is_damaged = self.is_discarded = self.is_replaced = False

    def _check_not_released(self) -> None:
        if self.is_released:
            raise InvalidError(
                'SGLang\'s weights are released; call /resume_memory_occupation for "weights" first'
            )

    def _check_weights(self, is_partial: bool) -> None:
        self._check_not_released()
        if is_partial and (self.is_damaged or self.is_discarded or self.is_replaced):
            raise MismatchError(
                "SGLang's weights were released or overwritten since the last update, so a partial "
                "one has nothing to build on; send every tensor, without partial"
            )


# SGLang gives a loader no place for state, and each worker is a process.
worker = Worker()
