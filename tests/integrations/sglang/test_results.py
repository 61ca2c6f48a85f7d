"""SGLang's Engine with the plugin, against transformers in fp32."""

import pytest
import torch
import transformers

from support.checkpoints import TINY
from support.fp8_checkpoints import WIDE, rewrite
from support.random_models import random_model
from support.sglang_models import GEMMA, MODELS, STRESSED, errors_of, plain, requests, rms, total

#: Notes the first call of each of our attentions, in the log that the plugin's line goes to.
TELL_ATTENDING = """
from sgl_prebuilt.inference.model import batch
from sgl_prebuilt.integrations.sglang import attention, reports
def tell(module, name, text):
    attend = getattr(module, name)
    setattr(module, name, lambda *given, **named: reports.report(text) or attend(*given, **named))
tell(batch, "rope_and_attend", "decoding")
tell(attention, "paged_prefill_attention", "prefilling")
"""


def bound(engines, format=None):
    if "FP8" in (format or ""):
        return 0.15  # the inputs are rounded to FP8 too
    return 0.04 if format or engines.device == "cuda" else 1e-4


@pytest.mark.parametrize("model", MODELS)
def test_log_probabilities_are_transformers(engines, tmp_path, model):
    save, format = MODELS[model]
    oracle, calls = save(tmp_path), requests()
    ran = engines.run(tmp_path, calls, **STRESSED | ({"dtype": "bfloat16"} if format else {}))
    (line,) = ran.lines
    assert line.startswith("replaced the") and f"({format or ''}" in line
    assert total(ran, "cached_tokens") and total(ran, "num_retractions")
    assert rms(errors_of(ran, calls, oracle)) < bound(engines, format)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, ["prefilling", "decoding"]),
        ({"enable_mixed_chunk": True}, ["prefilling", "decoding"]),
        (
            {"attention_backend": "torch_native"},
            ["SGLang's attention stays, because its backend is TorchNativeAttnBackend"],
        ),
    ],
    ids=str,
)
def test_our_attention_runs_beside_flash_attentions_backend(cpu_engines, tmp_path, options, said):
    oracle, calls = plain("qwen3", tmp_path), requests()
    ran = cpu_engines.run(tmp_path, calls, prelude=TELL_ATTENDING, **STRESSED | options)
    assert ran.lines[0].startswith("replaced") and ran.lines[1:] == said
    assert rms(errors_of(ran, calls, oracle)) < 1e-4


def test_fp8_blocks_keep_sglangs_prefill_attention(cpu_engines, tmp_path):
    """Their long steps run SGLang's layers, some of which give it a query of another shape."""
    MODELS["fp8_blocks_moe"][0](tmp_path)
    options = {"dtype": "bfloat16", "prelude": TELL_ATTENDING}
    assert cpu_engines.run(tmp_path, requests(), **STRESSED | options).lines[1:] == ["decoding"]


@pytest.mark.parametrize(
    ("model", "options"),
    [("gemma3", {"page_size": 16}), ("llama", {"cuda_graph_backend_prefill": "full"})],
    ids=["pages of 16", "full prefill graphs"],
)
def test_other_layouts_of_a_step(gpu_engines, tmp_path, model, options):
    oracle, calls = MODELS[model][0](tmp_path), requests()
    ran = gpu_engines.run(tmp_path, calls, **STRESSED | options)
    assert ran.lines[0].startswith("replaced")
    assert rms(errors_of(ran, calls, oracle)) < bound(gpu_engines)


def test_gemma_with_a_vision_tower_counts_its_positions_from_one(cpu_engines, tmp_path):
    text = random_model(
        {"model_type": "gemma3_text", **TINY, **WIDE, **GEMMA}, torch.float32, "cpu"
    )
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text.config,
        vision_config=tower | {"num_hidden_layers": 1, "image_size": 32},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda saved: [saved.pop(n) for n in list(saved) if "vision_tower" in n])
    calls = requests()
    ran = cpu_engines.run(tmp_path, calls, enable_multimodal=False, **STRESSED)
    assert "decoder layers of Gemma3ForConditionalGeneration" in ran.lines[0]
    assert rms(errors_of(ran, calls, text.eval())) < 1e-4


def test_updated_weights_are_used(engines, tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    plain("qwen2", before)
    oracle = plain("qwen2", after)
    with torch.no_grad():
        for parameter in oracle.parameters():
            parameter.data = parameter.flip(-1)
    oracle.save_pretrained(after)
    calls, updating = requests(), ("update_weights_from_disk", {"model_path": str(after)})
    ran = engines.run(before, [updating, *calls], **STRESSED)
    assert ran.lines[0].startswith("replaced") and ran.results[0][0] is True
    assert rms(errors_of(ran._replace(results=ran.results[1:]), calls, oracle)) < bound(engines)


@pytest.mark.parametrize("model", ["gptq", "fp8_rows"])
def test_quantised_weights_refuse_an_update_and_serve_on(cpu_engines, tmp_path, model):
    save, format = MODELS[model]
    oracle, calls = save(tmp_path), requests()[:1]
    updating = "update_weights_from_disk", {"model_path": str(tmp_path)}
    ran = cpu_engines.run(tmp_path, [updating, *calls], dtype="bfloat16")
    (done, message, *_), *results = ran.results
    assert not done and "cannot update quantised weights" in message
    assert rms(errors_of(ran._replace(results=results), calls, oracle)) < bound(cpu_engines, format)


def test_random_weights_with_an_activation_order(cpu_engines, tmp_path):
    MODELS["gptq_ordered"][0](tmp_path)
    (line,) = cpu_engines.run(tmp_path, dtype="bfloat16", load_format="dummy").lines
    assert line.startswith("replaced")


#: Tells how many bytes the layers keep alive, SGLang's modules and ours together.
TELL_BYTES = """
import gc, torch
from sgl_prebuilt.integrations.sglang.decoder import FusedDecoder
def summary(decoder):
    seen, sizes, waiting = set(), {}, [decoder._layers, list(decoder._body.layers.parameters())]
    while waiting:
        if id(item := waiting.pop()) not in seen and seen.add(id(item)) is None:
            if isinstance(item, torch.Tensor):
                sizes[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
            elif not isinstance(item, type):
                waiting += gc.get_referents(item)
    return str(sum(sizes.values()))
FusedDecoder.summary = summary
"""


@pytest.mark.parametrize(
    ("model", "bits"), [("qwen3_moe", 16), ("fp8_rows", 8), ("gptq_moe", 4.25), ("awq_moe", 4.5)]
)
def test_the_weights_are_held_once(cpu_engines, tmp_path, model, bits):
    count = sum(p.numel() for p in MODELS[model][0](tmp_path).model.layers.parameters())
    (held,) = cpu_engines.run(tmp_path, prelude=TELL_BYTES, dtype="bfloat16").lines
    assert int(held) == pytest.approx(count * bits / 8, rel=0.03)


@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "fp8_rows", "gptq"])
def test_it_is_as_close_to_transformers_as_sglang_is(gpu_engines, tmp_path, model, record_property):
    oracle, calls = MODELS[model][0](tmp_path), requests()
    runs = [gpu_engines.run(tmp_path, calls, switch=switch, **STRESSED) for switch in "10"]
    assert [[line.split()[0] for line in ran.lines] for ran in runs] == [["replaced"], []]
    on, off = (rms(errors_of(ran, calls, oracle)) for ran in runs)
    record_property("errors", (on, off))
    assert on < 1.2 * off  # 200 log-probabilities give each to about 7%
