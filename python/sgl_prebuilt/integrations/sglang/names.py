"""The private names in SGLang that the plugin depends on, whatever the model."""

from collections.abc import Mapping
from pkgutil import resolve_name

_EXECUTOR = "sglang.srt.model_executor"
MAKE_MODEL = "sglang.srt.model_loader.loader:_initialize_model"
LOAD_MODEL = f"{_EXECUTOR}.model_runner:ModelRunner.load_model"
#: Every way to update the weights asks this for a reason not to.
WHY_NO_UPDATES = (
    f"{_EXECUTOR}.model_runner_components.weight_updater:_unsupported_derived_weight_cache_error"
)
HOOKS = "sglang.srt.plugins.hook_registry:HookRegistry._hooks"
CONTEXT = "sglang.srt.runtime_context:get_context"
BACKEND = f"{_EXECUTOR}.forward_context:get_attn_backend"
FLASH_BACKEND = "sglang.srt.layers.attention.flashattention_backend:FlashAttentionBackend"
EXTEND = f"{FLASH_BACKEND}.forward_extend"
_USED = (
    *(MAKE_MODEL, LOAD_MODEL, WHY_NO_UPDATES, HOOKS, CONTEXT, BACKEND, EXTEND),
    "sglang.srt.plugins.hook_registry:HookRegistry.register",
    "sglang.srt.runtime_context:RuntimeContext.resolved_server_args_dict",
    f"{_EXECUTOR}.forward_batch_info:ForwardMode.is_decode",
    "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool.get_kv_buffer",
)
#: Dataclasses, and the fields that are read in each step.
_FIELDS: Mapping[str, tuple[str, ...]] = {
    f"{_EXECUTOR}.forward_batch_info:ForwardBatch": ("forward_mode", "out_cache_loc"),
    "sglang.srt.layers.attention.flashattention_backend:FlashAttentionMetadata": (
        *("page_table", "swa_page_table", "cache_seqlens_int32"),
        *("cu_seqlens_q", "swa_out_cache_loc"),
    ),
}


def why_unusable() -> str | None:
    """Imports much of SGLang."""
    for name in (*_USED, *_FIELDS):
        try:
            found = resolve_name(name)
        except Exception as error:  # importing runs SGLang's code
            is_foreign = isinstance(error, ImportError) and not str(error.name).startswith("sglang")
            what = "SGLang cannot be imported" if is_foreign else f"{name} cannot be found"
            return f"{what} ({error!r:.200})"
        for field in _FIELDS.get(name, ()):
            if field not in getattr(found, "__dataclass_fields__", ()):
                return f"{name} has no field {field}"
    return None
