"""The GPUs and the server options that the plugin applies to."""

from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

from sgl_prebuilt import machine
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.reader import installed_pack

_UNSET: tuple[object, ...] = None, False, "", []
#: Each option that changes what a layer computes or where its weights are, and the values with
#: which it does not. A release may lack some of them.
_HARMLESS: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(
        ("tp_size", "pp_size", "ep_size", "attn_cp_size", "dcp_size", "dwdp_size"), (1,)
    ),
    **dict.fromkeys(
        (
            *("enable_lora", "lora_paths", "speculative_algorithm", "dllm_algorithm"),
            *("enable_dp_attention", "enable_two_batch_overlap", "enable_pdmux"),
            *("enable_torch_compile", "torchao_config", "is_embedding"),
            *("enable_deterministic_inference", "rl_on_policy_target"),
            *("cpu_offload_gb", "enable_memory_saver", "kt_weight_path", "enable_paged_experts"),
            *("enable_eplb", "ep_num_redundant_experts", "expert_distribution_recorder_mode"),
            *("enable_return_routed_experts", "enable_return_aux_hidden_states"),
            *("forward_hooks", "debug_tensor_dump_output_folder", "enable_nvidia_megakernel"),
            *("enable_layerwise_nvtx_marker", "msprobe_dump_config", "training_free_loop"),
            *("enable_kv_cache_sharding", "enable_hisparse", "elastic_ep_backend"),
            "cuda_graph_persistence",
            *("modelopt_quant", "checkpoint_engine_wait_weights_before_ready"),
        ),
        _UNSET,
    ),
    "offload_group_size": (-1, 0),
    "init_expert_location": ("trivial",),
    "load_format": ("auto", "safetensors", "pt", "fastsafetensors", "dummy"),
    "startup_weight_load_mode": ("serial",),
    "weight_cache_mode": ("off",),
    "moe_a2a_backend": ("none",),
    "moe_runner_backend": ("auto", "triton", "triton_kernel", "marlin"),
    "kv_canary": ("none",),
}
#: Options that every release must have. Without one, its feature could be on unnoticed.
_ESSENTIAL = "tp_size", "pp_size", "enable_lora", "speculative_algorithm", "cuda_graph_config"


def require_options(options: Mapping[str, Any]) -> None:
    """`options` are SGLang's server arguments, with its defaults filled in."""
    for name in _ESSENTIAL:
        if name not in options:
            raise UnsupportedError(f"this release has no option {name}")
    for name, harmless in _HARMLESS.items():
        if (value := options.get(name, harmless[0])) not in harmless:
            shown = f" {value}" if type(value) in (int, str) else ""
            raise UnsupportedError(f"{_flag(name)}{shown} is not supported")
    # It is a dataclass in some releases, and a dict in others.
    if "tc_piecewise" in repr(options["cuda_graph_config"]):
        raise UnsupportedError("the CUDA graph backend tc_piecewise is not supported")


def require_reviewed(names: Iterable[str], given: Any) -> None:
    """A later release's option may change the layers. `given` is SGLang's ServerArgs."""
    listing = files("sgl_prebuilt.integrations.sglang").joinpath("reviewed_options.txt").read_text()
    reviewed = listing.partition("\n")[2].split()
    if new := sorted(name for name in set(names).difference(reviewed) if name[0] != "_"):
        default = type(given)(model_path="dummy")  # which SGLang takes as no model
        for name in new:
            if getattr(given, name, None) != getattr(default, name, None):
                raise UnsupportedError(f"{_flag(name)} is newer than the plugin")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require_gpu(gpu: machine.Gpu) -> None:
    if gpu.capability != 90:
        raise UnsupportedError(f"the kernels are tuned for Hopper only, and this is {gpu.name}")
    manifest = installed_pack().manifest
    machine.require_driver(manifest)
    if machine.require_target(manifest, gpu).capability != gpu.capability:
        raise UnsupportedError("this wheel has no code for sm_90a")
