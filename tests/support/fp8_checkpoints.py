"""FP8 checkpoints in each published form, and transformers' model with the dequantised weights."""

import json
from types import SimpleNamespace

import safetensors.torch
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support.checkpoints import edit_json, load_oracle, save_tiny

#: Every matrix is several blocks in at least one direction.
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


def save_uneven(folder, family, **settings):
    """Blocks of rows and of columns differ in size, so that no scale can stand in for another."""
    path = save_tiny(folder, family, **(WIDE | settings)) / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    for name, tensor in tensors.items():
        if is_projection(name):
            *_, rows, width = tensor.shape
            gains = 2 ** (2 * torch.rand(-(-rows // 128), -(-width // 128)) - 1.7)
            tensor *= gains.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :width]
        if name.endswith(("q_norm.weight", "q_proj.weight")):
            tensor /= 3  # sharp attention would multiply the noise of FP8 inputs
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return folder


def is_projection(name):
    return name.endswith(("_proj.weight", "_linear.weight"))


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(
        {n: t.contiguous() for n, t in tensors.items()}, path, {"format": "pt"}
    )


def by_transformers(folder, block=(128, 128), skip=(), also=()):
    """Quantises the folder in place, as Qwen3's FP8 checkpoints are. Returns the oracle."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantiser, quantised = SimpleNamespace(quantization_config=config), {}

    def round_trip(tensors):
        for name in [n for n in tensors if is_projection(n) != n.endswith((*skip, *also))]:
            quantised.update(pair := Fp8Quantize(quantiser).convert({name: tensors[name]}))
            tensors[name] = Fp8Dequantize(quantiser)._dequantize_one(*pair.values(), torch.float32)

    rewrite(folder, round_trip)
    oracle = load_oracle(folder)
    for parameter in oracle.parameters():  # they are views of the file that is about to change
        parameter.data = parameter.data.clone()
    rewrite(folder, lambda tensors: tensors.update(quantised))
    edit_json(folder / "config.json", quantization_config=config.to_dict() | {"fmt": "e4m3"})
    return oracle


def as_autofp8(folder):
    """One scale for each tensor, under the names that AutoFP8 wrote, with static input scales."""

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            tensors[name.removesuffix("_inv")] = tensors.pop(name).reshape(())
            tensors[name.replace("weight_scale_inv", "input_scale")] = torch.tensor(0.1)
        tensors["model.layers.0.self_attn.kv_scale"] = torch.tensor(0.1)

    oracle = by_transformers(folder, block=None)
    rewrite(folder, rename)
    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    edit_json(folder / "config.json", quantization_config=config)
    return oracle


def as_modelopt(folder, algorithm):
    """With the scales' shapes that ModelOpt 0.49 exports, and its settings in its own file only."""

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            scales, rows = tensors.pop(name), len(tensors[name.removesuffix("_scale_inv")])
            if algorithm == "FP8_PB_WO":
                scales = scales[:, None, :, None]
            else:
                scales = scales.reshape(()) if algorithm == "FP8" else scales.flatten().repeat(rows)
            tensors[name.removesuffix("_inv")] = scales
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.1)

    oracle = by_transformers(folder, block=(128, 128) if algorithm == "FP8_PB_WO" else None)
    rewrite(folder, rename)
    state_modelopt(folder, quant_algo=algorithm, kv_cache_quant_algo="FP8")
    return oracle


def state_modelopt(folder, **settings):
    edit_json(folder / "config.json", drop=["quantization_config"])
    stated = {"producer": {"name": "modelopt"}, "quantization": settings}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))


def with_separate_experts(folder):
    """Granite's stacks of experts, split as llm-compressor saves them."""

    def split(tensors):
        for name in [name for name in tensors if "put_linear" in name]:
            block, stack, suffix = name.rsplit(".", 2)
            kinds = ["gate", "up"] if stack == "input_linear" else ["down"]
            for index, expert in enumerate(tensors.pop(name)):
                for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                    tensors[f"{block}.experts.{index}.{kind}_proj.{suffix}"] = part.clone()

    oracle = by_transformers(folder)
    rewrite(folder, split)
    return oracle


@torch.no_grad()
def by_compressed_tensors(folder, preset, *, weights_only=False, ignore=("lm_head",), **weights):
    """`weights` changes the preset's settings for weights."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, oracle = load_oracle(folder), load_oracle(folder)
    for parameter in (*model.parameters(), *oracle.parameters()):
        parameter.data = parameter.data.clone()
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    if weights_only:
        scheme.input_activations = None
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            # The library leaves it to its caller to find the extremes.
            down, across = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.unflatten(1, (across, -1)).unflatten(0, (down, -1))
            extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
            scales, zeros = calculate_qparams(*extremes, scheme.weights)
            zeros = None if scheme.weights.symmetric else module.weight_zero_point.copy_(zeros)
            module.weight_scale.copy_(scales.view_as(module.weight_scale))
            rounded = quantization.fake_quantize(
                module.weight, module.weight_scale, zeros, scheme.weights
            )
            oracle.get_submodule(name).weight.copy_(rounded)
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return oracle
