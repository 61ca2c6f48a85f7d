"""SGLang's own serving benchmark against its HTTP server, with the plugin and without it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import tokenizers

from benchmarks.engine.contenders import Setup, free_port
from benchmarks.engine.versus_engines import MODELS
from sgl_prebuilt.integrations.sglang import SWITCH

#: Prompts have from 102 to 1,024 tokens, and answers from 25 to 256.
_LENGTHS = "--random-input-len=1024", "--random-output-len=256", "--random-range-ratio=0.1"
_FIGURES = (
    *("completed", "output_throughput", "median_ttft_ms", "p99_ttft_ms"),
    *("median_tpot_ms", "p99_tpot_ms", "median_itl_ms", "p99_itl_ms"),
)
_CACHED_TOKENS = 65_536


def save_tokenizer(folder: Path, vocabulary: int) -> None:
    """The client counts only the tokens that come with some text."""
    words = {f"w{token}": token for token in range(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


class Server:
    def __init__(self, folder: Path, switch: str, options: list[str], stack: ExitStack) -> None:
        self._folder, self._port = folder, free_port()
        command = [
            *(sys.executable, "-m", "sglang.launch_server", f"--model-path={folder}"),
            *("--host=127.0.0.1", f"--port={self._port}", f"--nccl-port={free_port()}"),
            *("--load-format=dummy", "--grammar-backend=none", "--log-level=warning"),
            # Two servers share the GPU.
            *(f"--max-total-tokens={_CACHED_TOKENS}", "--mem-fraction-static=0.97", *options),
        ]
        rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/{switch}"}
        self._process = subprocess.Popen(command, env=os.environ | rendezvous | {SWITCH: switch})
        stack.enter_context(self._process)
        stack.callback(self._process.terminate)

    def await_health(self) -> None:
        while self._process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self._port}/health"):
                return
            time.sleep(0.5)
        raise RuntimeError("SGLang's server has ended")

    def measure(self, rate: float, requests: int) -> dict[str, float]:
        report = self._folder / f"{self._port}-{rate}.json"
        command = [
            *(sys.executable, "-m", "sglang.benchmark.serving", "--backend=sglang"),
            *("--host=127.0.0.1", f"--port={self._port}", f"--model={self._folder}"),
            *("--dataset-name=random-ids", "--tokenize-prompt", *_LENGTHS, "--flush-cache"),
            *(f"--request-rate={rate}", f"--num-prompts={requests}", f"--output-file={report}"),
            *("--disable-tqdm", "--warmup-requests=16"),
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        figures = json.loads(report.read_text())
        return {name: round(figures[name], 2) for name in _FIGURES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The server gets other options.")
    parser.add_argument("--model", choices=MODELS, default="Llama-3.1-8B")
    parser.add_argument("--rates", type=float, nargs="+", default=[24], help="requests a second")
    parser.add_argument("--requests", type=int, default=480)
    args, options = parser.parse_known_args()
    fields = MODELS[args.model][0]
    options += ["--quantization=fp8"] * args.model.endswith("-FP8")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        Setup(fields, False, 0, 0).save(folder)
        save_tokenizer(folder, fields["vocab_size"])
        servers = {switch: Server(folder, switch, options, stack) for switch in ("off", "on")}
        for server in servers.values():
            server.await_health()
        for rate in args.rates:
            for switch, server in servers.items():
                row = {"rate": rate, "plugin": switch} | server.measure(rate, args.requests)
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
