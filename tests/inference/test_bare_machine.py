"""Generation with no compiler, Triton or transformers, and no subprocess, write or network."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

GUARDED_CLI = """
import os, sys
sys.modules.update(triton=None, transformers=None)
import torch  # what it does as it loads is its own affair

def refuse(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    spawns = event.startswith(("subprocess.", "os.exec", "os.fork", "os.posix_spawn", "os.system"))
    if writes or spawns or event in ("os.mkdir", "socket.connect", "socket.getaddrinfo"):
        print("forbidden:", event, arguments, file=sys.stderr, flush=True)
        os._exit(3)

sys.addaudithook(refuse)
from sgl_prebuilt.cli import main
sys.exit(main(sys.argv[1:]))
"""
STRANGER = {"user": 54321, "group": 54321, "extra_groups": []}


def stranger_if_possible(environment):
    """Only root can become another user, and that user must be able to run this Python."""
    probe = [sys.executable, "-c", "import sgl_prebuilt.cli"]
    try:
        usable = subprocess.run(probe, env=environment, cwd="/", **STRANGER).returncode == 0
    except PermissionError:
        usable = False
    return STRANGER if usable else {}


def test_generate(tiny, device):
    kept = ("PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment.update(PATH="/nonexistent", HOME="/nonexistent", PYTHONDONTWRITEBYTECODE="1")
    with tempfile.TemporaryDirectory() as scratch:
        model = shutil.copytree(tiny, Path(scratch, "model"))
        for path in (Path(scratch), model, *model.iterdir()):
            path.chmod(0o555)
        options = ["--model", model, "--prompt", "hi", "--max-new-tokens", "20", "--device", device]
        result = subprocess.run(
            [sys.executable, "-c", GUARDED_CLI, "generate", "--ignore-eos", *options],
            env=environment,
            cwd="/",
            capture_output=True,
            **stranger_if_possible(environment),
        )
    report = result.stderr.decode()
    assert result.returncode == 0, report
    assert result.stdout.strip() and "20 new tokens" in report
    assert ("kernels of sgl-prebuilt" if device == "cuda" else "CPU reference path") in report
