"""Neither a recording of @triton.jit kernels nor its wheel tells whose machine made them."""

import re
from pathlib import Path

import pytest

from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.kernels.locations import find_location, stored_location
from support import commands
from support.recordings import command, edit, write_files
from support.stored import places_of
from support.triton_programs import MATRIX, Machine, report

USER, VALUE = "plantedname", "plantedvalue"

JIT = "import triton, triton.language as tl\n"
FILES = {
    "site/maths.py": f"{JIT}@triton.jit\ndef twice(x):\n    return x * 2\n",
    "site/maths-1.0.dist-info/RECORD": "maths.py,,\n",
    "site/maths-1.0.dist-info/METADATA": "Name: maths\n",
    "loose.py": f"{JIT}@triton.jit\ndef clear(x):\n    tl.store(x, 0)\n",
}
PROGRAM = """
import importlib.util, pathlib, maths

@triton.jit
def checked(x, n, LANGUAGE: tl.constexpr):
    tl.device_assert(n > 0, "n must be positive")
    tl.store(x, maths.twice(tl.sum(LANGUAGE.arange(0, 4) + n)))

linking = {"extern_libs": (("libdevice", os.environ["LINKED"]),)}
@triton.autotune([triton.Config({"N": n, **linking}) for n in (2, 4)], key=["where"])
@triton.jit
def tuned(x, where: tl.constexpr, N: tl.constexpr):
    tl.store(x, N)

x, home = MockTensor(tl.float32), pathlib.Path.home()
checked[(1,)](x, 5, tl, debug=True)
tuned[(1,)](x, None)
spec = importlib.util.spec_from_file_location(str(home / "loose.py"), home / "loose.py")
spec.loader.exec_module(loose := importlib.util.module_from_spec(spec))
loose.clear[(1,)](x)
if sys.argv[1:]:
    tuned[(1,)](x, home)  # no pack can serve this
"""


@pytest.mark.toolchain
@pytest.mark.parametrize("version", [pytest.param("3.6.0", marks=pytest.mark.slow), MATRIX.triton])
def test_planted_markers_are_found_nowhere(tmp_path, driver, version, capsys, monkeypatch):
    write_files(home := tmp_path / USER, FILES)
    (project := home / "project").mkdir()
    machine = Machine(project, driver, version)
    machine.lock = tmp_path / "elsewhere/kernels.lock"
    (triton := home / "triton").symlink_to(machine.path[0])
    machine.path[:1] = triton, home / "site"
    (cache := home / "cache").mkdir()
    for toolchain in (triton.resolve(), machine.cuda.root):
        (cache / toolchain.name).symlink_to(toolchain)
    machine.env |= {
        **{"HOME": str(home), "USER": USER, "TMPDIR": str(home), "SGL_PREBUILT_CACHE": str(cache)},
        **dict.fromkeys(["TRITON_TOKEN", "DISABLE_MMA_V5", "MLIR_DUMP_PATH"], VALUE),
        "LINKED": str(triton / "triton/backends/nvidia/lib/libdevice.10.bc"),
    }
    machine.write(PROGRAM)
    machine.record("all")
    refusal = commands.cli("build", machine.lock, "--exact", env=machine.env, status=1).stderr
    wheel = machine.build(
        "--exact", *refusal.split()[-2:], env=machine.env
    )  # a path as a constexpr

    assert any(cache.rglob("checked_*.py"))
    assert places_of("n must be positive", wheel)
    kernels = lockfile.read(machine.lock)["triton"].kernels.values()
    assert sum(len(kernel.choices) for kernel in kernels) == 2
    for marker in (USER, VALUE, tmp_path.name):
        assert places_of(marker, machine.lock) == places_of(marker, wheel) == [], marker
    served = report(machine.serve("", "--strict"))
    assert (len(served["served"]), served["timings"]) == (3, 0)

    # Release 0.3 spelt the path out, and its tunings must still be replayed.
    linked = f"(('libdevice', '{machine.env['LINKED']}',),)"
    older, count = re.subn(r"tuple#\w+", linked, machine.lock.read_text())
    assert count == 6  # each of two choices, and its two timings
    (project / "older.lock").write_text(older)
    assert report(machine.app("record", "-o", project / "older.lock"))["timings"] == 0

    monkeypatch.setenv("HOME", str(home))
    monkeypatch.syspath_prepend(home / "site")
    monkeypatch.syspath_prepend(triton)
    assert "ok; 4 unchanged, 0 changed, 0 not" in command(capsys, "verify", machine.lock)
    edit(project / "app.py", "n > 0", "n > 1")
    assert "checked differs" in command(capsys, "verify", machine.lock, status=1)


@pytest.mark.parametrize(
    ("file", "module", "recording", "stored"),
    [
        ("home/{}/work/app.py", "__main__", "home/{}/work", "app.py"),
        ("home/{}/work/app.py", "__main__", "home/{}/locks", "../work/app.py"),
        ("home/{}/work/app.py", "__main__", "srv", "~/work/app.py"),
        ("home/{}/work/app.py", "__main__", "home", "~/work/app.py"),
        ("disk/{}/runs-of-{}/app.py", "__main__", "srv", "../disk/$USER/runs-of-$USER/app.py"),
        ("srv/{}s/app.py", "__main__", "srv", "{}s/app.py"),
        ("srv/{}/ops.py", "{}.ops", "srv", "{}/ops.py"),
    ],
)
def test_a_files_location(tmp_path, monkeypatch, file, module, recording, stored):
    file, module, recording, stored = (
        text.replace("{}", USER) for text in (file, module, recording, stored)
    )
    write_files(tmp_path, {file: ""})
    (folder := tmp_path / recording).mkdir(parents=True, exist_ok=True)
    (link := tmp_path / "link").symlink_to(Path("home", USER))
    monkeypatch.setenv("HOME", str(link))
    monkeypatch.setenv("USER", USER)
    assert stored_location(tmp_path / file, module, folder) == stored
    assert find_location(stored, folder) == tmp_path / file
