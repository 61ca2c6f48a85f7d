"""Runs the manual's commands for declared and for recorded kernels, as they are written there."""

import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path

import pytest

from sgl_prebuilt.build.toolchain import triton_toolchain
from sgl_prebuilt.pack.flavours import load_matrix
from support import commands

pytestmark = pytest.mark.toolchain
DECLARED = (commands.ROOT / "docs/guides/own-kernels.md").read_text().split("\n## ")[1]
RECORDED = (commands.ROOT / "docs/guides/recording.md").read_text().split("\n## ")[1]
PAGE = (DECLARED + RECORDED).replace("cu129", commands.FLAVOUR)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def follow_the_page(folder, python, path=(), **env):
    """What each command that runs a program printed."""
    (app,) = blocks("python")
    (folder / "app.py").write_text(app)
    (folder / "bin").mkdir()
    for name, arguments in (("python", python), ("pip", "-m pip")):
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"')
        (folder / "bin" / name).chmod(0o755)
    env |= {
        "PATH": os.pathsep.join(
            map(str, [folder / "bin", Path(sys.executable).parent, *os.get_exec_path()])
        ),
        "PIP_TARGET": str(folder / "site"),
        "PIP_NO_DEPS": "1",
        "PIP_NO_INDEX": "1",
        "TRITON_CACHE_DIR": str(folder / "cache"),
    }
    printed = []
    for line in "".join(blocks("sh")).splitlines():
        result = commands.run("sh", "-c", line, cwd=folder, env=env, path=[folder / "site", *path])
        printed += [result.stdout] if "python " in line else []
    return printed


def test_on_a_fake_gpu(tmp_path, driver):
    printed = follow_the_page(
        tmp_path,
        "-m support.python_on_fake_gpu",
        [commands.TESTS, triton_toolchain(load_matrix().triton).path],
        LIBCUDA=str(driver),
        SGL_PREBUILT_ARCHS="90a",
    )
    reports = [json.loads(text.splitlines()[-1]) for text in printed]
    launched = [
        [[x["symbol"] for x in report[by]] for by in ("served", "jit")] for report in reports
    ]
    compiled, served = [[], ["power"]], [["power"], []]
    assert launched == [[["scale"], []], compiled, compiled, served, compiled, served]


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    triton = importlib.metadata.version("triton")
    printed = follow_the_page(tmp_path, "", SGL_PREBUILT_TRITON=triton)
    assert list(map(float, printed)) == [3000, 9 * 4096, 27 * 4096, 243 * 1001, 81, 81]
