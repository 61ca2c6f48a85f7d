"""With an FP8 KV cache, log-probabilities are transformers' with its keys and values so rounded."""

import pytest
import torch
import transformers

import sgl_prebuilt as sp
from sgl_prebuilt.bench import measure
from sgl_prebuilt.cli import main
from sgl_prebuilt.inference.checkpoint.config import read_config
from sgl_prebuilt.inference.checkpoint.kv_scales import read_kv_scales
from sgl_prebuilt.inference.execution import loading
from sgl_prebuilt.inference.execution.piecewise import PiecewiseLayers
from sgl_prebuilt.inference.model import attention
from support import fp8_checkpoints as saved
from support.checkpoints import GPT_OSS, edit_json, greedy, load_oracle, random_prompts, save_tiny

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly for these")
FP8 = torch.float8_e4m3fn
SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor"}
#: Each layer's, for keys and for values. The small ones clip, which shows above bf16's noise.
SCALES = [(0.004, 23.0), (19.0, 0.0015)]
FAMILIES = {"llama": {"head_dim": 64}, "gpt_oss": {**GPT_OSS, "head_dim": 64, "hidden_size": 256}}
#: The error's greatest share of what the rounding itself changes. Even in fp32, a number that is
#: close to a tie may round the other way. On the CPU, bf16 gives up to 0.1.
BOUNDS = {"float32": 0.02, "bfloat16": 0.25}


def add_scales(folder, scales):
    tensors = {f"model.layers.{name}": torch.as_tensor(value) for name, value in scales.items()}
    saved.rewrite(folder, lambda others: others.update(tensors))


def start(folder, dtype="float32", device="cpu", kv_cache_dtype="fp8_e4m3", **options):
    sizes = {"max_total_tokens": 512, "page_size": 8, "chunked_prefill_size": 32}
    return sp.Engine(folder, dtype, device=device, kv_cache_dtype=kv_cache_dtype, **sizes | options)


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, layer, *others, **options):
        keys, values = (
            (given / scale).clamp(-448, 448).to(FP8).float() * scale
            for given, scale in zip((keys, values), SCALES[layer], strict=True)
        )
        return super().update(keys, values, layer, *others, **options)


@pytest.fixture(scope="module", params=FAMILIES)
def calibrated(request, tmp_path_factory):
    """A checkpoint with SCALES, and its oracle. Llama's has a scheme for nothing else."""
    family = request.param
    folder = save_tiny(tmp_path_factory.mktemp(family), family, **FAMILIES[family])
    oracle = load_oracle(folder)
    for parameter in oracle.parameters():  # they are views of the file that is about to change
        parameter.data = parameter.data.clone()
    for layer, (k, v) in enumerate(SCALES):
        add_scales(folder, {f"{layer}.self_attn.k_scale": [k], f"{layer}.self_attn.v_scale": [v]})
    if family == "llama":
        stated = {"quant_method": "compressed-tensors", "kv_cache_scheme": SCHEME}
        edit_json(folder / "config.json", quantization_config=stated | {"config_groups": {}})
    return folder, oracle


@torch.inference_mode()
def error_share(engine, oracle):
    """The worst of chunked prompts, decode steps past the window's length, and a prefix hit.

    It is near 0 if the engine rounds as RoundingCache does, and near 1 if it does not round.
    """
    long, short, ending = random_prompts(75, 18, 30)
    parts = {"chunks": [], "decode": [], "hit": []}
    for prompts, first in (([long, short], 0), ([long[:60] + ending], 59)):
        results = engine.generate(
            None, greedy(12), prompts, return_logprob=True, logprob_start_len=first
        )
        for prompt, result in zip(prompts, results, strict=True):
            about, tokens = result["meta_info"], torch.tensor(prompt + result["output_ids"])
            assert about["cached_tokens"] == first // 8 * 8
            scores = about["input_token_logprobs"][1:] + about["output_token_logprobs"]
            rounded, plain = (
                oracle(tokens[None], past_key_values=cache)
                .logits[0]
                .log_softmax(-1)
                .gather(1, tokens[1:, None])[first:, 0]
                for cache in (RoundingCache(), None)
            )
            errors = torch.stack([torch.tensor([score[0] for score in scores]), plain]) - rounded
            parts["hit" if first else "chunks"].append(errors[:, :-11])
            parts["decode"].append(errors[:, -11:])
    ours, unrounded = torch.stack([torch.cat(p, 1).abs().mean(1) for p in parts.values()]).T
    assert unrounded.min() > 0.1
    share = float((ours / unrounded).max())
    print(f"error share {share:.4f}")
    return share


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_as_transformers_with_the_same_rounding(calibrated, backend, device):
    folder, oracle = calibrated
    dtype = "bfloat16" if device == "cuda" else "float32"
    with start(folder, dtype, device, attention_backend=backend) as engine:
        runner = engine._core._runner
        assert engine.kv_cache_dtype is runner._kv_cache[0][0].dtype is FP8
        runner._kv_cache[0][0].untyped_storage().fill_(0x7F)  # NaN, in every layer's unused slots
        if device == "cpu":
            runner._piecewise = PiecewiseLayers(runner._model, runner._kv_cache, 20)
        assert error_share(engine, oracle) < BOUNDS[dtype]
        if device == "cuda":
            assert runner._decode_graphs.graph_count and runner._piecewise.graphs.graph_count


@pytest.mark.parametrize(("layer", "name"), [(0, "k_scale"), (1, "v_scale")])
def test_a_planted_wrong_scale_shows(calibrated, layer, name, device, monkeypatch):
    def one_is_lost(*arguments):
        scales = read_kv_scales(*arguments)
        scales[layer][name] = 1.0
        return scales

    monkeypatch.setattr(loading, "read_kv_scales", one_is_lost)
    folder, oracle = calibrated
    with start(folder, "bfloat16", device) as engine:
        assert error_share(engine, oracle) > BOUNDS["bfloat16"]


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 4.0}, (0.5, 4)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 4.0}, (0.5, 4)),
        ({"k_scale": 0.5, "v_scale": 4.0, "k_zero_point": 0.0, "kv_scale": 2.0}, (0.5, 4)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_scale": 0.5}, (0.5, 0.5)),
    ],
)
def test_spellings(scales, expected, folder):
    add_scales(folder, {f"1.self_attn.{name}": value for name, value in scales.items()})
    saved.state_modelopt(folder, quant_algo=None, kv_cache_quant_algo="FP8")
    layers = start(folder)._core._runner._model.layers
    assert [tuple(a.attention.heads.kv_scales.values()) for a in layers] == [(1, 1), expected]


def test_scales_beside_fp8_weights(folder):
    saved.as_autofp8(folder)
    heads = start(folder)._core._runner._model.layers[0].attention.heads
    assert heads.kv_scales == pytest.approx({"k_scale": 0.1, "v_scale": 0.1})


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.nan, "is nan"),
        (torch.inf, "is inf"),
        (0.0, "is 0,"),
        (-1.0, "is -1,"),
        (1e-30, "is 1e-30"),
        ([0.5, 0.5], r"is torch.float32 \[2\], .* one float for all"),
        (2, "is torch.int64"),
    ],
)
def test_a_bad_scale_matters_only_to_an_fp8_cache(scale, message, folder, engine):
    add_scales(folder, {"1.self_attn.v_scale": scale})
    with pytest.raises(sp.CheckpointError, match=f"layers.1.self_attn.v_scale {message}"):
        start(folder)
    result = start(folder, kv_cache_dtype="auto").generate("hi", greedy(3))
    assert result["output_ids"] == engine.generate("hi", greedy(3))["output_ids"]


def test_scales_for_another_format_are_refused(folder):
    add_scales(folder, {"0.self_attn.k_proj.k_scale": 0.5})
    saved.state_modelopt(folder, kv_cache_quant_algo="NVFP4")
    with pytest.raises(sp.CheckpointError, match="calibrated for nvfp4"):
        start(folder)
    assert read_config(folder).quantization is None


@pytest.mark.parametrize("name", ["fp8_e5m2", "nvfp4", "mxfp8", "bf16", "fp8", None])
def test_other_dtypes_are_refused(name, tiny):
    with pytest.raises(ValueError, match=rf"kv_cache_dtype must .* \(float32\), got {name!r}"):
        start(tiny, kv_cache_dtype=name)


def test_the_engines_own_dtype_may_be_named(tiny):
    assert start(tiny, "bfloat16", kv_cache_dtype="bf16").kv_cache_dtype is torch.bfloat16


def test_a_backend_must_name_the_scales_only_for_an_fp8_cache(tiny, monkeypatch):
    class Plain(attention.TritonPrefill):
        def __call__(self, query, keys, values, scale, **options):
            assert not options
            return super().__call__(query, keys, values, scale)

    monkeypatch.setitem(attention.PREFILL_BACKENDS, "plain", Plain)
    start(tiny, kv_cache_dtype="auto", attention_backend="plain").generate("hi", greedy(1))
    with pytest.raises(ValueError, match=r"FP8 KV cache: .* no parameter k_scale or v_scale;"):
        start(tiny, attention_backend="plain")


def test_the_same_memory_holds_more_tokens(tiny, monkeypatch):
    monkeypatch.setattr(loading, "cache_budget", lambda *_: 2**17)
    plain, fp8 = (
        start(tiny, kv_cache_dtype=name, max_total_tokens=None)._intake.cache_tokens
        for name in ("auto", "fp8_e4m3")
    )
    assert (plain, fp8) == (256, 1024)


def test_the_generate_command(tiny, capsys):
    options = ["--model", str(tiny), "--device", "cpu", "--kv-cache-dtype", "fp8_e4m3"]
    assert main(["generate", *options, "--prompt", "hi", "--max-new-tokens", "1"]) == 0
    assert "float32 with an FP8 KV cache" in capsys.readouterr().err


def test_the_bandwidth_limit_counts_a_byte_for_each_number(tiny, monkeypatch):
    monkeypatch.setattr(measure, "_request_seconds", lambda *arguments: arguments[-1])
    plain, fp8 = (
        measure.measure_case(start(tiny, kv_cache_dtype=name), read_config(tiny), 1, 9, 2, 1e3)
        for name in ("auto", "fp8_e4m3")
    )
    tokens, numbers = 10, 2 * 2 * 2 * 16
    assert plain["floor_ms"] - fp8["floor_ms"] == pytest.approx(tokens * numbers * (4 - 1))
