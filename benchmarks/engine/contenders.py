"""Starts our engine, SGLang's or vLLM's with random weights, and gives them all one interface."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from sgl_prebuilt.inference.checkpoint.families import FAMILIES
from sgl_prebuilt.integrations.sglang import SWITCH

#: (prompts, new tokens for each) -> how many tokens each one got. It is greedy, and ignores EOS.
Generate = Callable[[list[list[int]], int], list[int]]
OURS, PLUGGED, PEERS = "ours", "plugin", ("SGLang", "vLLM")
_CONTEXT, _LARGEST_BATCH = 20_000, 128


class Setup(NamedTuple):
    #: Those of config.json.
    fields: dict[str, Any]
    is_fp8: bool
    #: For the KV cache to hold.
    tokens: int
    #: A free one, on loopback.
    port: int

    def save(self, folder: Path) -> None:
        family = FAMILIES[self.fields["model_type"]]
        extra = {"torch_dtype": "bfloat16", "rope_theta": 5e5, "eos_token_id": 2}
        config = self.fields | extra | {"architectures": [family.architecture]}
        (folder / "config.json").write_text(json.dumps(config))

    def options(self) -> dict[str, Any]:
        """As SGLang and `Engine` spell them."""
        return {
            "load_format": "dummy",
            "max_total_tokens": max(self.tokens, _CONTEXT),
            "context_length": _CONTEXT,
            "quantization": "fp8" if self.is_fp8 else None,
        }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port: int = free.getsockname()[1]
        return port


def start_ours(setup: Setup, folder: Path, stack: ExitStack) -> Generate:
    return _calling(sp.Engine(folder, **setup.options()), stack)


def start_sglang(setup: Setup, folder: Path, stack: ExitStack, plugin: bool = False) -> Generate:
    os.environ[SWITCH] = str(int(plugin))
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    import sglang

    engine = sglang.Engine(
        model_path=str(folder),
        skip_tokenizer_init=True,
        grammar_backend="none",
        attention_backend="fa3",
        cuda_graph_max_bs_decode=_LARGEST_BATCH,
        mem_fraction_static=0.97,  # or it finds no room beside the other engines
        host="127.0.0.1",
        nccl_port=setup.port,
        log_level="warning",
        **setup.options(),
    )
    if setup.fields["model_type"] == "gpt_oss":
        _route_by_token(engine, setup.fields)
    return _calling(engine, stack)


def _route_by_token(engine: Any, fields: dict[str, Any]) -> None:
    """In SGLang's random weights the biases dominate, and send all tokens to the same experts."""
    embedding = randn(fields["vocab_size"], fields["hidden_size"])
    no_bias = embedding.new_zeros(fields["num_local_experts"])
    layers = range(fields["num_hidden_layers"])
    biases = [(f"model.layers.{layer}.mlp.router.bias", no_bias) for layer in layers]
    done, why = engine.update_weights_from_tensor(
        [("model.embed_tokens.weight", embedding), *biases], load_format="direct"
    )
    if not done:
        raise RuntimeError(why)


def start_vllm(setup: Setup, folder: Path, _stack: ExitStack) -> Generate:
    import vllm

    fields, options = setup.fields, setup.options()
    token_bytes = (
        4 * fields["num_hidden_layers"] * fields["num_key_value_heads"] * fields["head_dim"]
    )
    engine = vllm.LLM(
        str(folder),
        load_format="dummy",
        quantization=options["quantization"],
        skip_tokenizer_init=True,
        max_model_len=_CONTEXT,
        max_num_seqs=_LARGEST_BATCH,
        # It keeps a block for itself, and otherwise requires most of the GPU to be free.
        kv_cache_memory_bytes=(options["max_total_tokens"] + 256) * token_bytes,
        gpu_memory_utilization=0.05,
    )

    def generate(prompts: list[list[int]], new_tokens: int) -> list[int]:
        params = vllm.SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.generate(requests, params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    return generate


def _calling(engine: Any, stack: ExitStack) -> Generate:
    stack.callback(engine.shutdown)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[int]:
        params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": new_tokens}
        results = engine.generate(input_ids=prompts, sampling_params=params)
        return [result["meta_info"]["completion_tokens"] for result in results]

    return generate


ENGINES: dict[str, Callable[[Setup, Path, ExitStack], Generate]] = {
    OURS: start_ours,
    PLUGGED: partial(start_sglang, plugin=True),
    "SGLang": start_sglang,
    "vLLM": start_vllm,
}
