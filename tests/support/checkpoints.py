"""Small random checkpoints, saved by transformers, and what transformers makes of them."""

import json
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.random_models import random_model

TINY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
QWEN3_MOE = {
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 48,
    "norm_topk_prob": True,
}
GRANITE_MOE = {
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.15,
    "logits_scaling": 6.0,
}
GEMMA3 = {
    "num_hidden_layers": 3,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 24,
    "tie_word_embeddings": False,  # with random weights, a tied model only repeats its last token
}
GPT_OSS = {
    "sliding_window": 21,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "swiglu_limit": 1.5,  # low enough to matter
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
BOS, EOS = 256, 257


def save_tiny(folder, family="llama", *, shard_size="1GB", **settings):
    model = random_model({"model_type": family, **TINY, **settings}, torch.float32, "cpu")
    return save_model(model, folder, max_shard_size=shard_size)


def save_model(model, folder, **options):
    if model.config.model_type == "gpt_oss":
        _save_in_mxfp4(model, folder)
    else:
        model.save_pretrained(folder, **options)
    return folder


@torch.no_grad()
def _save_in_mxfp4(model, folder):
    """Draws new experts. The oracle gets the same numbers, as transformers dequantises them."""
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            experts, width, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, width // 32, 16), dtype=torch.uint8)
            lowest = 125 - width.bit_length() // 2
            scales = torch.randint(lowest, lowest + 2, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.copy_(convert_moe_packed_tensors(blocks, scales))
    model.save_pretrained(folder / "dequantised")
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def save_byte_tokenizer(folder):
    """A token for each byte, then BOS (which it adds) and EOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_fallback_tokenizer(folder):
    """Llama 2's kind: a character with no token is spelt in bytes, whose ids they are."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "<unk>", *"▁ab", "▁a"]
    model = tokenizers.models.BPE(
        {name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True
    )
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens(["<s>", "</s>", "<unk>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path, *, drop=(), **changes):
    fields = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps({**fields, **changes}))


def load_oracle(folder, dtype=torch.float32, device="cpu"):
    if (dequantised := Path(folder, "dequantised")).exists():
        folder = dequantised
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if limit := getattr(model.config, "swiglu_limit", None):  # transformers 5.17 ignores it
        for layer in model.model.layers:
            layer.mlp.experts.limit = limit
    return model.to(device).eval()


@torch.inference_mode()
def oracle_greedy(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, len(prompt) :].tolist()


def random_prompts(*lengths, vocabulary=256):
    return [torch.randint(vocabulary, (length,)).tolist() for length in lengths]


def greedy(count, **others):
    return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True, **others}
