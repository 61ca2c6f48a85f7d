"""A build that is killed, or cannot write, says so in a line and leaves nothing behind."""

import errno
import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from sgl_prebuilt.build import toolchain
from sgl_prebuilt.build.wheel.new_project import write_project
from support import commands

pytestmark = pytest.mark.toolchain


class Build:
    def __init__(self, folder):
        self.project, self.dist, self.temporary = (
            folder / "project",
            folder / "dist",
            folder / "tmp",
        )
        self.temporary.mkdir()
        write_project(self.project, "interrupted", "cuda")

    def start(self, **options):
        command = [
            "build",
            self.project,
            "--cuda",
            commands.FLAVOUR,
            "--archs",
            "90a",
            "-o",
            self.dist,
        ]
        environment = {**os.environ, "TMPDIR": str(self.temporary)}
        return subprocess.Popen(
            [sys.executable, "-m", "sgl_prebuilt", *command], env=environment, **options
        )

    def start_and_get_stuck(self):
        """The compiler waits for ever on a header that is a pipe. Returns the build's processes."""
        os.mkfifo(self.project / "kernels/stuck.h")
        source = self.project / "kernels/scale.cu"
        source.write_text('#include "stuck.h"\n' + source.read_text())
        self.process = self.start()
        while True:
            assert self.process.poll() is None
            try:
                self.pipe = os.open(source.with_name("stuck.h"), os.O_WRONLY | os.O_NONBLOCK)
                source.write_text(source.read_text().partition("\n")[2])
                return psutil.Process(self.process.pid).children(recursive=True)
            except OSError:  # nothing reads it yet
                time.sleep(0.05)

    def leftovers(self):
        return [path.name for path in (*self.temporary.iterdir(), *self.dist.iterdir())]


@pytest.fixture
def build(tmp_path):
    build = Build(tmp_path)
    yield build
    if hasattr(build, "pipe"):
        os.close(build.pipe)


def all_end(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(runs, processes))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_build_takes_its_compilers_and_files_along(build, number):
    started = build.start_and_get_stuck()
    build.process.send_signal(number)
    assert build.process.wait() == -number
    assert all_end(started) and build.leftovers() == []


def test_the_next_build_tidies_up_if_every_process_was_killed(build):
    started = build.start_and_get_stuck()
    build.process.send_signal(signal.SIGSTOP)
    for process in (*started, build.process):
        process.kill()
    build.process.wait()
    assert all_end(started) and build.leftovers()
    (build.dist / ".sgl-prebuilt.partial").write_text("half a wheel")
    assert build.start().wait() == 0
    assert build.leftovers() == [f"interrupted-0.1.0+{commands.FLAVOUR}-py3-none-any.whl"]


def test_a_wheel_that_cannot_be_written_leaves_the_last_one(build):
    for name in "abcd":  # each fits under the limit below, and the wheel does not
        (build.project / "interrupted" / name).write_bytes(os.urandom(2**19))
    assert build.start().wait() == 0
    (wheel,) = build.dist.iterdir()
    before = wheel.read_bytes()
    process = build.start(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
        stderr=subprocess.PIPE,
        text=True,
    )
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and f"{wheel}: [Errno 27] File too large" in line
    assert build.leftovers() == [wheel.name] and wheel.read_bytes() == before


def test_a_fetch_that_fills_the_disk_gives_the_room_back(tmp_path, monkeypatch):
    def install(path):
        path.mkdir()
        (path / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("SGL_PREBUILT_CACHE", str(tmp_path))
    with pytest.raises(OSError, match="No space"):
        toolchain.fetch_once("tool", install)
    assert list(tmp_path.iterdir()) == []
