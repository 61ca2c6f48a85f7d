"""A user's program, which is recorded in their home folder and served on a bare machine.

The program evaluates each of its arguments, and prints its results with `result`. Every private
name and value holds the word PLANTED, which no recording or wheel may then hold.
"""

import importlib.util
import json
import os
import shlex
import shutil
import sys
import textwrap

import pytest

from sgl_prebuilt.recording import lockfile
from support import commands
from support.stored import places_of

_HEAD = """\
import hashlib, json, os, sys
def result(*values):
    shown = (hashlib.sha256(v).hexdigest()[:16] if type(v) is bytes else v for v in values)
    print("result", *shown)
"""
_TAIL = """
if __name__ == "__main__":
    for step in sys.argv[1:]:
        try:
            exec(step)
        except Exception as error:
            if type(error).__name__ != "UnsupportedError":
                raise
            result("miss:", error)
"""
#: A command that runs another with the toolkit and the compilers really gone, if there is one.
_HIDE = shlex.split(os.environ.get("WITHOUT_COMPILERS", ""))
_READ_ONLY = "/proc/self/fdinfo/none"


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


class Program:
    def __init__(self, folder, source, files=None, env=None):
        """`files` lie beside it, by their names."""
        self.folder, self.lock = folder, folder / "kernels.lock"
        self.home, self.env = folder / "PLANTED_HOME", env or {}
        (self.home / "tmp").mkdir(parents=True)
        files = {"app.py": _HEAD + textwrap.dedent(source) + _TAIL, **(files or {})}
        for name, text in files.items():
            (self.home / name).write_text(textwrap.dedent(text))
        self.files, self._copies = list(files), 0

    def alone(self, *steps, edit=None, env=None):
        """With cold caches."""
        folder = self._copy(edit)
        return self._run([], folder, steps, {"HOME": folder, "TMPDIR": folder} | (env or {}))

    def warm_up(self, *steps):
        return self._run([], self.home, steps, self._private())

    def record(self, *steps, env=None, status=0):
        prefix = ["record", "-o", self.lock]
        return self._run(prefix, self.home, steps, self._private() | (env or {}), status)

    def build(self, *options):
        self.wheel = commands.build(self.lock, *options, output=self.folder)
        self.pack = next(commands.unpack(self.wheel, self.folder / "site").glob("*/_pack")).parent
        for marker in ("PLANTED", "planted"):
            assert places_of(marker, self.lock) == places_of(marker, self.wheel) == []

    def serve(self, *steps, flags=("--strict",), edit=None, env=None, status=0):
        """In another folder, with no compiler and a read-only home. It gets a `summary`."""
        folder = self._copy(edit)
        bare = {"HOME": _READ_ONLY, "PATH": "", "CUDA_HOME": "/absent", "TMPDIR": folder}
        prefix = ["run", *flags, "--pack", self.pack, "--summary-json", folder / "summary.json"]
        run = self._run(prefix, folder, steps, ({} if _HIDE else bare) | (env or {}), status)
        run.summary = json.loads((folder / "summary.json").read_text())
        return run

    def artifacts(self, kind):
        section = lockfile.read(self.lock).get(kind)
        return list(section.artifacts.values()) if section else []

    def _private(self):
        env = {"HOME": self.home, "TMPDIR": self.home / "tmp", "TORCH_SECRET_KEY": "PLANTED_VALUE"}
        return env | dict.fromkeys(("USER", "LOGNAME", "VLLM_API_KEY"), "planted_user")

    def _copy(self, edit):
        """`edit` is a file's name, a text in it, and the text that takes its place."""
        self._copies += 1
        (folder := self.folder / f"copy{self._copies}").mkdir()
        for name in self.files:
            shutil.copy(self.home / name, folder)
        if edit:
            name, old, new = edit
            text = (folder / name).read_text()
            assert old in text
            (folder / name).write_text(text.replace(old, new))
        return folder

    def _run(self, prefix, folder, steps, env, status=0):
        start = [sys.executable, "-m", "sgl_prebuilt", *prefix, "--"] if prefix else []
        start = [*_HIDE, *start] if prefix[:1] == ["run"] else start
        env = {name: str(value) for name, value in (self.env | env).items()}
        program = sys.executable, folder / "app.py", *steps
        run = commands.run(*start, *program, path=[commands.TESTS], env=env, status=status)
        lines = run.stdout.splitlines()
        run.results = [line.removeprefix("result ") for line in lines if line[:7] == "result "]
        return run


def hits(run, kind):
    counts = run.summary["counts"]
    return sum(row["count"] for row in counts if (row["outcome"], row["kind"]) == ("hit", kind))
