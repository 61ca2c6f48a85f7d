"""`verify` of a recording, against libraries that could not be imported."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest

from sgl_prebuilt.pack.manifest import TunedChoice
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.kernels import definitions
from sgl_prebuilt.recording.kernels.definitions import Dependencies
from sgl_prebuilt.recording.kernels.provenance import Origin
from sgl_prebuilt.recording.kernels.scopes import Modules
from support import commands
from support.recordings import add_kernel, add_source, command, edit, new_section, save, write_files

BODY = "return helper(x) + maths.deep.far(x) + alias.other(x) + BLOCK + STARRED + rsqrt(WIDTH)"
LIBRARY = {
    "triton/__init__.py": "__version__ = '3.6.0'\nraise SystemExit",
    "lib/__init__.py": "raise SystemExit('no GPU')",
    "lib/ops.py": f"""
        import triton
        from triton.language import rsqrt
        from . import maths
        from .maths import helper
        from .settings import *
        from widths import WIDTH, measure
        import lib.maths.deep

        alias = lib.maths.deep
        x = "only a parameter's namesake"
        UNUSED = 1
        BASE = 16
        BLOCK = BASE * measure()
        try:
            import optional
            BLOCK += optional.EXTRA
        except ImportError:
            pass

        @triton.autotune(configs=UNUSED)
        @triton.jit
        def kernel(x):
            {BODY}

        kernel = wrap(kernel, UNUSED)

        class Holder:
            BASE = 3

            @triton.jit
            def method(x):
                return BASE

        def make(size):
            STEP = 4
            unrelated = 5

            @triton.jit
            def closure(x):
                return STEP

            @triton.jit
            def open_ended(x):
                return size
        """,
    "lib/settings.py": "STARRED = 7\nFAST = False\nTABLE = {}\nTABLE['a'] = 1",
    "lib/maths/__init__.py": "from .basic import helper\nfrom . import deep",
    "lib/maths/basic.py": """
        from ..settings import FAST, TABLE
        if FAST:
            def helper(x): return x * 2
        else:
            def helper(x):
                return x + TABLE['a']
                # the end
        """,
    "lib/maths/deep.py": "def far(x):\n    return -x\ndef other(x):\n    return ~x\n",
    "widths/__init__.py": "WIDTH = 8\ndef measure():\n    return 2\n",
}
KERNELS = {
    "kernel": BODY,
    "Holder.method": "return BASE",
    "make.<locals>.closure": "return STEP",
    "make.<locals>.open_ended": "return size",
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    write_files(tmp_path / "site", LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


def recorded(site, kernels=KERNELS):
    section = new_section()
    for name, body in kernels.items():
        source = add_kernel(section, f"lib.ops.{name.rpartition('.')[2]}", body=body)
        read = Dependencies(Modules(), "lib.ops", site / "lib/ops.py", name, ())
        origin = Origin(name, "", read.digests, sorted(read.packages), {"lib.ops": ""})
        section.provenance.origins[source] = {"lib.ops": origin}
    return section


@pytest.fixture
def lock(site):
    return save(recorded(site), site.parent / "kernels.lock")


def verify(capsys, lock, state="changed", status=None):
    """The reason for each finding in that state."""
    status = int(state == "changed") if status is None else status
    findings = json.loads(command(capsys, "verify", lock, "--json", status=status))["findings"]
    return {f["subject"].rpartition("s.")[2]: f["reason"] for f in findings if f["state"] == state}


def test_nothing_has_changed(lock, capsys):
    assert command(capsys, "verify", lock).splitlines() == [
        f"{lock}: ok; 4 unchanged, 0 changed, 1 not checked",
        "  not checked: lib.ops.open_ended: it depends on size, an argument of make()",
    ]


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("lib/ops.py", "helper(x) + maths", "maths", {"kernel": "kernel"}),
        ("lib/ops.py", "BASE = 16", "BASE = 32", {"kernel": "BASE", "method": "BASE"}),
        ("lib/ops.py", "BLOCK +=", "BLOCK -=", {"kernel": "BLOCK"}),
        ("lib/ops.py", "import rsqrt", "import sqrt as rsqrt", {"kernel": "rsqrt"}),
        ("lib/ops.py", "STEP = 4", "STEP = 8", {"closure": "STEP"}),
        ("lib/settings.py", "STARRED = 7", "STARRED = 8", {"kernel": "STARRED"}),
        ("lib/settings.py", "False", "True", {"kernel": "FAST"}),
        ("lib/settings.py", "= 1", "= 2", {"kernel": "TABLE"}),
        ("lib/maths/basic.py", "if FAST", "if not FAST", {"kernel": "helper"}),
        ("lib/maths/basic.py", "the end", "is source to Triton", {"kernel": "helper"}),
        ("lib/maths/deep.py", "-x", "+x", {"kernel": "far"}),
        ("lib/maths/deep.py", "~x", "+x", {"kernel": "other"}),
        ("widths/__init__.py", "8", "9", {"kernel": "WIDTH"}),
    ],
)
def test_a_change_is_named(site, lock, capsys, file, old, new, named):
    edit(site / file, old, new)
    assert verify(capsys, lock) == {kernel: f"{name} differs" for kernel, name in named.items()}


def test_what_no_kernel_depends_on_may_change(site, lock, capsys):
    for old in ("UNUSED = 1", "BASE = 3", "unrelated = 5", 'namesake"'):
        edit(site / "lib/ops.py", old, f"{old} * 2")
    edit(site / "lib/ops.py", "BASE = 16", "\n\nBASE = 16  # moved")
    edit(site / "widths/__init__.py", "return 2", "return 1 + 1")
    (site / "optional.py").write_text("EXTRA = 1")
    (site / "lib/maths/basic.py").rename(site / "lib/maths/moved.py")
    edit(site / "lib/maths/__init__.py", ".basic", ".moved")
    ops = site / "lib/ops.py"
    ops.write_bytes(ops.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert {"kernel", "method", "closure"} <= verify(capsys, lock, "unchanged").keys()


def test_what_is_gone_has_changed_and_what_is_not_installed_is_not_checked(site, lock, capsys):
    shutil.rmtree(site / "widths")
    assert verify(capsys, lock, "unchecked")["kernel"] == "it uses widths, which is not installed"
    edit(site / "lib/ops.py", "def method", "def renamed")
    assert verify(capsys, lock) == {"method": f"{site}/lib/ops.py no longer defines it"}
    edit(site / "lib/ops.py", "class Holder", "class")
    assert "cannot read" in verify(capsys, lock, "unchecked")["method"]
    (site / "lib/ops.py").unlink()
    assert verify(capsys, lock)["kernel"] == "lib no longer has the module lib.ops"
    shutil.rmtree(site / "lib")
    assert verify(capsys, lock, "unchecked")["kernel"] == "lib is not installed"


def test_a_callee_that_no_file_shows_is_not_passed_over(site, capsys):
    section = recorded(site, {"kernel": BODY})
    (origin,) = section.provenance.origins.values()
    header = [f"import {add_source(section, 'generated')}"]
    section.kernels.clear()
    source = add_kernel(section, "lib.ops.kernel", header=header, body=BODY)
    section.provenance.origins[source] = origin
    unchecked = verify(capsys, save(section, site / "lock"), "unchecked")
    assert unchecked == {"kernel": "no file was found that defines generated"}


def test_a_kernel_is_of_use_while_any_module_has_it(site, capsys):
    section = recorded(site, {"kernel": BODY})
    (places,) = section.provenance.origins.values()
    places["lib.earlier"] = replace(places["lib.ops"])
    assert "kernel" in verify(capsys, save(section, site / "lock"), "unchanged")


def test_the_search_is_bounded_and_says_so(site, capsys, monkeypatch):
    monkeypatch.setattr(definitions, "MAX_DEFINITIONS", 5)
    edit(site / "lib/ops.py", "alias = lib.maths.deep", "alias = alias.next")
    lock = save(recorded(site), site / "lock")
    assert "only the nearest 5" in verify(capsys, lock, "unchecked")["kernel"]
    monkeypatch.undo()
    assert "alias" in Dependencies(Modules(), "lib.ops", site / "lib/ops.py", "kernel").digests


def test_another_triton(site, lock, capsys):
    edit(site / "triton/__init__.py", "3.6.0", "3.7.1")
    assert "Triton 3.7.1 is installed" in verify(capsys, lock)["Triton 3.6.0"]
    assert "nothing to remove" in command(capsys, "prune", lock, "--changed")


def test_prune_removes_what_has_changed_and_keeps_what_was_not_checked(site, lock, capsys):
    edit(site / "lib/ops.py", "STEP = 4", "STEP = 8")
    assert "removed lib.ops.closure" in command(capsys, "prune", lock, "--changed")
    assert len(lockfile.read(lock)["triton"].kernels) == 3
    command(capsys, "verify", lock)


def test_a_damaged_file_fails(lock, capsys):
    edit(lock, "return STEP", "return 0")
    assert "was edited" in command(capsys, "verify", lock, status=1)


def test_format_1_is_compared_by_its_functions(site, tmp_path, capsys):
    folder = shutil.copytree(commands.TESTS / "compilers/triton/programs", tmp_path / "app")
    lock = shutil.copy(commands.TESTS / "released/recording-1.lock", folder)
    assert {"copy", "product"} <= verify(capsys, lock, "unchanged").keys()
    assert "where OFFSET came from" in verify(capsys, lock, "unchecked")["mix"]
    edit(folder / "helpers.py", "x + OFFSET", "x - OFFSET")
    edit(folder / "kernels.py", "total + EVEN", "total")
    assert verify(capsys, lock) == {"mix": "shifted differs", "product": "product differs"}


def test_the_commands_of_the_manual(site, capsys, monkeypatch):
    monkeypatch.chdir(site)
    save(section := recorded(site), site / "older.lock")
    add_kernel(section, "app.power", choices=[TunedChoice("n=1", "BLOCK=8", 90, "v")])
    save(section, site / "kernels.lock")
    page = (commands.ROOT / "docs/guides/recording.md").read_text().partition("## Look inside")[2]
    for line in re.findall(r"^sgl-prebuilt (.*)", page, re.MULTILINE):
        printed = command(capsys, *shlex.split(line))
    assert "removed 1 tuning of app.power" in printed
