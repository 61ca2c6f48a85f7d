"""Runs SGLang's own Engine: the installed one on a GPU, or any release on the CPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from sgl_prebuilt.build.toolchain import fetch_once, triton_toolchain

#: The release that has run on a GPU, and the newest one. Each has the transformers that it pins.
RELEASES = {"0.5.17": "5.12.1", "1.0.1": "5.19.0"}
OLDEST, NEWEST = RELEASES
#: Of SGLang's dependencies, those that its Engine needs on the CPU and that the tests lack.
_NEEDED = (
    *("dill", "einops", "fastapi", "jsonschema", "kernels<0.15", "msgspec", "orjson", "pybase64"),
    *("partial-json-parser", "prometheus-client", "python-multipart", "pyzmq", "requests"),
    *("setproctitle", "xxhash", "zstandard"),
)
#: Every third step takes a request out of the batch, as if the cache were full.
_RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "3"}


def fetch(release):
    if sys.version_info >= (3, 14):
        pytest.skip("SGLang has no wheel for this Python")

    def install(path):
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", path]
        subprocess.run([*pip, "--no-deps", f"sglang=={release}"], check=True)
        subprocess.run([*pip, f"transformers=={RELEASES[release]}", *_NEEDED], check=True)

    return fetch_once(f"sglang-{release}-{sys.implementation.cache_tag}", install)


def environment_for(release):
    """None stands for the installed SGLang."""
    path = [Path(__file__).parents[1]]
    if release:
        path = [fetch(release), triton_toolchain("3.6.0").path, *path]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}


class Ran(NamedTuple):
    #: For each call.
    results: list
    #: What the plugin said.
    lines: list[str]


class Engines:
    """One process imports SGLang, and starts an Engine for each `run`."""

    def __init__(self, folder, release=None):
        self._folder, self._runs = folder, 0
        self.device = "cpu" if release else "cuda"
        command = [sys.executable, "-m", "support.sglang_program", self.device]
        self._process = subprocess.Popen(
            command,
            env=environment_for(release) | _RETRACTING,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, model, calls=(), *, switch="1", env=None, prelude="", **options):
        """`calls` are pairs of a method's name and its arguments. `prelude` is run first."""
        self._runs += 1
        log, results = (self._folder / f"{self._runs}.{kind}" for kind in ("log", "json"))
        job = {
            "options": {"model_path": str(model), **options},
            "calls": calls,
            "env": {"SGLPREBUILT_SGLANG": switch, **(env or {})},
            "prelude": prelude,
            "log": str(log),
            "results": str(results),
        }
        print(json.dumps(job), file=self._process.stdin, flush=True)
        assert "done\n" in iter(self._process.stdout.readline, ""), "SGLang cannot be imported"
        said = log.read_text(errors="replace")
        assert results.exists(), said[-5000:]
        lines = [line.partition("sgl-prebuilt: ")[2] for line in said.splitlines()]
        return Ran(json.loads(results.read_text()), list(filter(None, lines)))

    def close(self):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
