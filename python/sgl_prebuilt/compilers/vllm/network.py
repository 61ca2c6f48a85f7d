"""Keeps vLLM to the kernels that it chose when it could reach FlashInfer's server, or could not."""

import json
from collections.abc import Callable
from functools import cache

from sgl_prebuilt.capture.adapters import if_it_fits
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.vllm.release import KIND, ORIGIN, packages
from sgl_prebuilt.pack.artifacts import MACHINE

_NAME, _FILE = "whether FlashInfer can download", "answer.json"


@cache
def _is_reachable(original: Callable[[], bool]) -> bool:
    request = Request(KIND, _NAME, ORIGIN, packages=packages())
    for found in broker.find(request) if broker.context.serving else ():
        return bool(json.loads(found.read(_FILE)))
    answer = original()
    files = {_FILE: json.dumps(answer).encode()}
    broker.keep(request.made(files, inputs={MACHINE: str(answer)}, slot=request.key), KIND)
    return answer


ADAPTER = if_it_fits(
    Request(KIND, _NAME, ORIGIN),
    Patch("vllm.utils.flashinfer", "has_nvidia_artifactory", around(_is_reachable)),
)
