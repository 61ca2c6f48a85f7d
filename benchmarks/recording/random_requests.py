"""Sends a running OpenAI-style server seeded random requests, over all sampling options and sizes.

sgl-prebuilt freeze -- SERVER                       # and install the wheel
sgl-prebuilt run --strict --summary -- SERVER &
python -m benchmarks.random_requests --port PORT    # then stop the server, and read its summary

The requests are drawn without the traffic of `freeze`, so that they can show what that lacks.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any


def random_body(draw: random.Random, context_length: int) -> dict[str, Any]:
    def tokens(most: int) -> list[int]:
        return [draw.randrange(1000) for _ in range(round(most ** draw.random()))]

    options = {
        "top_p": draw.uniform(0.1, 1),
        "top_k": draw.randint(1, 200),
        "min_p": draw.uniform(0, 0.3),
        "seed": draw.getrandbits(draw.choice([8, 31, 62])),
        **{f"{name}_penalty": draw.uniform(-1, 2) for name in ("presence", "frequency")},
        "repetition_penalty": draw.uniform(0.8, 1.8),
        "logit_bias": {str(token): draw.uniform(-10, 10) for token in tokens(40)},
        **{name: draw.randint(0, 20) for name in ("logprobs", "prompt_logprobs")},
        **dict.fromkeys(("echo", "stream", "ignore_eos"), True),
        "n": draw.randint(2, 5),
        "min_tokens": 1,
        **{name: tokens(50) for name in ("stop_token_ids", "allowed_token_ids")},
        **{name: [f"t{token}" for token in tokens(4)] for name in ("stop", "bad_words")},
        "response_format": {"type": "json_object"},
    }
    body = {name: value for name, value in options.items() if draw.random() < 0.15}
    # The engines fail on these by themselves: no token may be left, or SGLang raises KeyError.
    if "response_format" in body:
        body.pop("allowed_token_ids", None)
    if "echo" in body and body.get("logprobs") == 0:
        body["logprobs"] = 1
    body["temperature"] = draw.choice([0, 1, draw.uniform(0.1, 1.5)])
    return body | {"prompt": tokens(context_length - 64), "max_tokens": draw.randint(1, 48)}


def ask(port: int, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
    """The status is 0 if no answer came."""
    try:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            data, headers = body and json.dumps(body), {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, data or None, headers)
            return (response := connection.getresponse()).status, response.read()
    except (OSError, HTTPException):
        return 0, b""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model = json.loads(ask(args.port, "/v1/models")[1])["data"][0]
    draw, statuses = random.Random(args.seed), Counter[int]()
    with ThreadPoolExecutor(128) as pool:
        while left := args.count - statuses.total():
            at_once = range(min(left, round(128 ** draw.random())))
            bodies = [
                random_body(draw, model["max_model_len"]) | {"model": model["id"]} for _ in at_once
            ]
            statuses.update(
                pool.map(lambda body: ask(args.port, "/v1/completions", body)[0], bodies)
            )
    print("answers by status:", dict(sorted(statuses.items())))
    sys.exit(any(status == 0 or status >= 500 for status in statuses))


if __name__ == "__main__":
    main()
