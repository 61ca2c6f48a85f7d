"""What cannot be run right is refused, with its cause."""

import json

import pytest
import safetensors.torch
import torch

import sgl_prebuilt as sp
from support.checkpoints import edit_json, greedy, save_tiny

QWEN2 = {"model_type": "qwen2", "architectures": None}
GEMMA3 = {"model_type": "gemma3_text", "architectures": None, "rope_parameters": None}
MISTRAL = {"model_type": "mistral", "architectures": None}
MIXED = {"layer_types": ["full_attention", "sliding_attention"]}
LINEAR = {"type": "linear", "factor": 2}


def assert_refused(folder, message):
    with pytest.raises(sp.CheckpointError, match=message):
        sp.Engine(folder, device="cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "unsupported architecture .*gemma2.*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, 'quant_method = "awq"'),
        ({"hidden_act": "relu"}, 'hidden_act = "relu": the supported values are silu'),
        ({"rope_scaling": {"type": "longrope"}}, 'rope_type = "longrope"'),
        ({"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ({"rope_scaling": {"full_attention": {}}}, "differ by layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_parameters": None, "rope_scaling": {"factor": 4}}, "needs a rope_type"),
        (
            {"rope_parameters": {"partial_rotary_factor": 0.5}, "rope_scaling": LINEAR},
            "partial_rotary_factor = 0.5",
        ),
        ({"rope_parameters": {**LINEAR, "factor": 8}, "rope_scaling": LINEAR}, "about factor"),
        ({"rope_theta": 77, "rope_scaling": LINEAR}, "disagree about rope_theta"),
        ({"is_causal": False}, "is_causal = false"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        (MIXED, "LlamaForCausalLM has no sliding-window layers"),
        ({**QWEN2, **MIXED}, "sliding_attention needs use_sliding_window"),
        (
            {**QWEN2, **MIXED, "model_type": "qwen3_moe", "use_sliding_window": True},
            "all the layers",
        ),
        ({**MISTRAL, **MIXED, "sliding_window": None}, "needs a sliding_window"),
        ({**MISTRAL, "sliding_window": 0}, "sliding_window = 0"),
        ({**MISTRAL, "layer_types": ["full_attention"]}, "each of 2 layers"),
        ({**MISTRAL, "layer_types": ["linear_attention"] * 2}, "linear_attention is neither"),
        ({**GEMMA3, "final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        ({**GEMMA3, "attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ({**GEMMA3, "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({**GEMMA3, "hidden_activation": "relu"}, 'hidden_activation = "relu"'),
        ({**GEMMA3, "sliding_window": None}, "sliding_window = null"),
        ({**GEMMA3, "rope_parameters": LINEAR}, "its keys must be full_attention and sliding"),
        ({"model_type": "gpt_oss", "architectures": None}, "MXFP4 experts.*no quant_method"),
        (
            {**QWEN2, "model_type": "granitemoe", "num_local_experts": 2, "num_experts_per_tok": 3},
            "num_local_experts = 2",
        ),
        ({"hidden_size": "64"}, 'hidden_size = "64": it must be a number'),
        ({"vocab_size": None}, "lacks vocab_size"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers = 1000000: the limit is 4096"),
        ({"architectures": ["a" * 10**6]}, r"architectures \[.a{1,200}\); the supported"),
        ({"num_key_value_heads": 3}, "must divide the 4 attention heads"),
        ({"eos_token_id": "</s>"}, "an id or a list"),
        ({"intermediate_size": 128}, r"down_proj\.weight is .* calls for .*\[64, 128\]"),
        ({"num_hidden_layers": 3}, r"lacks the tensors layers\.2\..* and 6 more"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* has no place in the model"),
        ({"attention_bias": True}, r"lacks the tensors .*q_proj\.bias"),
    ],
)
def test_settings(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file(folder, file, kept):
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(data[: int(len(data) * kept)])
    assert_refused(folder, f"{file} .*truncated")


def test_missing_and_escaping_shards(tmp_path):
    folder = save_tiny(tmp_path, shard_size="100KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(folder, f"lacks the shards {shard.name}")
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    assert_refused(folder, "files beside it")


def test_an_untied_model_without_its_head_and_an_integer_tensor(folder):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    head = tensors.pop("lm_head.weight")
    safetensors.torch.save_file(tensors, path)
    assert_refused(folder, r"lacks the tensors lm_head\.weight")
    safetensors.torch.save_file({**tensors, "lm_head.weight": head.to(torch.int8)}, path)
    assert_refused(folder, r"lm_head\.weight is torch\.int8")


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("adapter_config.json", {"r": 8}, "adapters are not supported"),
        ("generation_config.json", {"suppress_tokens": [5]}, "suppress_tokens"),
        ("generation_config.json", {"stop_strings": ["a"]}, "stop_strings"),
        ("generation_config.json", {"forced_bos_token_id": 0}, "forced_bos_token_id"),
    ],
)
def test_other_files_that_would_change_the_tokens(folder, file, fields, message):
    (folder / file).write_text(json.dumps(fields))
    assert_refused(folder, message)


def test_sampling_that_the_engine_lacks_is_named(folder, caplog):
    edit_json(folder / "generation_config.json", typical_p=0.9, num_beams=1, top_k=20)
    sp.Engine(folder, device="cpu")
    assert "generation_config.json: not using typical_p: " in caplog.text


def test_a_llama_with_a_window_stays_inside_it(folder):
    edit_json(folder / "config.json", sliding_window=24)
    assert sp.Engine(folder, device="cpu").context_length == 24


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_template_file_must_be_utf_8(folder, encoding):
    (folder / "chat_template.jinja").write_text("{{ messages }}", encoding)
    assert_refused(folder, r"chat_template\.jinja is not UTF-8.*save it as UTF-8")


def test_not_a_checkpoint(tmp_path):
    assert_refused(tmp_path, r"cannot read .*config\.json")
    assert_refused("./nowhere", "not a folder, nor a hub name")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, engine, encoding):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
        path.write_bytes(text.encode(encoding))
    result = sp.Engine(folder, device="cpu").generate("hi", greedy(6))
    assert result["output_ids"] == engine.generate("hi", greedy(6))["output_ids"]
