"""Workers that stop answering without dying."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from support.checkpoints import greedy
from support.server import Server, events_of, wait_for

ENDLESS = {"text": "a", "sampling_params": greedy(90_000)}
BRIEF = {"text": "a", "sampling_params": greedy(2)}
ROOMY = ("--device", "cpu", "--max-total-tokens", 100_000)
IMPATIENT = """
from sgl_prebuilt.serving import probe
from sgl_prebuilt.serving.workers import watchdog
watchdog.SUSPECT_SECONDS, watchdog.SILENCE_SECONDS, probe.PROBE_SECONDS = 2, 4, 2
"""
#: At SIGUSR1 a process's main thread sleeps for as long as a file exists, as in a long step.
LONG_STEP = """
import os, signal, time
def wait(*_):
    while os.path.exists({!r}):
        time.sleep(0.01)
signal.signal(signal.SIGUSR1, wait)
"""


def test_a_stopped_worker_is_taken_out_of_rotation_and_replaced(model):
    with Server(model, *ROOMY, "--dp-size", 2) as server, ThreadPoolExecutor() as pool:
        stuck, pinned = psutil.Process(server.worker(1)["pid"]), {"routed_dp_rank": 1}
        body = ENDLESS | pinned | {"stream": True}
        with server.client.stream("POST", "/generate", json=body) as stream:
            stuck.suspend()
            try:
                # More than the socket to the worker holds.
                flood = BRIEF | pinned | {"text": [f"{i}" * 40_000 for i in range(8)]}
                unsent = pool.submit(server.post, "/generate", flood, 503)
                wait_for(lambda: not server.worker(1)["ready"], seconds=30)
                ranks = {server.post("/generate", BRIEF)["meta_info"]["dp_rank"] for _ in range(4)}
                assert ranks == {0} and server.client.get("/health").status_code == 200
                assert (
                    "worker 1" in server.post("/generate", BRIEF | pinned, 503)["error"]["message"]
                )
                assert "stopped answering" in events_of(stream.iter_lines())[-1]["error"]["message"]
                unsent.result()
                wait_for(lambda: not stuck.is_running())
            finally:
                with suppress(psutil.NoSuchProcess):
                    stuck.kill()
        wait_for(lambda: server.worker(1)["ready"])
        server.post("/generate", BRIEF | pinned)
        assert [worker["restarts"] for worker in server.info()["workers"]] == [0, 1]


@pytest.mark.slow
def test_hangs_at_the_start_in_a_step_and_in_the_successor(model, tmp_path, monkeypatch):
    gate = tmp_path / "gate"
    (tmp_path / "sitecustomize.py").write_text(LONG_STEP.format(str(gate)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    starting = Server(model, *ROOMY, "--watchdog-timeout", 10, prelude=IMPATIENT)

    def running_workers():
        assert starting.process.poll() is None, starting.log
        return [
            c for c in starting.children() if "sgl_prebuilt.serving.workers.process" in c.cmdline()
        ]

    wait_for(running_workers)[0].suspend()
    with starting as server:
        assert server.worker(0)["restarts"] == 1

        gate.touch()
        os.kill(server.worker(0)["pid"], signal.SIGUSR1)
        wait_for(lambda: server.worker(0)["state"] == "slow")
        assert "no worker produced a token" in server.client.get("/health_generate").text
        # It has now been quiet for longer than a stopped process would be allowed.
        assert server.client.get("/health").status_code == 200
        assert (
            "--watchdog-timeout of 10 s" in server.post("/generate", BRIEF, 503)["error"]["message"]
        )

        wait_for(lambda: server.worker(0)["restarts"] == 2)
        os.kill(server.worker(0)["pid"], signal.SIGSTOP)
        assert server.client.get("/health").status_code == 503
        wait_for(lambda: server.worker(0)["ready"])
        server.post("/generate", BRIEF)
        assert server.worker(0)["restarts"] == 3 and len(server.children()) == 1


@pytest.fixture
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        yield psutil.Process(process.pid)
        process.kill()


@pytest.mark.parametrize(("starting", "flag"), [(True, "--startup"), (False, "--watchdog")])
def test_a_process_that_computes_without_a_heartbeat_gets_the_whole_timeout(
    busy_process, starting, flag
):
    from sgl_prebuilt.serving.workers.watchdog import SILENCE_SECONDS, Timeouts, Watchdog

    (ours, theirs), limit = os.pipe(), SILENCE_SECONDS + 2
    with closing(Watchdog(busy_process.pid, ours, Timeouts(limit, limit))) as watchdog:
        verdicts = []
        for _ in range(limit + 2):
            before = busy_process.cpu_times()
            wait_for(lambda before=before: busy_process.cpu_times() != before)
            verdicts.append(watchdog.tick(starting=starting))
    os.close(theirs)
    assert not any(verdicts[:limit]) and flag in verdicts[-1]
