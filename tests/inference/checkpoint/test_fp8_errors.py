import shutil

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.inference.checkpoint.config import read_config
from sgl_prebuilt.inference.checkpoint.quantization import Fp8Config
from sgl_prebuilt.inference.execution.placement import choose_quantization
from support import fp8_checkpoints as saved
from support.checkpoints import edit_json
from support.targets import skip_unless_built_for

WEIGHT = "model.layers.1.mlp.down_proj.weight"
SCALE = f"{WEIGHT}_scale_inv"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = saved.save_uneven(tmp_path_factory.mktemp("fp8"), "llama")
    saved.by_transformers(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def compressed(weights=(), **others):
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel", **dict(weights)}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return config | {"config_groups": {"group_0": group}} | others


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, 'quant_method = "hqq": the supported values are fp8, compr'),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'fmt = "e5m2"'),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "only blocks of 128 x 128"),
        (compressed({"type": "int", "num_bits": 8}), "only symmetric FP8 .* this is int8"),
        (compressed({"num_bits": 4}), "this is float4"),
        (compressed({"symmetric": False}), "only symmetric FP8"),
        (compressed({"strategy": "group", "group_size": 32}), 'strategy = "group"'),
        (compressed(config_groups={"W4A16": ["Linear"]}), "W4A16 .* the supported presets"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(format="dense"), 'format = "dense"'),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, '"NVFP4": modelopt'),
        ({"quant_method": "modelopt"}, "quant_algo = null: modelopt"),
        (None, "is FP8, but config.json has no quantization_config"),
    ],
)
def test_another_scheme_is_refused_by_name(config, message, folder):
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(sp.CheckpointError, match=message):
        sp.Engine(folder, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(SCALE), "down_proj.weight is torch.float8_e4m3fn, and has no scale"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].float()}), "is torch.float32, and has a scale"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].to(torch.float8_e5m2)}), "is torch.float8_e5m2"),
        (lambda t: t.update({SCALE: t[SCALE].T}), r"have shape \[3, 2\]; for \[256, 384\]"),
        (lambda t: t.update({SCALE: t[SCALE].byte()}), "does not hold floats"),
        (lambda t: t[SCALE][1, 2].zero_(), "a scale of .*down_proj.weight is zero, but"),
        (lambda t: t.update({SCALE: torch.zeros(())}), "is zero, but the weights"),
        (lambda t: t[SCALE][0, 1].fill_(torch.nan), "down_proj.weight is NaN or infinite"),
        (lambda t: t[SCALE][0, 1].fill_(torch.inf), "is NaN or infinite"),
        (lambda t: t.update({f"{WEIGHT}_scale": t[SCALE] * 2}), "is repeated"),
        (lambda t: t.update({"model.other.weight_scale": torch.ones(1)}), "but not that tensor"),
        (lambda t: t.update({f"{WEIGHT}_zero_point": torch.ones(1)}), "zero_point .* has no place"),
    ],
)
def test_tensors_that_do_not_match_their_scales(change, message, folder):
    saved.rewrite(folder, change)
    with pytest.raises(sp.CheckpointError, match=message):
        sp.Engine(folder, device="cpu")


def test_a_pruned_block_may_have_a_zero_scale(folder):
    def prune(tensors):
        tensors[SCALE][1, 2] = 0
        tensors[WEIGHT][128:, 256:] = -0.0

    saved.rewrite(folder, prune)
    assert sp.Engine(folder, device="cpu").quantization == "fp8"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_algo": "W4A8_AWQ"}, '"W4A8_AWQ": modelopt'),
        ({"quant_algo": "fp8_pb_wo", "group_size": 64}, "group_size = 64: modelopt"),
    ],
)
def test_another_scheme_in_modelopts_own_file(settings, message, folder):
    saved.state_modelopt(folder, **settings)
    with pytest.raises(sp.CheckpointError, match=f"hf_quant_config.json.*{message}"):
        sp.Engine(folder, device="cpu")


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
        {"quant_algo": "FP8", "producer": {"name": "modelopt"}},
        {"quantization": {"quant_algo": "FP8"}},
    ],
)
def test_modelopts_settings_in_config_json(config, folder):
    edit_json(folder / "config.json", quantization_config=config)
    assert read_config(folder).quantization == Fp8Config()


def test_modelopts_file_may_say_that_nothing_is_quantised(folder):
    saved.state_modelopt(folder, quant_algo=None, kv_cache_quant_algo=None)
    assert read_config(folder).quantization is None


def test_another_quantization_argument(original):
    with pytest.raises(ValueError, match="quantization must be fp8 or None, got 'awq'"):
        sp.Engine(original, quantization="awq")


@pytest.mark.fake_driver
def test_a_gpu_without_fp8_instructions_is_refused_by_name(driver):
    skip_unless_built_for(80)
    driver.capabilities = [80]
    for asked in (("fp8", None), (None, Fp8Config())):
        with pytest.raises(sp.UnsupportedError, match="sm_80 code, which has no FP8 instructions"):
            choose_quantization(*asked, torch.device("cuda", 0))
