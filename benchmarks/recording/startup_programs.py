"""The programs that benchmarks/recording/startup.py starts. They know nothing of sgl-prebuilt."""

import argparse
import hashlib
import json
import os
import random
import subprocess
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

#: Each is (batch, prompt tokens).
RECORDED = [(1, 128), (3, 37), (16, 512), (29, 2000)]
NEW_TOKENS = 16
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 50}
GREEDY = {"temperature": 0}


def weights(args: argparse.Namespace) -> None:
    """Gives a folder with a config.json seeded random weights, from which varied tokens come."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    # With tied embeddings or small weights, a random model only repeats its last token.
    config = AutoConfig.from_pretrained(args.model, tie_word_embeddings=False)
    config.initializer_range = 2 / config.hidden_size**0.5
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(args.model)
    words = models.WordLevel({f"t{token}": token for token in range(config.vocab_size)}, "t0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(args.model)


def engine(args: argparse.Namespace) -> None:
    """SGLang's. Its first result is a sampled token, which needs FlashInfer's sampling module."""
    import sglang

    options = {"skip_tokenizer_init": True, "random_seed": 0, "log_level": "warning"}
    started = sglang.Engine(model_path=str(args.model), **options | args.options)
    draw = random.Random(0)

    def generate(lengths: list[int], sampling: dict[str, Any], count: int) -> list[list[int]]:
        prompts = [[draw.randrange(1000) for _ in range(length)] for length in lengths]
        params = {**sampling, "max_new_tokens": count, "ignore_eos": True}
        return [out["output_ids"] for out in started.generate(None, params, prompts)]

    print("result", generate([128], SAMPLED, 1), flush=True)
    # Sampled requests go first, because timing may merge a greedy batch with the end of a sampled
    # one. SGLang then draws random numbers for it, which shifts the later sampled tokens.
    for sampling in (SAMPLED, GREEDY):
        for batch, length in RECORDED:
            tokens = generate([length] * batch, sampling, NEW_TOKENS)
            distinct = len({token for row in tokens for token in row})
            print("result", batch, length, f"{distinct} distinct", tokens, flush=True)
    ragged = [
        [round(2048 ** draw.random()) for _ in range(n % 32 + 1)] for n in range(args.unrecorded)
    ]
    extremes = [[1], [2048], [1] * 32, [2048] * 32] if args.unrecorded else []
    for lengths in extremes + ragged:
        generate(lengths, draw.choice([GREEDY, SAMPLED]), NEW_TOKENS)
    started.shutdown()


def llm(args: argparse.Namespace) -> None:
    """vLLM's. Its first result is a sampled token too."""
    from vllm import LLM, SamplingParams

    started = LLM(str(args.model), **{"skip_tokenizer_init": True, "seed": 0} | args.options)

    def generate(prompts: list[list[int]], sampling: dict[str, Any], count: int) -> Any:
        params = SamplingParams(**sampling, max_tokens=count, ignore_eos=True, detokenize=False)
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        return started.generate(given, params, use_tqdm=False)[0].outputs[0].token_ids

    _send_traffic(generate)


def server(args: argparse.Namespace) -> None:
    """Starts the OpenAI-style server that follows `--`, on --port, and sends it requests."""
    address = f"http://127.0.0.1:{args.port}/v1"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def generate(prompts: list[list[int]], sampling: dict[str, Any], count: int) -> Any:
        body = {"model": name, "prompt": prompts, "max_tokens": count, "ignore_eos": True}
        data, headers = json.dumps(body | sampling).encode(), {"Content-Type": "application/json"}
        with opener.open(urllib.request.Request(f"{address}/completions", data, headers)) as reply:
            return json.load(reply)["choices"][0]["text"].split()

    with subprocess.Popen([*args.command, "--host=127.0.0.1", f"--port={args.port}"]) as started:
        try:
            name = ""
            while not name and started.poll() is None:
                time.sleep(0.1)
                with suppress(OSError), opener.open(f"{address}/models") as reply:
                    name = json.load(reply)["data"][0]["id"]
            _send_traffic(generate)
        finally:
            started.terminate()


def _send_traffic(generate: Callable[[list[list[int]], dict[str, Any], int], Any]) -> None:
    """Only single prompts give results, since timing decides how a batch is split into steps."""
    draw = random.Random(0)

    def prompts(batch: int, length: int) -> list[list[int]]:
        return [[draw.randrange(1000) for _ in range(length)] for _ in range(batch)]

    print("result", generate(prompts(1, 128), SAMPLED, 1), flush=True)
    for _, length in RECORDED:
        print("result", length, generate(prompts(1, length), GREEDY, NEW_TOKENS), flush=True)
    for sampling in (SAMPLED, GREEDY):
        for batch, length in RECORDED:
            generate(prompts(batch, length), sampling, NEW_TOKENS)


def loaders(args: argparse.Namespace) -> None:
    """Loads a module of SGLang 1.0 and one of FlashInfer, both for an H100. Needs no GPU."""
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        import torch
        from flashinfer.jit.page import gen_page_module
        from sglang.kernels.ops.layernorm import norm

        functions = (
            norm._jit_qknorm_module(128, torch.bfloat16).qknorm,
            gen_page_module().build_and_load().append_paged_kv_cache,
        )
    print("result", *map(callable, functions), flush=True)


def compiled(args: argparse.Namespace) -> None:
    """Two transformer layers under torch.compile."""
    import torch

    torch.manual_seed(0)
    layers = (torch.nn.TransformerEncoderLayer(1024, 16, 4096, activation="gelu") for _ in range(2))
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16).eval()
    forward = torch.compile(model, mode=args.mode, dynamic=True)
    shapes = [(length, batch) for batch, length in RECORDED[1:3]]
    draw = random.Random(0)
    shapes += [(draw.randint(2, 2048), draw.randint(2, 32)) for _ in range(args.unrecorded)]
    with torch.no_grad():
        for shape in shapes:
            output = forward(torch.randn(*shape, 1024, device="cuda", dtype=torch.bfloat16))
            print("result", shape, _digest(output), flush=True)


def vit(args: argparse.Namespace) -> None:
    """ViT-S under torch.compile, at each batch size in --sizes."""
    import torch
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    config = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    model = ViTForImageClassification(config).to(*_device_and_dtype()).eval()
    forward = torch.compile(model, mode=args.mode)
    with torch.no_grad():
        for batch in args.sizes:
            images = torch.randn(batch, 3, 224, 224).to(*_device_and_dtype())
            print("result", batch, forward(images).logits.argmax(-1).tolist(), flush=True)


def generate(args: argparse.Namespace) -> None:
    """transformers' own, on four compiled layers of Qwen2-0.5B, at each length in --sizes."""
    import torch
    from transformers import Qwen2Config, Qwen2ForCausalLM

    torch.manual_seed(0)
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "vocab_size": 32000}
    config = Qwen2Config(num_hidden_layers=4, **heads, **sizes)
    model = Qwen2ForCausalLM(config).to(*_device_and_dtype()).eval()
    model.forward = torch.compile(model.forward, mode=args.mode)
    for length in args.sizes:
        prompt = torch.randint(1000, (1, length)).to(model.device)
        tokens = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)
        print("result", length, tokens[0, length:].tolist(), flush=True)


def _device_and_dtype() -> tuple[str, Any]:
    import torch

    return ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def product(args: argparse.Namespace) -> None:
    """One of DeepGEMM's, which runs nvcc from C++."""
    import deep_gemm
    import torch

    torch.manual_seed(0)
    a, b, out = torch.randn(3, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    deep_gemm.bf16_gemm_nt(a, b, out)
    print("result", _digest(out), flush=True)
    torch.testing.assert_close(out, a @ b.T, atol=0.1, rtol=0.02)


def _digest(tensor: Any) -> str:
    return hashlib.sha256(tensor.float().cpu().numpy().tobytes()).hexdigest()


def main() -> None:
    known = weights, engine, llm, server, loaders, compiled, vit, generate, product
    programs = {program.__name__: program for program in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=programs)
    parser.add_argument("--model", type=Path, help="a checkpoint's folder")
    parser.add_argument("--options", type=json.loads, default={}, help="of the engine, as JSON")
    parser.add_argument("--port", type=int, default=8000, help="of the server")
    parser.add_argument("command", nargs="*", help="the server's")
    parser.add_argument("--mode", default="default", help="of torch.compile")
    parser.add_argument("--unrecorded", type=int, default=0, help="random shapes to run as well")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 3], help="in this order")
    args = parser.parse_intermixed_args()
    programs[args.program](args)


if __name__ == "__main__":
    main()
