"""Every outcome is counted with its reason, and a process that cannot be seen is named."""

import json
import os
import shutil
import sys

import pytest
from hypothesis import given, strategies as st

from sgl_prebuilt.capture import events
from sgl_prebuilt.capture.misses import Reason
from support import commands
from support.native_programs import WITH_COMPILERS, record, write
from support.triton_programs import Machine

MIXED = "import app; app.answer(); app.answer('-O3'); app.answer('-O1', compiler='cc')"
KERNEL = """
@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)

fill[(1,)](MockTensor(tl.int32), int(sys.argv[1]))
"""


def run(deployment, flags, *command, **options):
    return commands.run(
        *deployment.under_run(*flags),
        *command,
        env=WITH_COMPILERS,
        cwd=deployment.folder,
        **options,
    )


def test_the_summary_counts_each_outcome_of_each_process(deployment, tmp_path):
    flags = "--summary", "--summary-json", tmp_path / "summary.json"
    twice = f'for _ in 1 2; do {sys.executable} -c "{MIXED}"; done; gcc -E m.c >/dev/null'
    printed = run(deployment, flags, "sh", "-c", twice).stderr
    assert "sgl-prebuilt: 2 hits, 4 misses, 0 allowed\n      2 hit     exact  " in printed
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format"], summary["totals"]) == (1, {"hit": 2, "miss": 4, "allowed": 0})
    assert summary["counts"][1] == {
        "outcome": "miss",
        "reason": "changed",
        "kind": "native",
        "count": 4,
    }
    assert [(miss["name"], miss["count"]) for miss in summary["misses"]] == [("m", 2), ("m", 2)]

    run(deployment, [*flags, "--strict", "--allow", "m"], sys.executable, "-c", MIXED)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["totals"] == {"hit": 1, "miss": 0, "allowed": 2}


def test_a_summary_that_cannot_be_written_is_refused_before_the_run(deployment, tmp_path):
    refused = run(deployment, ["--summary-json", tmp_path / "absent/file"], "echo", "ran", status=1)
    assert refused.stdout == "" and "absent/file" in refused.stderr


def test_the_docs_list_every_reason():
    page = (commands.ROOT / "docs/guides/production.md").read_text()
    assert [reason for reason in Reason if f"| `{reason.value}` |" not in page] == []


@given(st.lists(st.tuples(st.text(), st.binary(max_size=9)), max_size=6))
def test_a_torn_line_costs_no_other_event(tmp_path_factory, rows):
    (path := tmp_path_factory.mktemp("events") / "events").touch()
    written = [events.Event("miss", "changed", "native", "m", text, []) for text, _ in rows]
    for event, (_, torn) in zip(written, rows, strict=True):
        with path.open("ab") as file:
            file.write(b'["miss", "' + torn.replace(b"\n", b""))
        events.append(str(path), event)
    assert events.read(str(path)) == (written, path.stat().st_size)


def test_a_compiler_under_another_name_is_named_and_is_a_miss(deployment, tmp_path):
    write(tmp_path, {"bin/gcc-99": f'#!/bin/sh\nexec {shutil.which("gcc")} "$@"\n'})
    (tmp_path / "bin/gcc-99").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    script = f"gcc-99 -shared -fPIC {deployment.folder}/m.c -o {tmp_path}/m.so"
    missed = commands.run(*deployment.under_run("--strict"), "sh", "-c", script, env=env, status=1)
    assert "m cannot be served: it is compiled by gcc-99" in missed.stderr
    assert not (tmp_path / "m.so").exists()
    recorded = record(tmp_path / "k.lock", "-c", f"import os; os.system({script!r})", env=env)
    assert "cannot serve m: it is compiled by gcc-99" in recorded.stderr


def test_a_compiler_that_a_shell_starts_by_its_path_is_named(deployment, tmp_path):
    os.mkfifo(slow := tmp_path / "slow.c")
    script = f"(sleep 1; echo > {slow}) & {shutil.which('gcc')} -c {slow} -o {tmp_path}/m.o"
    missed = run(deployment, ["--strict"], "sh", "-c", script, status=1)
    assert f"cc1 is a process that sgl-prebuilt cannot see: it compiles {slow}" in missed.stderr
    run(deployment, ["--strict", "--allow", "gcc"], "sh", "-c", script)


def test_a_python_with_a_cleared_environment_is_named(deployment):
    cleared = "env", "-i", sys.executable, "-c", "import time; time.sleep(1.5)"
    assert (
        "cannot see: its environment was cleared" in run(deployment, ["--strict"], *cleared).stderr
    )


@pytest.fixture(scope="module")
def machine(tmp_path_factory, driver):
    machine = Machine(tmp_path_factory.mktemp("kernel"), driver)
    machine.write(KERNEL)
    machine.record("2")
    machine.build()
    return machine


def shell(machine, prefix, script, status):
    start = "-m", "sgl_prebuilt", *prefix, "--", "sh", "-c", script
    return commands.python(
        *start, path=machine.path, env=machine.env, cwd=machine.folder, status=status
    )


@pytest.mark.toolchain
def test_strict_means_the_same_for_a_wheel_of_triton_kernels_alone(machine, deployment):
    strict, path = ("run", "--strict", "--pack", machine.wheel), ":".join(map(str, machine.path))
    missed = shell(machine, strict, f"PYTHONPATH={path} {sys.executable} app.py 3; true", 1)
    assert "1 miss:\n  __main__.fill has no variant" in missed.stderr
    missed = shell(machine, strict, f"gcc -shared {deployment.folder}/m.c -o m.so; true", 1)
    assert "1 miss:\n  m is a native module that no pack has" in missed.stderr


@pytest.mark.toolchain
def test_a_python_that_loads_triton_unseen_fails_strict_and_is_named_by_record(machine, tmp_path):
    script = f"SGLPREBUILT=off {sys.executable} app.py 5"
    said = "app.py 5 is a process that sgl-prebuilt cannot see: it has loaded Triton"
    assert said in shell(machine, ("run", "--strict", "--pack", machine.wheel), script, 1).stderr
    assert said in shell(machine, ("record", "-o", tmp_path / "k.lock"), script, 1).stderr
