"""The shortcut for what vLLM learns about a model's class, by importing it in another process."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from sgl_prebuilt.capture import shortcuts
from sgl_prebuilt.capture.adapters import if_it_fits
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.reads import Reads
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.vllm.release import KIND, ORIGIN, packages

_MODULE, _FILE = "vllm.model_executor.models.registry", "modelinfo.json"


def _inspect(original: Callable[..., Any], model: Any) -> Any:
    registry = sys.modules[_MODULE]
    facts = {"the class": f"{model.module_name}.{model.class_name}"}
    request = Request(KIND, f"about {model.class_name}", ORIGIN, facts, packages())
    if found := shortcuts.find(request):
        broker.hit(request, found)
        return registry._ModelInfo(**json.loads(found.read(_FILE)))
    if not broker.recording:
        return original(model)
    # Not from vLLM's own cache, whose key has only the one file.
    info, read = registry._run_in_subprocess(partial(_learn, model))
    shortcuts.keep(request, {_FILE: json.dumps(asdict(info)).encode()}, read)
    return info


def _learn(model: Any) -> tuple[Any, Reads]:
    from vllm.model_executor.models import interfaces, interfaces_base, registry

    kind, read = model.load_model_cls(), Reads()
    for module in (interfaces, interfaces_base, registry):
        read.add_module(module.__name__)
    for name in (model.module_name, *(base.__module__ for base in kind.__mro__)):
        read.add_module(name)
    return registry._ModelInfo.from_model_cls(kind), read


ADAPTER = if_it_fits(
    Request(KIND, "vLLM's facts about models", ORIGIN),
    Patch(_MODULE, "_LazyRegisteredModel.inspect_model_cls", around(_inspect)),
    Patch(_MODULE, "_ModelInfo.from_model_cls"),
    Patch(_MODULE, "_run_in_subprocess"),
)
