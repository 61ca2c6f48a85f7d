"""A model's perplexity with and without `quantization="fp8"`, from `Engine`'s log-probabilities.

The text is the language reference that comes with Python. Long steps quantise the inputs too;
steps of 8 tokens, like those of decoding, quantise only the weights. With `--kv-cache-dtype`, it
measures that cache instead, with unquantised weights.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

import sgl_prebuilt as sp

PASSAGES, CHARACTERS = 16, 2400
SETUPS: dict[str, dict[str, Any]] = {
    "unquantised": {},
    "FP8, long steps": {"quantization": "fp8"},
    "FP8, steps of 8 tokens": {"quantization": "fp8", "chunked_prefill_size": 8},
}


def logprobs(engine: sp.Engine, passages: list[str]) -> list[float]:
    results = engine.generate(
        passages, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
    )
    return [entry[0] for r in results for entry in r["meta_info"]["input_token_logprobs"][1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--kv-cache-dtype", default="auto", help="auto or fp8_e4m3")
    parser.add_argument("--passages", type=int, default=PASSAGES, help="default: %(default)s")
    args, found = parser.parse_args(), []
    if args.passages < 1:
        parser.error(f"--passages must be 1 or more, got {args.passages}")
    model, setups = args.model, SETUPS
    if (cache := args.kv_cache_dtype) != "auto":
        setups = {"unquantised": {}, f"KV cache in {cache}": {"kv_cache_dtype": cache}}
    texts = {text[:CHARACTERS] for text in topics.values() if len(text) >= CHARACTERS}
    for name, options in setups.items():
        with sp.Engine(model, max_total_tokens=4096, **options) as engine:
            scores = logprobs(engine, sorted(texts)[: args.passages])
        found.append(math.exp(-statistics.fmean(scores)))
        rise = found[-1] / found[0] - 1
        print(f"{name}: {found[-1]:.3f} ({rise:+.2%}), {len(scores)} tokens on {engine.device}")


if __name__ == "__main__":
    main()
