"""Runs a test in a fresh process, since a process opens its driver once and for all."""

import inspect
import multiprocessing
import runpy
import subprocess
import traceback
from pathlib import Path

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "pytest"])


def build_fake_libcuda(folder, name="fake_libcuda.cpp"):
    source, library = Path(__file__).with_name(name), folder / "libcuda.so.1"
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
    )
    return library


def run_test(item):
    arguments = {name: item.funcargs[name] for name in inspect.signature(item.function).parameters}
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    child = _CONTEXT.Process(target=_run, args=(item.path, item.originalname, arguments, sender))
    child.start()
    sender.close()
    try:
        outcome, text = receiver.recv() if receiver.poll(120) else ("fail", "the test hung")
    except EOFError:
        outcome, text = "fail", "the test's process died"
    child.kill()
    child.join()
    if outcome == "skip":
        pytest.skip(text)
    if outcome == "fail":
        pytest.fail(text, pytrace=False)


def _run(path, name, arguments, sender):
    try:
        from support.fake_driver import FakeDriver

        if "driver" in arguments:
            arguments["driver"] = FakeDriver(arguments["driver"])
        runpy.run_path(str(path))[name](**arguments)
        sender.send(("pass", ""))
    except pytest.skip.Exception as skipped:
        sender.send(("skip", skipped.msg))
    except BaseException:
        sender.send(("fail", traceback.format_exc()))
