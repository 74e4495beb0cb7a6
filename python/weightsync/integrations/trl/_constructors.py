"""What must differ in a trainer's constructor, which runs before `attach` can be called."""

from __future__ import annotations

from functools import wraps
from typing import Any, NoReturn

from weightsync._errors import InvalidError
from weightsync.integrations import _models
from weightsync.integrations.vllm import _BACKEND, _RELEASES, register


def has_our_backend(server_info: dict[str, Any]) -> bool:
    return bool((server_info["weight_transfer_config"] or {}).get("backend") == _BACKEND)


def release_refusal() -> str | None:
    import vllm

    return _models.release_refusal("vLLM", vllm.__version__, _RELEASES)


def _refuse_update() -> NoReturn:
    raise InvalidError(
        "the vLLM server takes its weights through weightsync; call "
        "weightsync.integrations.trl.attach(trainer) before train()"
    )


def _open_no_nccl_group(client_type: Any) -> None:
    """A server with our backend would never join it. A client of any other is left as it is."""
    original = client_type.init_communicator

    @wraps(original)
    def init_communicator(client: Any, *args: Any, **kwargs: Any) -> None:
        if has_our_backend(client.get_server_info()):
            client._start_weight_update = _refuse_update
        else:
            original(client, *args, **kwargs)

    client_type.init_communicator = init_communicator


def _give_backend_to_colocated(llm_type: Any) -> None:
    """vLLM chooses its kernels and its way to reload by whether it starts with a backend."""
    original = llm_type.__init__

    @wraps(original)
    def start(llm: Any, *args: Any, **kwargs: Any) -> None:
        is_colocated = kwargs.get("distributed_executor_backend") == "external_launcher"
        if is_colocated and not release_refusal():
            register()
            kwargs.setdefault("weight_transfer_config", {"backend": _BACKEND})
        original(llm, *args, **kwargs)

    llm_type.__init__ = start


def prepare() -> None:
    """Without TRL and vLLM there is no such trainer to make."""
    try:
        from trl.generation.vllm_client import VLLMClient
        from vllm import LLM
    except ImportError:
        return
    _open_no_nccl_group(VLLMClient)
    _give_backend_to_colocated(LLM)
