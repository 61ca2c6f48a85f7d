"""Runs programs that build native modules: recorded, or served with the compilers hidden."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.artifacts.unpacking import unpack_recording
from support import commands

#: Where ninja is, since the test's own Python may not be on PATH.
WITH_COMPILERS = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
WITHOUT_COMPILERS = dict.fromkeys(("PATH", "CUDA_HOME", "HOME"), "/nonexistent") | {
    "CC": "",
    "CXX": "",
}
#: Builds `answer.so` with ninja in the folder BUILD or a new one, and prints its answer.
NINJA_APP = """\
    import ctypes, os, pathlib, subprocess, tempfile
    here = pathlib.Path(__file__).parent
    build = pathlib.Path(os.environ.get("BUILD") or tempfile.mkdtemp(dir=here.parent))
    (build / "main.c").write_text(f'#include "{here}/answer.c"\\n')
    (build / "build.ninja").write_text(f'''
    rule compile
      command = cc -MMD -MF $out.d {os.environ.get("FLAGS", "-O1")} -I"{here}/first" $
        -isystem "{here}/site/vendor/include" -fPIC -c $in -o $out
      depfile = $out.d
    rule link
      command = cc -shared $in "-L{here}/lib" -lextra -o $out
    build main.o: compile main.c
    build answer.so: link main.o
    ''')
    for _ in range(int(os.environ.get("TIMES", "1"))):
        subprocess.run(["ninja", "-v"], cwd=build, check=True, capture_output=True)
    print(ctypes.CDLL(str(build / "answer.so")).answer())
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def write_vendor(site, version="1.0"):
    """An installed distribution with a header."""
    for old in site.glob("vendor-*"):
        shutil.rmtree(old)
    info = f"vendor-{version}.dist-info"
    files = {
        "vendor/include/vendor.h": "#define HUNDREDS 300\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: vendor\nVersion: {version}\n",
        f"{info}/RECORD": "vendor/include/vendor.h,,\n",
    }
    return write(site, files)


def write_static_library(folder, value):
    write(folder, {"extra.c": f"int extra(void) {{ return {value}; }}\n"})
    commands.run("cc", "-fPIC", "-c", "extra.c", cwd=folder)
    commands.run("ar", "rcs", "libextra.a", "extra.o", cwd=folder)


def write_project(folder):
    """Its answer is 321: one digit each from a package, its own header and a static library."""
    source = """\
        #include <stdint.h>
        #include <vendor.h>
        #include "../project/tens.h"
        int extra(void);
        int32_t answer(void) { return HUNDREDS + TENS + extra(); }
    """
    files = {
        "app.py": NINJA_APP,
        "answer.c": source,
        "tens.h": "#define TENS 20\n",
        "first/.keep": "",
    }
    write(folder / "project", files)
    write_vendor(folder / "project/site")
    write_static_library(folder / "project/lib", 1)
    return folder / "project"


def calling(command):
    """Python's arguments for a program that runs a shell command, and calls `f` of its m.so."""
    run = f"subprocess.run({command!r}, shell=True, check=True)"
    return "-c", f"import ctypes, subprocess; {run}; print(ctypes.CDLL('./m.so').f())"


def record(lock, *program, env=None, **options):
    env = WITH_COMPILERS | (env or {})
    return commands.cli("record", "-o", lock, "--", sys.executable, *program, env=env, **options)


def serve(pack, *program, flags=("--strict",), hidden=True, env=None, **options):
    env = (WITHOUT_COMPILERS if hidden else WITH_COMPILERS) | (env or {})
    start = "run", *(["--pack", pack] if pack else []), *flags, "--", sys.executable
    return commands.cli(*start, *program, env=env, **options)


def pack_of(lock):
    """Quicker than building a wheel."""
    return unpack_recording(lockfile.read(lock), lock.with_suffix(".pack"))


def modules(lock):
    return list(lockfile.read(lock)["native"].artifacts.values())
