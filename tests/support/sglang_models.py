"""Small models in each family and format that the SGLang plugin takes, and requests for them."""

from functools import partial

import torch

from support import fp8_checkpoints, int4_checkpoints
from support.checkpoints import (
    GEMMA3,
    GPT_OSS,
    GRANITE_MOE,
    edit_json,
    greedy,
    load_oracle,
    random_prompts,
    save_tiny,
)
from support.fp8_checkpoints import EXPERTS, WIDE

#: Every token takes all four experts, so that rounding cannot change its choice.
GRANITE = GRANITE_MOE | {
    "num_local_experts": 4,
    "num_experts_per_tok": 4,
    "attention_multiplier": 0.05,
}
GEMMA = GEMMA3 | {
    "tie_word_embeddings": True,  # SGLang has no other head for it
    "query_pre_attn_scalar": 300,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    },
}
STRESSED = {"chunked_prefill_size": 48, "cuda_graph_max_bs_decode": 8}


def plain(family, folder, **settings):
    return load_oracle(int4_checkpoints.save_plain(folder, family, **WIDE | settings))


def gpt_oss(folder):
    save_tiny(
        folder, "gpt_oss", **GPT_OSS | WIDE | {"intermediate_size": 96, "num_local_experts": 4}
    )
    edit_json(folder / "config.json", dtype="bfloat16")  # SGLang's attention takes this one
    return load_oracle(folder)


def fp8_blocks(family, folder, **settings):
    plain(family, folder, **settings)
    return fp8_checkpoints.by_transformers(folder)


def by_compressed_tensors(preset, family, folder, **settings):
    plain(family, folder, **settings)
    return fp8_checkpoints.by_compressed_tensors(folder, preset, ignore=("lm_head", "re:.*gate$"))


def int4(form, family, folder, **scheme):
    plain(family, folder, **EXPERTS if family == "qwen3_moe" else {})
    oracle = int4_checkpoints.quantise(folder, form, **scheme)
    if form == "compressed-tensors":
        settings = int4_checkpoints.settings_of(form, **scheme)
        group = settings["config_groups"]["0"]
        group["targets"], group["weights"]["strategy"] = ["Linear"], "group"
        edit_json(folder / "config.json", quantization_config=settings | {"ignore": ["lm_head"]})
    return oracle


#: What saves the model and returns its oracle, and its format as the plugin names it.
MODELS = {
    "llama": (partial(plain, "llama"), None),
    "mistral": (partial(plain, "mistral", sliding_window=None), None),
    "qwen2": (partial(plain, "qwen2"), None),
    "qwen3": (partial(plain, "qwen3"), None),
    "qwen3_moe": (partial(plain, "qwen3_moe", **EXPERTS), None),
    "granitemoe": (partial(plain, "granitemoe", **GRANITE), None),
    "gemma3": (partial(plain, "gemma3_text", **GEMMA), None),
    "gpt_oss": (gpt_oss, "MXFP4"),
    "fp8_rows": (partial(by_compressed_tensors, "FP8_DYNAMIC", "llama"), "FP8"),
    "fp8_blocks_moe": (partial(fp8_blocks, "qwen3_moe", **EXPERTS), "FP8 in blocks"),
    "gptq": (partial(int4, "gptq", "llama", symmetric=True), "int4"),
    "gptq_ordered": (partial(int4, "gptq", "qwen2", symmetric=True, ordered=True), "int4"),
    "gptq_moe": (partial(int4, "gptq", "qwen3_moe", symmetric=True), "int4"),
    "awq_moe": (partial(int4, "awq", "qwen3_moe"), "int4"),
    "w4a16_moe": (partial(int4, "compressed-tensors", "qwen3_moe", symmetric=True), "int4"),
    "w4a16_zeros": (partial(int4, "compressed-tensors", "llama"), "int4"),
}


def requests():
    """A prompt to score, and then batches that a graph pads. The last one has prefix hits."""
    scored, first = random_prompts(120), random_prompts(70, 9, 33)
    second = [first[0][:60] + own for own in random_prompts(1, 5, 11, 2, 30)]
    calls = [
        {"input_ids": scored, "sampling_params": greedy(1), "logprob_start_len": 0},
        *({"input_ids": batch, "sampling_params": greedy(10)} for batch in (first, second)),
    ]
    return [("generate", call | {"return_logprob": True}) for call in calls]


@torch.inference_mode()
def errors_of(ran, calls, oracle):
    """Of each log-probability that was returned."""
    errors = []
    for (_, arguments), results in zip(calls, ran.results, strict=True):
        for prompt, result in zip(arguments["input_ids"], results, strict=True):
            tokens, info = torch.tensor(prompt + result["output_ids"]), result["meta_info"]
            scores = oracle(tokens[None, :-1]).logits[0].log_softmax(-1)
            expected = scores.gather(1, tokens[1:, None]).flatten()
            # SGLang 0.5.17 can lose the first of a retracted request's output log-probabilities.
            given = torch.tensor([entry[0] for entry in info["input_token_logprobs"][1:]])
            new = torch.tensor([entry[0] for entry in info["output_token_logprobs"]])
            errors += given - expected[: len(given)], new - expected[len(expected) - len(new) :]
    return torch.cat(errors)


def rms(errors):
    return errors.square().mean().sqrt().item()


def total(ran, key):
    return sum(result["meta_info"][key] for results in ran.results for result in results)
