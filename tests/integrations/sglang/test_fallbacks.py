"""Whatever the plugin does not take, SGLang runs by itself, and one line says why."""

from pathlib import Path

import pytest
import torch

from sgl_prebuilt import UnsupportedError, machine
from sgl_prebuilt.integrations.sglang import hooks, requirements
from support.checkpoints import edit_json, load_oracle, save_tiny
from support.fp8_checkpoints import WIDE
from support.sglang_models import MODELS, errors_of, plain, requests, rms

OWN_LAYERS = "SGLang runs its own layers: "
#: The driver's child is no first process, and only that one reports what it finds at import.
AS_FIRST = "\nimport multiprocessing; multiprocessing.process._parent_process = None"
DEFAULTS = {
    "tp_size": 1,
    "pp_size": 1,
    "enable_lora": None,
    "speculative_algorithm": None,
    "cuda_graph_config": {"prefill": {"backend": "breakable"}},
}


def assert_falls_back(engines, folder, oracle, reason, **options):
    """The results show that nothing was left half done."""
    calls = requests()[:2]
    ran = engines.run(folder, calls, **options)
    (line,) = ran.lines
    assert line.startswith(OWN_LAYERS) and reason in line
    assert rms(errors_of(ran, calls, oracle)) < 1e-4


@pytest.mark.parametrize("switch", ["", "0", "off"])
def test_installing_changes_nothing(cpu_engines, tmp_path, switch):
    plain("llama", tmp_path)
    prelude = """
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
assert not HookRegistry._hooks
"""
    assert cpu_engines.run(tmp_path, switch=switch, prelude=prelude).lines == []


def test_another_architecture(cpu_engines, tmp_path):
    oracle = load_oracle(save_tiny(tmp_path, "olmo2", **WIDE))
    assert_falls_back(cpu_engines, tmp_path, oracle, "the architecture Olmo2ForCausalLM")


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        (
            "from sgl_prebuilt.integrations.sglang import hooks\n"
            "hooks.require_device = hooks.real_require_device",
            "on the device cpu",
        ),
        (
            "from sglang.srt.model_executor.model_runner_components import weight_updater\n"
            "del weight_updater._unsupported_derived_weight_cache_error",
            "_unsupported_derived_weight_cache_error cannot be found",
        ),
        (
            "from sglang.srt.layers.attention import flashattention_backend as flash\n"
            "del flash.FlashAttentionMetadata.__dataclass_fields__['swa_page_table']",
            "has no field swa_page_table",
        ),
    ],
    ids=["device", "name", "field"],
)
def test_another_device_or_release(cpu_engines, tmp_path, prelude, reason):
    prelude += AS_FIRST
    assert_falls_back(cpu_engines, tmp_path, plain("llama", tmp_path), reason, prelude=prelude)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("self.gain = torch.nn.Parameter(torch.ones(1))", "the parameter layers.0.self_attn.gain"),
        ("self.rotary_emb = Hidden(self.rotary_emb)", "is_neox"),
        (
            "self.register_forward_hook(lambda *_: None)",
            "self_attn has been replaced, or has a hook",
        ),
    ],
    ids=["parameter", "attribute", "hook"],
)
def test_a_layer_that_has_changed(cpu_engines, tmp_path, change, reason):
    prelude = f"""
import torch
from sglang.srt.models.llama import LlamaAttention
class Hidden(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.cos_sin_cache, self.forward = inner.cos_sin_cache, inner.forward
make = LlamaAttention.__init__
def changed(self, *arguments, **options):
    make(self, *arguments, **options)
    {change}
LlamaAttention.__init__ = changed
"""
    assert_falls_back(cpu_engines, tmp_path, plain("llama", tmp_path), reason, prelude=prelude)


def test_weights_that_are_rearranged_after_loading(cpu_engines, tmp_path):
    """The order of the MLP's columns changes, which leaves SGLang's own result as it was."""
    prelude = """
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
def rearrange(self, layer):
    weight = layer.weight.data
    if len(weight) == 2 * 384:
        weight.copy_(weight.unflatten(0, (2, -1)).flip(1).flatten(0, 1))
    elif weight.shape[1] == 384:
        weight.copy_(weight.flip(1))
UnquantizedLinearMethod.process_weights_after_loading = rearrange
"""
    oracle = plain("llama", tmp_path)
    assert_falls_back(
        cpu_engines, tmp_path, oracle, "gate_up_proj has been rearranged", prelude=prelude
    )


def test_an_option_reaches_the_check(cpu_engines, tmp_path):
    oracle = plain("llama", tmp_path)
    hook = {"name": "none", "target_modules": ["absent"], "hook_factory": "builtins:print"}
    assert_falls_back(cpu_engines, tmp_path, oracle, "--forward-hooks", forward_hooks=[hook])


def test_a_config_that_our_layers_would_get_wrong(cpu_engines, tmp_path):
    plain("llama", tmp_path)
    edit_json(tmp_path / "config.json", rope_is_neox_style=False)
    (line,) = cpu_engines.run(tmp_path).lines
    assert line == f"{OWN_LAYERS}SGLang's attention is not the one that the config describes"


def test_one_unsupported_matrix_leaves_all_four_bit_weights_to_sglang(cpu_engines, tmp_path):
    MODELS["gptq_moe"][0](tmp_path)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": True}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    prelude = """
from sglang.srt.layers.quantization.gptq import schemes
def tell(self, layer):
    print("sgl-prebuilt: repacked", min(p.numel() for p in layer.parameters()) > 0, flush=True)
schemes.GPTQMarlinLinearScheme.process_weights_after_loading = tell
schemes.GPTQMarlinMoEScheme.process_weights_after_loading = tell
"""
    line, *repacked = cpu_engines.run(tmp_path, dtype="bfloat16", prelude=prelude).lines
    assert line.startswith(OWN_LAYERS) and "experts has an activation order" in line
    assert repacked == ["repacked True"] * 6


def test_long_steps_in_fp8_blocks_are_sglangs(cpu_engines, tmp_path):
    MODELS["fp8_blocks_moe"][0](tmp_path)
    prelude = """
import torch
from sglang.srt.models.qwen3_moe import Qwen3MoeModel
def tell(self, input_ids, *_, **__):
    print("sgl-prebuilt: theirs", len(input_ids), flush=True)
    return self.embed_tokens(input_ids)
Qwen3MoeModel.forward = tell
"""
    params = {"max_new_tokens": 2, "ignore_eos": True}
    calls = [("generate", {"input_ids": [n] * n, "sampling_params": params}) for n in (64, 65)]
    line, *theirs = cpu_engines.run(tmp_path, calls, dtype="bfloat16", prelude=prelude).lines
    assert line.endswith("in steps of up to 64 tokens") and theirs == ["theirs 65"]


REVIEWED = Path(requirements.__file__).with_name("reviewed_options.txt").read_text().split()


def test_each_option_of_the_release_has_been_reviewed(cpu_engines, tmp_path):
    plain("llama", tmp_path)
    prelude = """
from sgl_prebuilt.integrations.sglang import hooks
hooks.require_reviewed = lambda names, _: print("sgl-prebuilt:", *names, flush=True)
"""
    names = cpu_engines.run(tmp_path, prelude=prelude).lines[0].split()
    assert "tp_size" in names and {name for name in names if name[0] != "_"} <= set(REVIEWED)
    assert requirements._HARMLESS.keys() <= set(REVIEWED)


@pytest.mark.parametrize(("interval", "said"), [(1, "replaced"), (2, "--stream-interval is newer")])
def test_an_unknown_option_must_have_its_default(cpu_engines, tmp_path, interval, said):
    plain("llama", tmp_path)
    prelude = """
import pathlib
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda *a, **k: read(*a, **k).replace("stream_interval", "")
"""
    (line,) = cpu_engines.run(tmp_path, prelude=prelude, stream_interval=interval).lines
    assert said in line


def test_another_plugins_hook_in_the_layers(cpu_engines, tmp_path):
    prelude = """
from sglang.srt.plugins.hook_registry import HookRegistry
HookRegistry.register("sglang.srt.models.llama.LlamaMLP.forward", lambda *_, **__: None)
"""
    oracle = plain("llama", tmp_path)
    assert_falls_back(cpu_engines, tmp_path, oracle, "a hook on sglang.srt.models", prelude=prelude)


def test_a_misspelt_switch(cpu_engines, tmp_path):
    oracle = plain("llama", tmp_path)
    assert_falls_back(cpu_engines, tmp_path, oracle, "must be 1", switch="yes", prelude=AS_FIRST)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tp_size": 2}, "--tp-size 2"),
        ({"pp_size": 4}, "--pp-size 4"),
        ({"enable_lora": True}, "--enable-lora is"),
        ({"lora_paths": ["/secret"]}, "--lora-paths is"),
        ({"speculative_algorithm": "EAGLE3"}, "--speculative-algorithm EAGLE3"),
        ({"enable_torch_compile": True}, "--enable-torch-compile"),
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference"),
        ({"training_free_loop": {"k": 3}}, "--training-free-loop"),
        ({"cpu_offload_gb": 4}, "--cpu-offload-gb 4"),
        ({"moe_runner_backend": "flashinfer_cutlass"}, "--moe-runner-backend flashinfer_cutlass"),
        ({"cuda_graph_config": {"prefill": {"backend": "tc_piecewise"}}}, "tc_piecewise"),
    ],
    ids=str,
)
def test_options(options, reason):
    requirements.require_options(DEFAULTS)
    with pytest.raises(UnsupportedError, match=reason):
        requirements.require_options(DEFAULTS | options)


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_essential_option_that_has_moved(name):
    with pytest.raises(UnsupportedError, match=f"has no option {name}"):
        requirements.require_options({key: DEFAULTS[key] for key in DEFAULTS.keys() - {name}})


@pytest.mark.parametrize(
    ("capability", "dtype", "reason"),
    [
        (80, torch.bfloat16, "Hopper only"),
        (100, torch.half, "Hopper only"),
        (90, torch.float, "16 bits"),
    ],
)
def test_gpus_and_types(monkeypatch, capability, dtype, reason):
    gpu = machine.Gpu(0, "A GPU", capability, *[0] * (len(machine.Gpu._fields) - 3))
    monkeypatch.setattr(machine, "gpus", lambda: (gpu,))
    monkeypatch.setattr(machine, "require_driver", lambda _: None)
    with pytest.raises(UnsupportedError, match=reason):
        hooks.require_device(torch.device("cuda", 0), dtype)
