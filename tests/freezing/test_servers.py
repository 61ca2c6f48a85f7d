"""`freeze` on a server, from its first start to the misses that production sends back."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from sgl_prebuilt.freezing.client import Client
from sgl_prebuilt.freezing.traffic import COMPLETIONS, Request
from sgl_prebuilt.recording import lockfile
from support import commands
from support.ports import free_port
from support.stored import places_of
from support.triton_programs import Machine

pytestmark = pytest.mark.toolchain
KEY = "PLANTED-KEY"


class Server(Machine):
    def __init__(self, folder, driver):
        super().__init__(folder, driver)
        shutil.copy(Path(__file__).with_name("server.py"), folder)
        (folder / "settings.py").write_text("CONTEXT_LENGTH = 200\n")
        (folder / "penalty.c").write_text("int penalty() { return 1; }\n")
        (folder / "unrelated.py").write_text("")
        self.output, self.lock = folder / "frozen", folder / "frozen/kernels.lock"
        self.env |= {"STARTS": str(folder / "starts"), "TRITON_DEFAULT_FP_FUSION": "1"}
        self.port = free_port()
        self.command = [sys.executable, "server.py", "--port", self.port, f"--api-key={KEY}"]

    def freeze(self, *options, quirks=(), status=0):
        settings = {"path": self.path, "env": self.env, "cwd": self.folder, "status": status}
        return commands.cli("freeze", *options, "--", *self.command, *quirks, **settings)

    def requests(self, *bodies):
        (self.folder / "requests.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        return "--requests", "requests.jsonl", "--only-my-requests"

    def kernels(self):
        return {kernel.function for kernel in lockfile.read(self.lock)["triton"].kernels.values()}

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    @contextmanager
    def started(self, *prefix, env=()):
        path = ":".join(map(str, self.path))
        env = {**os.environ, **self.env, "PYTHONPATH": path, **dict(env)}
        command = map(str, [sys.executable, "-m", "sgl_prebuilt", *prefix, "--", *self.command])
        with subprocess.Popen(list(command), env=env, cwd=self.folder) as process:
            try:
                while not self.is_listening():
                    assert process.poll() is None
                    time.sleep(0.1)
                yield process
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def frozen(tmp_path_factory, driver):
    server = Server(tmp_path_factory.mktemp("frozen"), driver)
    server.first = server.freeze(quirks=["late"])
    return server


def test_every_feature_is_recorded_and_a_miss_of_the_check_is_added(frozen):
    assert frozen.kernels() == {"attend", "seeded", "top", "rare"}
    assert [found.name for found in lockfile.read(frozen.lock)["native"].artifacts.values()] == [
        "penalty"
    ]
    steps = [line.partition("] ")[2] for line in frozen.first.stderr.splitlines()]
    results = [step.partition(", ")[2] for step in steps if " hit" in step]
    assert results == ["1 miss", "0 misses"]
    assert "note: the server refused bad_words\n" in frozen.first.stderr
    assert "add --host 0.0.0.0" in frozen.first.stderr
    assert not frozen.is_listening()


def test_the_folder_has_one_wheel_the_programs_own_files_and_no_secret(frozen):
    (wheel,) = frozen.output.glob("*.whl")
    assert frozen.first.stdout == f"frozen/{wheel.name}\n"
    assert {file.name for file in (frozen.output / "app").iterdir()} == {
        "server.py",
        "settings.py",
        "penalty.c",
    }
    files = [file for file in frozen.output.rglob("*") if file.is_file()]
    assert [file for file in files if KEY.encode() in file.read_bytes()] == []
    assert places_of(KEY, frozen.lock) == places_of(KEY, wheel) == []
    text = (frozen.output / "Dockerfile").read_text()
    assert f"EXPOSE {frozen.port}\n" in text and '--api-key=\\"${API_KEY:?}' in text


def test_verify_sees_an_edited_kernel_where_the_wheel_is_installed(frozen, tmp_path):
    site = commands.unpack(next(frozen.output.glob("*.whl")), tmp_path / "site")
    app = Path(shutil.copytree(frozen.output / "app", tmp_path / "app"))
    verify = "verify", site / "recorded_kernels"
    assert "not checked" not in commands.cli(*verify, path=frozen.path, cwd=app).stdout
    (app / "server.py").write_text((app / "server.py").read_text().replace("seed * 3", "seed * 4"))
    said = commands.cli(*verify, path=frozen.path, cwd=app, status=1).stdout
    assert "changed: seeded: seeded differs" in said


def test_production_survives_a_miss_and_the_next_wheel_has_it(frozen, tmp_path):
    (old,) = frozen.output.glob("*.whl")
    (dockerfile := frozen.output / "Dockerfile").write_text(
        edited := dockerfile.read_text() + "# mine\n"
    )
    env = {"SGLPREBUILT_MISSES": str(tmp_path / "misses")}
    unusual = Request(COMPLETIONS, {"prompt": [1], "mode": "new", "seed": 2**40 + 987654321}, "")
    with frozen.started("run", "--pack", old, env=env):
        Client(("127.0.0.1", frozen.port), KEY).send_own([unusual])
    collected = [file for file in (tmp_path / "misses").rglob("*") if file.is_file()]
    assert sum(file.suffix == ".miss" for file in collected) == 2
    assert [f for f in collected if str(unusual.body["seed"]).encode() in f.read_bytes()] == []

    plain, before = frozen.requests({"prompt": [1, 2]}), old.read_bytes()
    frozen.freeze("--misses", tmp_path, *plain)
    (new,) = frozen.output.glob("*.whl")
    assert new.read_bytes() != before and dockerfile.read_text() == edited
    with frozen.started("run", "--strict", "--pack", new):
        Client(("127.0.0.1", frozen.port), KEY).send_own([unusual])
    assert "nothing is new, so the wheel stays" in frozen.freeze(*plain).stderr
    assert list(frozen.output.glob("*.whl")) == [new]


def test_it_says_which_request_stopped_the_server_and_keeps_the_recording(tmp_path, driver):
    server = Server(tmp_path, driver)
    result = server.freeze(*server.requests({"prompt": [1]}, {"prompt": [1], "crash": 1}), status=1)
    assert "the server failed at request 2 of requests.jsonl" in result.stderr
    assert server.kernels() == {"attend"}
    assert [file.name for file in server.output.iterdir()] == ["kernels.lock"]


@pytest.mark.slow
def test_it_gives_up_on_a_program_that_never_repeats_itself(tmp_path, driver):
    server = Server(tmp_path, driver)
    result = server.freeze(*server.requests({"prompt": [1]}), quirks=["restless"], status=1)
    assert "each of 5 checks has found new misses" in result.stderr and "MODE is" in result.stderr


def test_it_records_again_for_a_miss_that_timing_decides(tmp_path, driver):
    server = Server(tmp_path, driver)
    said = server.freeze(*server.requests({"prompt": [1]}), quirks=["shy"]).stderr
    assert said.count("recording 1 miss") == 2 and "check 4" not in said


@pytest.mark.slow
def test_it_asks_for_a_request_if_no_recording_run_reaches_a_miss(tmp_path, driver):
    server = Server(tmp_path, driver)
    said = server.freeze(*server.requests({"prompt": [1]}), quirks=["elusive"], status=1).stderr
    assert "no recording run has reached" in said and "penalty" in said and "--requests" in said


def test_the_server_ends_with_freeze(tmp_path, driver):
    server = Server(tmp_path, driver)
    with server.started("freeze") as process:
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM
    assert not server.is_listening()
