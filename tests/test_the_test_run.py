"""The tests have a time limit, and do not depend on how they were started."""

import os
import shutil
import signal
import subprocess
import sys

from support import commands

PROBES = """
import os, signal, subprocess, time
import pytest

@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM"])
def test_a_child_dies_of(name):
    child = subprocess.run(["sh", "-c", f"ulimit -c 0; kill -{name} $$"])
    assert child.returncode == -getattr(signal, f"SIG{name}")

def test_an_interrupt_raises():
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)

def test_the_run_outlives_its_terminal():
    signal.raise_signal(signal.SIGHUP)

def test_a_child_has_an_input():
    subprocess.run(["cat"], check=True)

def test_the_limit_is_set(pytestconfig):
    assert 0 < float(pytestconfig.getini("timeout")) <= 600

@pytest.fixture
def stuck():
    time.sleep(60)

@pytest.mark.timeout(0.2)
def test_stuck_in_a_fixture(stuck):
    pass
"""


def test_a_run_that_starts_deaf_and_without_input(tmp_path):
    def detach():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.close(0)

    shutil.copy(commands.TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_probes.py").write_text(PROBES)
    options = ["-c", commands.ROOT / "pyproject.toml", "-p", "no:cacheprovider", "-sq"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, tmp_path],
        cwd=tmp_path,
        preexec_fn=detach,
        capture_output=True,
        text=True,
    )
    assert "8 passed, 1 error" in result.stdout, result.stdout + result.stderr
    assert "Timeout" in result.stdout
