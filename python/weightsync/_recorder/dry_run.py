"""Runs a model's `load_weights` on tensors that have no data, and leaves the model as it was."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from weightsync._consumer.update import TensorInfo
from weightsync._errors import MismatchError
from weightsync._recorder.guesses import Guesses, Site
from weightsync._recorder.messages import loader_failure
from weightsync._recorder.model_state import helpers_preserved, preserved, weights_of
from weightsync._recorder.strides import storage_of
from weightsync._recorder.tracer import Trace, Tracer, tensors_in

Tensors = Iterator[tuple[str, Any]]
Loader = Callable[[Tensors], Any]


def dtype_of(tensor: TensorInfo) -> Any:
    return getattr(torch, tensor.dtype, None) or getattr(torch, f"{tensor.dtype}_x2")


@contextmanager
def writing_nothing() -> Iterator[None]:
    """Within it, PyTorch writes only to tensors that were made within it."""
    with _watching(Tracer(set())):
        yield


@contextmanager
def _watching(tracer: Tracer) -> Iterator[None]:
    def skip_launch(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        tracer.skip_kernel((arguments, keywords))

    submit, thread = ThreadPoolExecutor.submit, threading.current_thread()

    def run_now(executor: Any, work: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if threading.current_thread() is not thread:
            return submit(executor, work, *arguments, **keywords)
        done: Future[Any] = Future()
        done.set_result(work(*arguments, **keywords))
        return done

    with ExitStack() as stack:
        # The tracer sees only its own thread.
        stack.enter_context(patch.object(ThreadPoolExecutor, "submit", run_now))
        # Triton would be given null pointers, which is the end of the CUDA context.
        if triton := sys.modules.get("triton.runtime.jit"):
            stack.enter_context(patch.object(triton.JITFunction, "run", skip_launch))
        stack.enter_context(torch.no_grad())
        stack.enter_context(tracer)
        yield


def _storages_under(owner: Any) -> Iterator[int]:
    tensors = [owner] if isinstance(owner, torch.Tensor) else owner.parameters()
    return map(storage_of, tensors)


@contextmanager
def _watching_attributes(model: Any, tracer: Tracer, notes: Container[str]) -> Iterator[None]:
    """A comparison afterwards would miss a cache that is cleared while it is still empty."""
    modules = set(model.modules())
    assigned: list[tuple[Any, str]] = []
    assign = torch.nn.Module.__setattr__
    data = torch.Tensor.data

    def assign_attribute(module: Any, key: str, value: Any) -> None:
        if module in modules:
            assigned.append((module, key))
            old = module._parameters.get(key, module._buffers.get(key))
            if old is not None and isinstance(value, torch.Tensor) and value is not old:
                tracer.replace(old, value)
            else:
                tracer.keep([each for each in tensors_in(value) if each.is_meta], "keeps it")
        assign(module, key, value)

    def assign_data(tensor: Any, value: Any) -> None:
        if storage_of(tensor) != storage_of(value):
            tracer.replace(tensor, value)
        if tensor.is_meta == value.is_meta:
            data.__set__(tensor, value)

    with (
        preserved(model) as changed,
        helpers_preserved(model),
        patch.object(torch.nn.Module, "__setattr__", assign_attribute),
        patch.object(torch.Tensor, "data", property(data.__get__, assign_data)),
    ):
        yield
    for owner, key in {
        (id(owner), key): (owner, key) for owner, key in assigned + changed
    }.values():
        if key not in notes:
            tracer.trace.note((f"sets {key}", id(owner)), list(_storages_under(owner)))


def _attempt(
    model: Any,
    load: Loader,
    tensors: Sequence[TensorInfo],
    notes: Container[str],
    guesses: Guesses,
) -> Trace:
    weights = weights_of(model)
    tracer = Tracer({storage_of(weight.tensor) for weight in weights}, guesses)
    last: TensorInfo | None = None

    def placeholders() -> Tensors:
        nonlocal last
        for last in tensors:
            yield last.name, tracer.placeholder(last.name, dtype_of(last), last.shape)
        last = None

    try:
        with _watching_attributes(model, tracer, notes), _watching(tracer):
            run_loader(load, placeholders())
            tracer.note_kept()
    except Exception as error:
        raise loader_failure(last, tensors, error, weights) from error
    return tracer.trace


def dry_run(
    model: Any, load: Loader, tensors: Sequence[TensorInfo], notes: Container[str]
) -> Trace:
    """Raises `MismatchError` if the loader fails.

    `notes` are attributes in which the loader only keeps track of itself.
    """
    attempt = partial(_attempt, model, load, tensors, notes)
    guesses = Guesses()
    try:
        trace = attempt(guesses)
    except MismatchError:
        # A loader may assert that something is true of the values, or raise if it is.
        if not guesses.tests:
            raise
        guesses = Guesses(truth=True)
        trace = attempt(guesses)

    def replayed(of: Trace) -> object:
        copies = [copy for copy in of.copies if copy.name not in trace.reasons]
        return copies, of.fills, {*of.reasons, *trace.reasons}

    def steers(test: Site) -> bool:
        try:
            return replayed(attempt(Guesses(guesses.truth, test))) != replayed(trace)
        except MismatchError:
            return False

    trace.rests_on_guess = guesses.numbers > 0 or any(map(steers, guesses.tests))
    return trace


def run_loader(load: Loader, tensors: Tensors) -> None:
    """In one call, as from a checkpoint: a loader may fuse tensors only within a call."""
    loaded = load(tensors)
    if isinstance(loaded, Iterator):
        list(loaded)
