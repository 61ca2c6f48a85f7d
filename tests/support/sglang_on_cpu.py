"""Lets an unchanged SGLang run on a CPU, with the backend and the formats that it has on Hopper."""

import importlib.abc
import importlib.machinery
import multiprocessing
import os
import sys
from importlib import import_module

import torch

#: SGLang imports these, and a model for text on a CPU never uses them.
_ABSENT = {
    *(
        "IPython",
        "blake3",
        "gguf",
        "openai_harmony",
        "sentencepiece",
        "sgl_fa3",
        "sgl_kernel",
        "soundfile",
    ),
    *("tiktoken", "torchvision", "xgrammar"),
}
#: These modules choose or refuse a format by the device.
_QUANTISERS = (
    *("awq.awq", "fp8", "marlin_utils", "compressed_tensors.compressed_tensors"),
    "compressed_tensors.schemes.compressed_tensors_w8a8_fp8",
)


class _Anything(type):
    """A class whose attributes and instances are such classes."""

    def __getattr__(cls, name):
        if name.startswith(("_", "model_")):
            raise AttributeError(name)
        return _anything(name)


def _anything(name):
    from pydantic_core import core_schema

    if name.startswith("__"):
        raise AttributeError(name)
    members = {
        "__new__": lambda *_, **__: _anything(name),
        "__get_pydantic_core_schema__": lambda *_: core_schema.any_schema(),
    }
    return _Anything(name, (), members)


class _StandIns(importlib.abc.Loader):
    def find_spec(self, name, *_):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__, module.__version__ = _anything, "0.27.0"


def stand_in_for_absent_packages():
    import orjson

    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    sys.modules["meteorjson"] = orjson  # they have one interface
    sys.meta_path.append(_StandIns())
    types = import_module("sgl_kernel.scalar_type").scalar_types = _anything("scalar_types")
    for name in ("uint4", "uint4b8", "uint8", "uint8b128"):
        setattr(types, name, type(name, (), {"size_bits": int(name[4])}))


def pose_as_hopper():
    """It also imports all that an Engine needs, and has it fork, so that it starts quickly."""
    import sglang.srt.entrypoints.engine
    import sglang.srt.models.registry  # noqa: F401
    from sglang.srt.layers.attention import flashattention_backend

    from sgl_prebuilt.integrations.sglang import hooks

    multiprocessing.set_start_method = lambda *_, **__: None
    hooks.real_require_device, hooks.require_device = hooks.require_device, lambda *_: None
    _replace_everywhere("get_device_capability", lambda *_: (9, 0))
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    for name in _QUANTISERS:
        module = import_module(f"sglang.srt.layers.quantization.{name}")
        module._is_cuda, module._is_cpu = True, False
    _replace_everywhere("support_triton", lambda *_: False)
    homes = "sgl_kernel.flash_attn", "sgl_fa3", "sglang.kernels.ops.attention.flash_attention_v3"
    for module in (*map(import_module, homes), flashattention_backend):
        module.flash_attn_with_kvcache = _flash_attention
        module.get_scheduler_metadata = None


def _replace_everywhere(name, value):
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("sglang.") and name in vars(module):
            setattr(module, name, value)


def _flash_attention(
    *,
    q,
    k_cache,
    v_cache,
    page_table,
    cache_seqlens,
    cu_seqlens_q,
    softmax_scale,
    window_size,
    **others,
):
    import sgl_prebuilt as sp

    sinks, before = others.get("sinks"), window_size[0]
    return sp.paged_prefill_attention(
        *(q, k_cache, v_cache, page_table.contiguous(), cache_seqlens, cu_seqlens_q, softmax_scale),
        window=before + 1 if before >= 0 else None,
        sinks=None if sinks is None else sinks.float(),
    )
