"""In fp32, greedy tokens equal transformers' for checkpoints as people save them."""

import shutil

import pytest
import safetensors.torch
import torch
import transformers

import sgl_prebuilt as sp
from support.checkpoints import (
    GRANITE_MOE,
    QWEN3_MOE,
    edit_json,
    greedy,
    load_oracle,
    oracle_greedy,
    random_prompts,
    save_tiny,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def assert_same_tokens(folder, device="cpu", oracle_folder=None):
    prompts, oracle = random_prompts(1, 14, 37, 90), load_oracle(oracle_folder or folder)
    with sp.Engine(folder, "float32", device=device, max_total_tokens=1024) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=greedy(12))
    expected = [oracle_greedy(oracle, prompt, 12) for prompt in prompts]
    assert [result["output_ids"] for result in results] == expected
    assert len({token for tokens in expected for token in tokens}) > 12, "the model is degenerate"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "shard_size": "50KB"}),
        ("llama", {"hidden_act": "gelu", "head_dim": 24, "num_key_value_heads": 1}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01}),
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True, "shard_size": "50KB"}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3_moe", QWEN3_MOE),
        ("qwen3_moe", {**QWEN3_MOE, "norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("qwen3_moe", {**QWEN3_MOE, "decoder_sparse_step": 2, "shard_size": "200KB"}),
        ("granitemoe", GRANITE_MOE),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_families(family, settings, device, tmp_path):
    assert_same_tokens(save_tiny(tmp_path, family, **settings), device)


@pytest.mark.parametrize("spelling", ["type", "rope_type", "rope_parameters"])
@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        ("default", {}),
        ("linear", {"factor": 4.0}),
        ("dynamic", {"factor": 4.0}),
        (
            "llama3",
            {
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        ),
        ("yarn", {"factor": 4.0, "original_max_position_embeddings": 128}),
        (
            "yarn",
            {
                "factor": 4.0,
                "beta_fast": 8,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
            },
        ),
    ],
)
def test_scaled_rope(kind, scaling, spelling, folder):
    if spelling == "rope_parameters":
        fields = {spelling: {"rope_type": kind, "rope_theta": 500.0, **scaling}}
    else:
        fields = {"rope_theta": 500, "rope_scaling": {spelling: kind, **scaling}}
    edit_json(folder / "config.json", drop=["rope_parameters"], **fields)
    assert_same_tokens(folder)


def test_scaling_added_by_hand_keeps_the_theta_in_rope_parameters(folder, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    meant = shutil.copytree(folder, tmp_path / "meant")
    edit_json(meant / "config.json", rope_parameters={**yarn, "rope_theta": 50.0})
    plain = {"rope_type": "default", "rope_theta": 50.0}
    edit_json(folder / "config.json", rope_parameters=plain, rope_scaling=yarn)
    assert_same_tokens(folder, oracle_folder=meant)


def test_an_old_llama_in_a_pickle(folder, tiny):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    edit_json(
        folder / "config.json",
        drop=["rope_parameters", "head_dim", "attention_bias", "mlp_bias", "dtype"],
        architectures=["LLaMAForCausalLM"],
        rope_scaling=None,
    )
    assert_same_tokens(folder, oracle_folder=tiny)


@pytest.mark.parametrize("kept", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_matrix_under_either_name(kept, tmp_path):
    original, folder = (save_tiny(tmp_path / name, tie_word_embeddings=True) for name in "ab")
    tensors = safetensors.torch.load_file(original / "model.safetensors")
    matrix = tensors.pop("model.embed_tokens.weight")
    tensors.update({f"{name}.weight": matrix.clone() for name in kept})
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert_same_tokens(folder, oracle_folder=original)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_moe", QWEN3_MOE), ("granitemoe", GRANITE_MOE)]
)
def test_experts_under_the_names_of_transformers_5(family, settings, tmp_path):
    original = save_tiny(tmp_path / "original", family, **settings)
    load_oracle(original).save_pretrained(tmp_path / "fused", save_original_format=False)
    names = safetensors.torch.load_file(tmp_path / "fused/model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in names)
    assert_same_tokens(tmp_path / "fused", oracle_folder=original)


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM2, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_a_real_model(name):
    engine, oracle = sp.Engine(name, "float32", device="cpu"), load_oracle(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    questions = ["What is the capital of France?", "Écris un haïku sur la mer 🌊, s'il te plaît."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [engine.apply_chat_template(chat) for chat in chats]
    results = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 32})
    for chat, result in zip(chats, results, strict=True):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        assert engine.apply_chat_template(chat, tokenize=True) == inputs["input_ids"][0].tolist()
        tokens = oracle.generate(**inputs, do_sample=False, max_new_tokens=32)
        expected = tokens[0, inputs["input_ids"].shape[1] :].tolist()
        assert result["output_ids"] == expected
        assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert "Paris" in results[0]["text"]
    assert name != SMOLLM2 or results[0]["output_ids"][-1] == tokenizer.eos_token_id
