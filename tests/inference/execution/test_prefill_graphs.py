import itertools
import logging

import pytest
import torch
from hypothesis import given, strategies as st

import sgl_prebuilt as sp
from sgl_prebuilt.inference.execution.piecewise import PiecewiseLayers, token_bucket
from sgl_prebuilt.inference.execution.prefill_policy import resolve_prefill
from sgl_prebuilt.inference.model import attention
from sgl_prebuilt.inference.model.attention import SdpaPrefill, TritonPrefill
from support.checkpoints import QWEN3_MOE, TINY, greedy, random_prompts
from support.random_models import random_model

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly for these")


class OptsOut(SdpaPrefill):
    suits_capture = False


ANY = object()
#: The first row that matches decides: setting, device, graphs enabled, model allows, backend suits.
TABLE = [
    ("on", "cpu", ANY, ANY, ANY, None, "graphs need a GPU"),
    ("on", "cuda", ANY, ANY, ANY, True, "prefill_graph is on"),
    ("off", ANY, ANY, ANY, ANY, False, "prefill_graph is off"),
    ("auto", "cpu", ANY, ANY, ANY, False, "graphs need a GPU"),
    ("auto", "cuda", False, ANY, ANY, False, "disable_cuda_graph"),
    ("auto", "cuda", True, False, ANY, False, "the model does not"),
    ("auto", "cuda", True, True, False, False, "backend does not suit capture"),
    ("auto", "cuda", True, True, True, True, "the default"),
]
SPELLINGS = {"auto": ("auto", None), "on": ("on", True, "piecewise"), "off": ("off", False)}
AUTOMATIC = {("cuda", torch.bfloat16): "triton", ("cuda", torch.float16): "triton"}
REGISTRIES = [
    {"triton": triton, "sdpa": sdpa, "mine": OptsOut}
    for triton in (TritonPrefill, OptsOut)
    for sdpa in (SdpaPrefill, OptsOut)
]


@pytest.mark.parametrize("requested", ["auto", "triton", "sdpa", "mine"])
@pytest.mark.parametrize("setting", SPELLINGS)
def test_every_combination_of_the_policys_inputs(setting, requested):
    dtypes, flags = (torch.bfloat16, torch.float16, torch.float32), (True, False)
    for spelling, backends, device, dtype, enabled, allows in itertools.product(
        SPELLINGS[setting], REGISTRIES, ("cpu", "cuda"), dtypes, flags, flags
    ):
        backend = AUTOMATIC.get((device, dtype), "sdpa") if requested == "auto" else requested
        facts = setting, device, enabled, allows, backends[backend] is not OptsOut
        piecewise, reason = next(
            row[5:] for row in TABLE if all(a in (ANY, b) for a, b in zip(row, facts, strict=False))
        )
        inputs = {
            "prefill_graph": spelling,
            "attention_backend": requested,
            "backends": backends,
            "device_type": device,
            "dtype": dtype,
            "graphs_enabled": enabled,
            "model_allows": allows,
        }
        if piecewise is None:
            with pytest.raises(ValueError, match=reason):
                resolve_prefill(**inputs)
        else:
            policy = resolve_prefill(**inputs)
            assert (policy.backend, policy.piecewise) == (backend, piecewise), inputs
            assert reason in policy.reason


def test_a_registered_backend_is_used_and_the_reason_is_logged(tiny, device, caplog, monkeypatch):
    queries = []

    class Counting(sp.PrefillAttention):
        suits_capture = False

        def __call__(self, query, keys, values, scale):
            queries.append(len(query))
            table = self.page_table, self.seq_lens, self.query_starts
            return sp.paged_prefill_attention(query, keys, values, *table, scale)

    monkeypatch.setitem(attention.PREFILL_BACKENDS, "mine", None)  # so that it is removed again
    sp.register_attention_backend("mine", Counting)
    options = {"device": device, "max_total_tokens": 256}
    with caplog.at_level(logging.INFO, "sgl_prebuilt"):
        engine = sp.Engine(tiny, attention_backend="mine", **options)
    why = "the mine backend does not suit capture" if device == "cuda" else "graphs need a GPU"
    assert caplog.messages == [f"prefill runs eagerly, with mine attention: {why}"]
    usual = sp.Engine(tiny, attention_backend="triton", prefill_graph="off", **options)
    assert engine.generate("Hello", greedy(5))["text"] == usual.generate("Hello", greedy(5))["text"]
    assert len(queries) == TINY["num_hidden_layers"]


def test_wrong_settings_and_backends(tiny):
    with pytest.raises(ValueError, match="prefill_graph must be auto, on or off, got 'yes'"):
        sp.Engine(tiny, prefill_graph="yes")
    with pytest.raises(ValueError, match="must be auto, triton or sdpa, got 'trtllm_mla'"):
        sp.Engine(tiny, attention_backend="trtllm_mla")
    with pytest.raises(TypeError, match="must define __call__"):
        sp.register_attention_backend("mine", sp.PrefillAttention)
    with pytest.raises(ValueError, match="choose another name"):
        sp.register_attention_backend("triton", OptsOut)


@given(st.integers(1, 10_000))
def test_a_bucket_holds_its_tokens_with_little_to_spare(tokens):
    bucket = token_bucket(tokens)
    assert tokens <= bucket < min(2 * tokens, tokens + 64) and token_bucket(bucket) == bucket


def test_padding_adds_no_eight_of_tokens_to_a_short_step():
    assert all(-(-token_bucket(tokens) // 8) == -(-tokens // 8) for tokens in range(1, 65))


def prefill_logits(engine, prompts):
    engine.generate(input_ids=prompts, sampling_params=greedy(1))
    return engine._core._runner.logits[: len(prompts)].float().clone()


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
@pytest.mark.parametrize(
    "family", [{"model_type": "llama"}, {"model_type": "qwen3_moe", **QWEN3_MOE}]
)
def test_piecewise_prefill_equals_eager_across_buckets(tmp_path, family, backend, device):
    random_model({**TINY, **family}, torch.float32, "cpu").save_pretrained(tmp_path)
    options = {"device": device, "max_total_tokens": 1024, "attention_backend": backend}
    plain, padded, graphed = (
        sp.Engine(tmp_path, "float32", prefill_graph="off", **options) for _ in range(3)
    )
    for engine in (padded, graphed):
        runner = engine._core._runner
        runner._piecewise = PiecewiseLayers(runner._model, runner._kv_cache, 20)
    padded._core._runner._piecewise.graphs._max_graphs = 0

    # Each bucket is met with other lengths and batches than it was captured with.
    for lengths in [(3,), (70,), (20,), (4,), (100,), (24,), (1, 2), (9, 50, 30), (17, 1), (128,)]:
        prompts = random_prompts(*lengths)
        logits = prefill_logits(graphed, prompts)
        assert torch.equal(logits, prefill_logits(padded, prompts))
        torch.testing.assert_close(logits, prefill_logits(plain, prompts), atol=1e-3, rtol=1e-3)
    assert graphed._core._runner._piecewise.graphs.graph_count == (3 if device == "cuda" else 0)


@pytest.mark.gpu
def test_an_engine_captures_nothing_until_a_bucket_comes_again(tiny):
    engine = sp.Engine(tiny, max_total_tokens=256)
    graphs = engine._core._runner._piecewise.graphs
    counts, outputs = [], []
    for _ in range(3):
        counts.append(graphs.graph_count)
        outputs.append(engine.generate("Hello", greedy(6))["output_ids"])
    assert counts == [0, 0, 1] and outputs == outputs[:1] * 3
