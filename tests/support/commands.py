"""The `sgl-prebuilt` command and Python, in processes of their own."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from sgl_prebuilt.pack.reader import installed_pack

TESTS = Path(__file__).resolve().parent.parent
ROOT = TESTS.parent
#: The flavour that tests build for. A machine with its own CUDA toolkit names that one's.
FLAVOUR = os.environ.get("SGL_PREBUILT_CUDA") or installed_pack().manifest.flavour


def run(*command, path=(), env=None, status=0, cwd=None):
    """`path` goes in front of PYTHONPATH."""
    folders = [*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        list(map(str, command)),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders), **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def cli(*arguments, **options):
    return python("-m", "sgl_prebuilt", *arguments, **options)


def build(*arguments, output, archs="90a", **options):
    """The wheel."""
    result = cli("build", *arguments, "--archs", archs, "-o", output, **options)
    return Path(result.stdout.strip())


def unpack(wheel, folder):
    """All that installing a pure wheel comes to."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder
