"""verl's vLLM replica and server, with weightsync as vLLM's weight-transfer backend."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial as bind
from typing import Any

import httpx
import ray
import vllm
from fastapi import FastAPI
from verl.utils.device import get_vendor
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from weightsync.integrations._models import release_refusal
from weightsync.integrations.verl._settings import BACKEND

_VLLM_RELEASE = "0.36"
_CUMEM = "NCCL_CUMEM_ENABLE"


def _why_not_supported() -> str:
    if release_refusal("vLLM", vllm.__version__, [_VLLM_RELEASE]):
        return f"vLLM is {vllm.__version__}, not {_VLLM_RELEASE}"
    return "" if get_vendor() == "nvidia" else "the GPUs are not NVIDIA's"


def _with_other_gpus(own: str) -> str:
    """vLLM takes the first ones. Its workers can map a trainer's GPU only if they see it."""
    if visible := os.getenv("CUDA_VISIBLE_DEVICES"):
        of_node = visible.split(",")
    else:
        here = ray.get_runtime_context().get_node_id()
        node = next(each for each in ray.nodes() if each["NodeID"] == here)
        of_node = [str(index) for index in range(int(node["Resources"].get("GPU", 0)))]
    return ",".join(dict.fromkeys([*own.split(","), *of_node]))


async def _pause_generation(
    original: Callable[..., Any], wait_for_inflight_requests: bool = False, **options: Any
) -> None:
    """verl still passes this argument, which vLLM has replaced by `mode`."""
    await original(**({"mode": "wait" if wait_for_inflight_requests else "abort"} | options))


class HttpServer(vLLMHttpServer):  # type: ignore[misc]
    def __init__(self, *args: Any, cuda_visible_devices: str, **kwargs: Any) -> None:
        devices = _with_other_gpus(cuda_visible_devices)
        super().__init__(*args, cuda_visible_devices=devices, **kwargs)

    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        super()._preprocess_engine_kwargs(engine_kwargs)
        engine_kwargs.setdefault("weight_transfer_config", {"backend": BACKEND})

    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        # verl sets it for servers alone, and NCCL cannot connect two processes that differ in it.
        if await self.workers[0].__ray_call__.remote(lambda _: _CUMEM not in os.environ):
            os.environ.pop(_CUMEM, None)
        await super().launch_server(*args, **kwargs)

    async def run_server(self, arguments: Any) -> None:
        from vllm.entrypoints.rl.factories import register_rl_api_routers
        from vllm.entrypoints.serve.dev.cache import api_router as cache
        from vllm.entrypoints.serve.dev.rpc import api_router as rpc

        await super().run_server(arguments)
        self.engine.pause_generation = bind(_pause_generation, self.engine.pause_generation)
        routes = FastAPI()
        routes.state.engine_client = self.engine
        for attach in (register_rl_api_routers, cache.attach_router, rpc.attach_router):
            attach(routes)
        self._routes = httpx.ASGITransport(routes)

    async def answer(self, method: str, path: str, body: Any) -> Any:
        """A request to vLLM's routes for updates, which listen on no port."""
        request = httpx.Request(method, f"http://localhost{path}", json=body)
        response = await self._routes.handle_async_request(request)
        await response.aread()
        if not response.is_success:
            raise RuntimeError(f"{method} {path} gave {response.status_code}: {response.text}")
        return response.json() if response.content else None


class Replica(vLLMReplica):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.config.checkpoint_engine.backend == BACKEND and not _why_not_supported():
            self.server_class = ray.remote(HttpServer)

    def why_not_direct(self) -> str:
        rollout, model = self.config, self.model_config
        if reason := _why_not_supported():
            return reason
        if (rollout.engine_kwargs.get("vllm") or {}).get("weight_transfer_config"):
            return "engine_kwargs.vllm has a weight_transfer_config of its own"
        if rollout.quantization or (rollout.qat or {}).get("enable"):
            return "verl quantises the weights on their way, for the rollout's quantization or qat"
        if rollout.mtp and rollout.mtp.enable and rollout.mtp.enable_rollout:
            return "the rollout has a draft model (mtp) to update as well"
        if max(model.lora_rank, model.lora.get("rank", 0)) > 0 and not model.lora.get("merge"):
            return "the rollout holds LoRA as an adapter; set model.lora.merge to merge it instead"
        return ""
