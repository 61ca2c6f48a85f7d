"""In fp32, models with sliding windows give transformers' log-probabilities, past the window."""

import json

import pytest
import torch
import transformers

import sgl_prebuilt as sp
from sgl_prebuilt.bench.shapes import SHAPES
from sgl_prebuilt.inference.checkpoint.config import read_config
from sgl_prebuilt.inference.execution.piecewise import PiecewiseLayers
from sgl_prebuilt.inference.model import attention
from support.checkpoints import (
    GEMMA3,
    GPT_OSS,
    QWEN3_MOE,
    TINY,
    edit_json,
    greedy,
    load_oracle,
    random_prompts,
    save_tiny,
)
from support.fp8_checkpoints import rewrite

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly for these")
TOLERANCE = 1e-3
WINDOW = {"sliding_window": 21}
QWEN = {**WINDOW, "use_sliding_window": True}
MIXED = {"layer_types": ["full_attention", "sliding_attention"]}
LINEAR = {"rope_type": "linear", "factor": 8.0}


def start(folder, device="cpu", **options):
    sizes = {"max_total_tokens": 512, "page_size": 8, "chunked_prefill_size": 32}
    return sp.Engine(folder, "float32", device=device, **sizes, **options)


@torch.inference_mode()
def worst_error(engine, oracle):
    """Over chunked prompts, decode steps that cross the window's length, and a prefix hit."""
    long, short, ending = random_prompts(75, 18, 9)
    errors = []
    for prompts, first in (([long, short], 0), ([long[:60] + ending], 59)):
        results = engine.generate(
            input_ids=prompts,
            sampling_params=greedy(6),
            return_logprob=True,
            logprob_start_len=first,
        )
        for prompt, result in zip(prompts, results, strict=True):
            about, tokens = result["meta_info"], torch.tensor(prompt + result["output_ids"])
            assert about["cached_tokens"] == first // 8 * 8
            expected = oracle(tokens[None]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
            scores = about["input_token_logprobs"][1:] + about["output_token_logprobs"]
            errors.append(torch.tensor([score[0] for score in scores]) - expected[first:, 0])
    return float(torch.cat(errors).abs().max())


def assert_as_transformers(folder, device="cpu", backends=("sdpa",)):
    oracle = load_oracle(folder)
    for backend in backends:
        with start(folder, device, attention_backend=backend) as engine:
            assert worst_error(engine, oracle) < TOLERANCE


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", **GPT_OSS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", WINDOW),
        ("ministral", {**WINDOW, **MIXED}),
        ("qwen2", {**QWEN, "max_window_layers": 1}),
        ("qwen3", {**QWEN, "layer_types": MIXED["layer_types"][::-1]}),
        ("qwen3_moe", {**QWEN, **QWEN3_MOE, "num_experts": 8, "num_experts_per_tok": 2}),
        ("gemma3_text", {**GEMMA3, "rope_parameters": {"full_attention": dict(LINEAR)}}),
    ],
)
def test_families(family, settings, device, tmp_path):
    assert_as_transformers(save_tiny(tmp_path, family, **settings), device, ("triton", "sdpa"))


def test_gpt_oss(gpt_oss):
    """On a GPU its experts need 16 bits, so test_logit_bound.py covers that."""
    assert_as_transformers(gpt_oss, backends=("triton", "sdpa"))


@pytest.mark.gpu
def test_gpt_oss_is_refused_in_fp32_on_a_gpu(gpt_oss):
    with pytest.raises(ValueError, match="MXFP4 experts need the dtype bfloat16"):
        start(gpt_oss, "cuda")


def test_piecewise_prefill_passes_on_the_window_and_the_sinks(gpt_oss):
    engine = start(gpt_oss)
    runner = engine._core._runner
    runner._piecewise = PiecewiseLayers(runner._model, runner._kv_cache, 20)
    assert worst_error(engine, load_oracle(gpt_oss)) < TOLERANCE


@pytest.mark.parametrize("fault", [{"window": 20}, {"window": 22}, {"sinks": None}])
def test_planted_faults_show(fault, gpt_oss):
    engine = start(gpt_oss)
    engine._core._runner._model.layers[0].attention.heads.options.update(fault)
    assert worst_error(engine, load_oracle(gpt_oss)) > 50 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings", "dropped", "changes"),
    [
        ("mistral", WINDOW, [], {"sliding_window": None}),
        ("mistral", WINDOW, [], MIXED),
        ("qwen2", {**QWEN, "max_window_layers": 1}, ["layer_types"], {}),
        ("qwen2", {**QWEN, "max_window_layers": 0}, ["layer_types"], {"use_sliding_window": False}),
        (
            "gemma3_text",
            GEMMA3,
            ["layer_types", "rope_parameters"],
            {
                "sliding_window_pattern": 2,
                "rope_theta": 5000,
                "rope_local_base_freq": 70,
                "rope_scaling": LINEAR,
            },
        ),
    ],
)
def test_published_spellings(family, settings, dropped, changes, tmp_path):
    edit_json(save_tiny(tmp_path, family, **settings) / "config.json", drop=dropped, **changes)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt_oss"])
def test_absent_keys_have_the_defaults_of_transformers(family, tmp_path):
    theirs = transformers.AutoConfig.for_model(family)
    theirs.save_pretrained(tmp_path)
    expected = read_config(tmp_path)
    sizes = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    kept = {key: getattr(theirs, key) for key in sizes.split() if family != "gemma3_text"}
    kept |= {"model_type": family, "eos_token_id": theirs.eos_token_id}
    (tmp_path / "config.json").write_text(json.dumps(kept))
    assert read_config(tmp_path) == expected


def test_gemma_3_as_gptqmodel_saves_it(tmp_path):
    expected = read_config(save_tiny(tmp_path, "gemma3_text", **GEMMA3))
    path, extra = tmp_path / "config.json", {"rope_type": "default", "rope_theta": {"local": 1}}
    ropes = json.loads(path.read_text())["rope_parameters"]
    edit_json(path, rope_parameters=ropes | extra, dtype="float16")
    assert read_config(tmp_path) == expected and not expected.prefers_fp16


@pytest.mark.parametrize("original_names", [True, False])
def test_gemma_3_with_a_vision_tower_runs_on_text(original_names, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**TINY, **GEMMA3, "tie_word_embeddings": True},
        vision_config={**sizes, "num_hidden_layers": 1, "image_size": 32},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path, save_original_format=original_names)
    edit_json(tmp_path / "config.json", drop=["tie_word_embeddings"], eos_token_id=[1, 106])
    engine = start(tmp_path)
    assert worst_error(engine, model) < TOLERANCE
    assert read_config(tmp_path).eos_ids == {1, 106} and not engine._intake.takes_images

    tower = "vision_tower.encoder.layers.9.mlp.fc1.weight"
    in_fp8 = {tower: torch.ones(4, 4).to(torch.float8_e4m3fn), f"{tower}_scale": torch.ones(4, 1)}
    expected = engine.generate(None, greedy(3), [1, 2, 3])["output_ids"]
    rewrite(tmp_path, lambda tensors: tensors.update(in_fp8))
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    assert start(tmp_path).generate(None, greedy(3), [1, 2, 3])["output_ids"] == expected


@pytest.mark.parametrize("name", ["gemma-3-12b", "gpt-oss-20b"])
def test_a_shape_with_random_weights(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name] | TINY))
    result = start(tmp_path, load_format="dummy").generate(None, greedy(2), [1, 2, 3])
    assert len(result["output_ids"]) == 2


def test_a_backend_must_name_what_the_model_needs(gpt_oss, tmp_path, monkeypatch):
    class Plain(sp.PrefillAttention):
        def __call__(self, query, keys, values, scale, **ignored):
            raise AssertionError("it must be refused before it is called")

    class Windowed(attention.TritonPrefill):
        def __call__(self, query, keys, values, scale, window=None):
            return super().__call__(query, keys, values, scale, window=window)

    monkeypatch.setitem(attention.PREFILL_BACKENDS, "plain", Plain)
    monkeypatch.setitem(attention.PREFILL_BACKENDS, "windowed", Windowed)
    with pytest.raises(ValueError, match=r"Plain\.__call__ has no parameter window or sinks;"):
        start(gpt_oss, attention_backend="plain")
    with pytest.raises(ValueError, match=r"backend windowed cannot .* no parameter sinks;"):
        start(gpt_oss, attention_backend="windowed")
    assert_as_transformers(save_tiny(tmp_path, "mistral", **WINDOW), backends=["windowed"])
