"""The keys of the functions and graphs that vLLM compiles.

vLLM drops Dynamo's guards, and its own key has only its config and its variables. These have
those without their paths, and also the model itself and what decides Inductor's code.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import envs

from sgl_prebuilt.capture.values import is_idle, opaque, outline
from sgl_prebuilt.compilers.inductor.customisations import customisations, tracing_customisations
from sgl_prebuilt.compilers.inductor.describing import hardware, machine
from sgl_prebuilt.compilers.inductor.fingerprints import fingerprint
from sgl_prebuilt.compilers.inductor.settings import settings, tracing_settings
from sgl_prebuilt.compilers.inductor.state import during

#: The fields of vLLM's and transformers' configs that say where a model is.
_PLACES = "model", "model_weights", "revision", "_name_or_path", "_commit_hash"
#: torch.nn.Module's own, and what vLLM's compiling adds to them.
_NOT_TRACED = "_modules", "_parameters", "_buffers", "_compiled_callable", "_bytecode_hook_handle"
_DEPTH = 3


def facts_of(model: Any, arguments: Any) -> dict[str, str]:
    config = model.vllm_config
    facts = {"the arguments": opaque(outline(arguments, _DEPTH, _fields))}
    facts |= _layers(model) | _settings(config) | machine() | hardware()
    options = torch._inductor.config.save_config_portable()
    facts["Inductor's config"] = opaque(outline(options, _DEPTH))
    with during(trusted="vllm"):  # whose files are compared one by one
        facts["the passes"] = fingerprint(config.compilation_config.inductor_compile_config)
        return (
            facts | settings() | tracing_settings() | customisations() | tracing_customisations({})
        )


def facts_of_passes(config: Any) -> dict[str, str]:
    """All that decides what vLLM's own passes do to a graph."""
    return _settings(config) | {"vLLM's source": _source()}


def modules_of(model: Any) -> set[str]:
    """Those that define its layers."""
    return {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}


def _settings(config: Any) -> dict[str, str]:
    variables = envs.compile_factors().items()
    facts = {f"the variable {name}": opaque(repr(v)) for name, v in variables if _counts(name)}
    return facts | _config(config)


@cache
def _source() -> str:
    files = sorted(Path(envs.__file__).parent.rglob("*.py"))
    return opaque("".join(opaque(file.read_bytes()) for file in files))


def _counts(variable: str) -> bool:
    return not is_idle(variable) and not variable.endswith("_CACHE")


def _config(config: Any) -> dict[str, str]:
    draft = config.speculative_config
    parts = [config.model_config, draft, getattr(draft, "draft_model_config", None)]
    parts += [getattr(p, name, None) for p in parts for name in ("hf_config", "hf_text_config")]
    with ExitStack() as stack:
        for fields in (vars(part) for part in parts if part is not None):
            stack.enter_context(mock.patch.dict(fields, {n: "" for n in _PLACES if n in fields}))
        factors = (getattr(config, "compile_factors", None) or config.compute_hash)()
    named = factors if isinstance(factors, dict) else {"config": factors}
    return {f"vLLM's {name}": opaque(outline(value, 99)) for name, value in named.items()}


def _layers(model: Any) -> dict[str, str]:
    """What Dynamo's guards would have checked: each layer's fields, and each class's methods."""
    texts = defaultdict(list)
    for path, layer in model.named_modules(remove_duplicate=False):
        texts["the order of the layers"].append(f"{path} {outline(type(layer))}")
        for name, value in {**_fields(layer, True), **layer._parameters, **layer._buffers}.items():
            texts[f"{type(layer).__name__}.{name}"].append(outline(value, _DEPTH, _fields))
    for kind in {base for layer in model.modules() for base in type(layer).__mro__[:-1]}:
        if kind is not torch.nn.Module:
            texts[f"the class {outline(kind)}"] = sorted(_members(kind))
    hooks = vars(sys.modules["torch.nn.modules.module"]).items()
    texts["the global hooks"] = [
        outline(tuple(v.values())) for n, v in hooks if n.endswith("_hooks") and isinstance(v, dict)
    ]
    return {name: opaque(repr(found)) for name, found in texts.items()}


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        if callable(member) or not name.startswith("_"):
            yield f"{name} {outline(member)}"


def _fields(value: Any, is_walked: bool = False) -> Mapping[str, Any]:
    """vLLM's configs have a fact of their own, and so has each of the model's layers."""
    is_layer = isinstance(value, torch.nn.Module) and not is_walked
    if is_layer or type(value).__module__.startswith(("vllm.config", "logging")):
        return {}
    fields = {
        name: tuple(member.values())
        if name.endswith("_hooks") and isinstance(member, dict)
        else member
        for name, member in vars(value).items()
        if name not in _NOT_TRACED and name not in _PLACES
    }
    return {name: v for name, v in fields.items() if not (type(v) is str and v.startswith("/"))}
