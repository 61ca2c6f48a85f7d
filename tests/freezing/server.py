"""An OpenAI-style server that, like the real ones, compiles some kernels only for some requests.

Its arguments after the options are quirks: `late` needs one more kernel from its second start on,
and `restless` another one at each start. `elusive` needs a native module in each check, and in no
recording run. `shy` needs it from the third recording run on as well.
"""

import argparse
import ctypes
import json
import os
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import triton
import triton.language as tl
from settings import CONTEXT_LENGTH

from support.triton_on_cpu import tensor

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--api-key")
parser.add_argument("quirks", nargs="*")
args, began, lock = parser.parse_args(), time.monotonic(), threading.Lock()
with Path(os.environ["STARTS"]).open("a") as starts:
    start = starts.tell()
    starts.write(".")


@triton.jit
def attend(out, length):
    tl.store(out, length)


@triton.jit
def seeded(out, seed):
    tl.store(out, seed * 3)


@triton.jit
def top(out, COUNT: tl.constexpr):
    tl.store(out + tl.arange(0, COUNT), 1)


@triton.jit
def rare(out, MODE: tl.constexpr):
    tl.store(out, len(MODE))


def penalty(modules=[]):  # noqa: B006
    if not modules:
        module = Path(tempfile.mkdtemp(), "penalty.so")
        subprocess.run(["gcc", "-shared", "penalty.c", "-o", module], check=True)
        modules.append(ctypes.CDLL(str(module)))
    return modules[0].penalty()


def complete(body):
    if "bad_words" in body or len(body["prompt"]) >= CONTEXT_LENGTH:
        return 400
    if "crash" in body:
        os._exit(3)
    attend[(1,)](out, len(body["prompt"]))
    if "seed" in body:
        seeded[(1,)](out, body["seed"])
    if body.get("logprobs"):
        top[(1,)](out, triton.next_power_of_2(body["logprobs"]))
    is_reached = start % 2 or ("shy" in args.quirks and start >= 4)
    if "repetition_penalty" in body or (is_reached and {"elusive", "shy"} & {*args.quirks}):
        penalty()
    if "restless" in args.quirks or ("late" in args.quirks and start):
        rare[(1,)](out, "x" * (start if "restless" in args.quirks else 1))
    if "mode" in body:
        rare[(1,)](out, body["mode"])
    return 200


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            return self.answer(200 if time.monotonic() - began > 0.5 else 503)
        self.answer(200, {"data": [{"id": "tiny", "max_model_len": CONTEXT_LENGTH}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with lock:
            try:
                self.answer(complete(body) if self.path == "/v1/completions" else 404)
            except RuntimeError:
                os._exit(1)  # as an engine does

    def answer(self, status, body=None):
        is_known = self.headers["Authorization"] == f"Bearer {args.api_key}" or not args.api_key
        self.send_response(status if is_known or self.path == "/health" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


out = tensor()
ThreadingHTTPServer.request_queue_size = 512
ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
