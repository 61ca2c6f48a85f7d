import shutil

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.inference.checkpoint.four_bit_sources import Packing
from sgl_prebuilt.inference.checkpoint.mxfp4_sources import Mxfp4Source
from support.checkpoints import edit_json
from support.fp8_checkpoints import rewrite
from support.int4_checkpoints import EXPERTS, quantise, save_plain, settings_of

LAYER = "model.layers.1.mlp.down_proj"
AWQ, GPTQ = settings_of("awq"), settings_of("gptq", ordered=True)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {form: tmp_path_factory.mktemp(form) for form in ("gptq", "compressed-tensors")}
    for form, folder in folders.items():
        quantise(save_plain(folder), form, ordered=True)
    return folders


def compressed(scheme=(), **weights):
    settings = settings_of("compressed-tensors")
    settings["config_groups"]["0"].update(scheme)
    settings["config_groups"]["0"]["weights"].update(weights)
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (AWQ | {"version": "gemv"}, 'version = "gemv": the supported values are gemm'),
        (AWQ | {"version": "marlin"}, 'version = "marlin"'),
        (AWQ | {"backend": "llm-awq"}, 'backend = "llm-awq"'),
        (AWQ, "qweight is torch.int32 .*, but config.json calls for"),
        (GPTQ | {"bits": 8}, "bits = 8: only 4 bits"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 3}}}, r"dynamic: \+:\.\*: cannot use bits = 3"),
        (GPTQ | {"group_size": 16}, "group_size = 16: it must be a multiple of 32"),
        (GPTQ | {"group_size": 32}, "has 3 scales for each row of 192 .* group_size is 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format = "marlin"'),
        (GPTQ | {"is_marlin_format": True}, "Marlin-packed"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype = "int16"'),
        (GPTQ | {"rotation": "hadamard"}, "rotations are not supported"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "says that the form is gptq"),
        ({"quant_method": "bitsandbytes"}, 'quant_method = "bitsandbytes"'),
        ({"quant_method": "mxfp4"}, "supported only for gpt_oss, and this is llama"),
        (compressed(), '"compressed-tensors", but it has no weight_packed'),
        (compressed() | {"format": "marlin-24"}, 'format = "marlin-24"'),
        (compressed({"input_activations": {"num_bits": 8}}), "need unquantised inputs"),
        (compressed(type="float", strategy="tensor_group"), "this is float4"),
        (compressed(strategy="tensor"), 'strategy = "tensor"'),
        (compressed(actorder="other"), 'actorder = "other"'),
        (None, "packed layer, but config.json has no quantization_config"),
    ],
)
def test_another_form_is_refused_by_name(settings, message, originals, tmp_path):
    folder = shutil.copytree(originals["gptq"], tmp_path / "copy")
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(sp.CheckpointError, match=message):
        sp.Engine(folder, device="cpu")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        *(
            (kind, None, f"lacks the tensor .*down_proj.{kind}")
            for kind in (
                "qweight",
                "scales",
                "qzeros",
                "g_idx",
                "weight_zero_point",
                "weight_g_idx",
            )
        ),
        ("scales", lambda t: t.index_fill(1, torch.tensor(7), torch.nan), "is NaN or infinite"),
        ("weight_scale", lambda t: t.float() + 1e4, "too large for torch.float16"),
        ("scales", lambda t: t[:, :8], r"scales is torch.float16 \[5, 8\], .* shape \[5, 192\]"),
        ("scales", lambda t: t.flatten(), "scales"),
        ("scales", lambda t: t.int(), "calls for floats"),
        ("qweight", lambda t: t.T, r"qweight is torch.int32 \[192, 40\], .* shape \[40, 192\]"),
        ("qzeros", lambda t: t.float(), "qzeros is torch.float32"),
        ("g_idx", lambda t: t + 1, "g_idx must put 64 columns in each group"),
        ("g_idx", lambda t: t.clamp(max=3), "g_idx must put 64 columns in each group"),
        ("g_idx", lambda t: t[1:], r"g_idx is torch.int32 \[319\]"),
        ("g_idx", lambda t: t.float(), "calls for integers"),
        ("weight_shape", lambda t: t - 1, r"weight_shape is \[191, 319\]"),
        ("weight", lambda _: torch.ones(192, 320), "down_proj.weight is repeated|not quantised"),
        ("bias", lambda _: torch.ones(192), "down_proj.bias is repeated, or has no place"),
    ],
)
def test_damaged_tensors(kind, change, message, originals, tmp_path):
    form = "compressed-tensors" if kind.startswith("weight_") else "gptq"
    folder, name = shutil.copytree(originals[form], tmp_path / "copy"), f"{LAYER}.{kind}"
    rewrite(folder, lambda t: t.update({name: change(t.get(name))}) if change else t.pop(name))
    with pytest.raises(sp.CheckpointError, match=message):
        sp.Engine(folder, device="cpu", dtype="float16")


@pytest.mark.parametrize(("saved", "stated"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_symmetric_weights_in_the_other_format(saved, stated, tmp_path):
    quantise(save_plain(tmp_path), saved, symmetric=True)
    edit_json(tmp_path / "config.json", quantization_config=settings_of(stated, symmetric=True))
    with pytest.raises(sp.CheckpointError, match=r"qzeros has zero points that are off by one"):
        sp.Engine(tmp_path, device="cpu")


def test_a_file_with_autogptqs_own_name(folder):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    with pytest.raises(sp.CheckpointError, match=r"4bit-32g.safetensors has all .* rename it"):
        sp.Engine(folder, device="cpu")


def test_experts_with_an_activation_order(tmp_path):
    quantise(save_plain(tmp_path, "qwen3_moe", **EXPERTS), "gptq", ordered=True)
    with pytest.raises(sp.CheckpointError, match=r"experts\.0\.gate_proj has an activation order"):
        sp.Engine(tmp_path, device="cpu")


def test_a_checkpoint_is_not_quantised_again(originals):
    with pytest.raises(ValueError, match="cannot be fp8: the checkpoint is gptq already"):
        sp.Engine(originals["gptq"], device="cpu", quantization="fp8")


def test_experts_in_fp32_on_a_gpu():
    with pytest.raises(sp.UnsupportedError, match="use bfloat16 or float16"):
        Packing(32).allocate((2, 64, 64), torch.float32, torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, "lacks the tensor .*down_proj_scales"),
        ({"blocks": None}, "lacks the tensor .*down_proj_blocks"),
        ({"scales": torch.full((2, 8, 2), 255).byte()}, "is NaN or too large"),
        ({"scales": torch.full((2, 8, 2), 150).byte()}, "too large for torch.float16"),
        ({"blocks": torch.ones(2, 8, 32).byte()}, r"calls for torch.uint8 \[2, 8, 2, 16\]"),
    ],
)
def test_damaged_mxfp4_experts(changes, message, tmp_path):
    right = {"blocks": torch.ones(2, 8, 2, 16).byte(), "scales": torch.ones(2, 8, 2).byte()}
    saved = [
        (f"mlp.experts.down_proj_{k}", t) for k, t in (right | changes).items() if t is not None
    ]
    matrix = Packing(32, is_mxfp4=True).allocate((2, 8, 64), torch.float16, torch.device("cpu"))
    with pytest.raises(sp.CheckpointError, match=message):
        [fill(matrix) for _, fill in Mxfp4Source(tmp_path).gather(iter(saved), ())]
