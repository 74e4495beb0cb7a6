"""SGLang's launcher, with a warm-up that is small enough for the tests' models."""

import runpy

from sglang.srt.entrypoints.warmup import warmup
from sglang.srt.managers.io_struct import GenerateReqInput


@warmup("small")
async def small(_mode, front):
    request = GenerateReqInput(input_ids=[7, 8], sampling_params={"max_new_tokens": 2})
    answers = [answer async for answer in front.generate_request(request, None)]
    assert len(answers[-1]["output_ids"]) == 2


if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
