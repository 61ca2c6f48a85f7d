import json
import math
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from safetensors.torch import load_file, save_file

from support import commands
from support.checkpoints import greedy, save_tiny
from support.server import Server, events_of, wait_for

ENDLESS = {"text": "a", "sampling_params": greedy(90_000)}
BRIEF = {"text": "a", "sampling_params": greedy(2)}
ROOMY = ("--device", "cpu", "--max-total-tokens", 100_000)


@pytest.fixture(scope="module")
def roomy(model):
    with Server(model, *ROOMY, "--dp-size", 2, "--max-queued-requests", 4) as running:
        yield running


def is_idle(server):
    info = server.info()
    busy = [worker["used_pages"] + worker["requests"] for worker in info["workers"]]
    return not any(busy) and not info["queued_requests"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(roomy, stream):
    with roomy.connect("/generate", ENDLESS | {"text": ["a", "b"], "stream": stream}):
        wait_for(lambda: all(worker["used_pages"] for worker in roomy.info()["workers"]))
    wait_for(lambda: is_idle(roomy), seconds=20)


def test_a_full_queue_refuses_until_there_is_room(roomy):
    body = ENDLESS | {"text": list("abc"), "stream": True}
    with roomy.client.stream("POST", "/generate", json=body):
        refusal = roomy.post("/generate", BRIEF | {"text": ["a", "b"]}, 429)
        assert "the limit is 4 prompts" in refusal["error"]["message"]
        roomy.post("/generate", BRIEF)
    wait_for(lambda: is_idle(roomy))
    roomy.post("/generate", BRIEF | {"text": list("abcd")})


def test_a_busy_server_is_healthy_and_keeps_its_cache(roomy):
    body = ENDLESS | {"text": list("abcd"), "stream": True}
    with ThreadPoolExecutor() as pool:
        with roomy.client.stream("POST", "/generate", json=body):
            patient = pool.submit(roomy.client.post, "/flush_cache?timeout=100")
            assert "requests are waiting or running" in roomy.client.post("/flush_cache").text
            assert roomy.client.get("/health_generate").status_code == 200
            assert not patient.done()
        assert patient.result().status_code == 200


def test_a_client_that_does_not_read_holds_no_place_in_the_queue(roomy):
    # Each event repeats all the tokens so far, so together they overflow the sockets' buffers.
    body = {"text": list("abcd"), "sampling_params": greedy(1200), "rid": "r" * 256, "stream": True}
    with roomy.client.stream("POST", "/generate", json=body) as response:
        wait_for(lambda: not any(worker["requests"] for worker in roomy.info()["workers"]))
        roomy.post("/generate", BRIEF)
        ends = [e for e in events_of(response.iter_lines()) if e["meta_info"]["finish_reason"]]
    assert sorted((e["index"], len(e["output_ids"])) for e in ends) == [(i, 1200) for i in range(4)]


def test_a_dead_worker_fails_its_own_requests_and_is_restarted(roomy):
    doomed, spared = (ENDLESS | {"routed_dp_rank": rank} for rank in (0, 1))
    with (
        ThreadPoolExecutor() as pool,
        roomy.client.stream("POST", "/generate", json=doomed | {"stream": True}) as dying,
        roomy.client.stream("POST", "/generate", json=spared | {"stream": True}) as living,
    ):
        whole = pool.submit(roomy.post, "/generate", doomed, 503)
        wait_for(lambda: roomy.worker(0)["requests"] == 2)
        os.kill(roomy.worker(0)["pid"], signal.SIGKILL)
        assert "worker 0 died" in whole.result()["error"]["message"]
        assert events_of(dying.iter_lines())[-1]["error"]["code"] == 503

        roomy.post("/generate", BRIEF | {"routed_dp_rank": 0}, 503)
        assert [roomy.post("/generate", BRIEF)["meta_info"]["dp_rank"] for _ in range(2)] == [1, 1]
        assert roomy.client.get("/health").status_code == 200
        assert roomy.worker(1)["requests"] == 1 and living.status_code == 200
    wait_for(lambda: roomy.worker(0)["ready"])
    assert roomy.post("/generate", BRIEF | {"routed_dp_rank": 0})["meta_info"]["dp_rank"] == 0
    assert [worker["restarts"] for worker in roomy.info()["workers"]] == [1, 0]
    assert len(roomy.children()) == 2


def test_sigterm_drains_and_leaves_no_process(model):
    with Server(model, *ROOMY, "--drain-timeout", 600) as server, ThreadPoolExecutor() as pool:
        children = server.children()
        os.kill(children[0].pid, signal.SIGSTOP)  # so that both are still running at the signal
        short = pool.submit(server.post, "/generate", BRIEF | {"sampling_params": greedy(100)})
        long = pool.submit(server.post, "/generate", ENDLESS, 503)
        stalled = server.connect()
        stalled.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        wait_for(lambda: server.worker(0)["requests"] == 2)
        server.process.terminate()
        wait_for(lambda: "shutting down" in server.log)
        os.kill(children[0].pid, signal.SIGCONT)
        assert len(short.result()["output_ids"]) == 100
        assert not long.done()
        server.process.terminate()  # a second signal ends the wait
        assert "shutting down" in long.result()["error"]["message"]
        assert server.process.wait(30) == 0
        assert not any(child.is_running() for child in children)
        stalled.close()


def test_an_api_key_and_a_front_end_that_is_killed(model):
    with Server(model, *ROOMY, "--api-key", "sécret") as server:
        for header in (b"", b"Bearer", b"Bearer wrong", "Basic sécret".encode()):
            server.post("/generate", BRIEF, 401, headers={"Authorization": header})
        assert server.client.get("/server_info").status_code == 401
        assert server.client.get("/v1/models").json()["error"]["code"] == "invalid_api_key"
        for path in ("/health", "/health_generate"):
            assert server.client.get(path).status_code == 200
        server.client.headers = {"Authorization": "Bearer sécret".encode()}
        server.post("/generate", BRIEF)
        assert "cret" not in json.dumps(server.info()) + server.log

        (child,) = server.children()
        child.suspend()  # so that it cannot notice by itself
        server.process.kill()
        try:
            wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 20)
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def test_a_server_that_cannot_start_says_why(model, tmp_path):
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, complaint in [
            (("--port", taken.getsockname()[1]), "cannot listen on 127.0.0.1"),
            (("--feature-transport", "cuda_ipc"), "cannot work: the model takes no images"),
            (("--load-format", "dummy", "--max-total-tokens", 10**13), "max_total_tokens"),
            (("--dp-size", 2), f"cannot start: {tmp_path} has no model.safetensors"),
        ]:
            command = ["serve", "--model", tmp_path, "--port", 0, "--device", "cpu", *flags]
            stderr = commands.cli(*command, status=1).stderr
            assert complaint in stderr and "Traceback" not in stderr


def test_nan_logits_fail_only_their_own_request(tmp_path):
    path = save_tiny(tmp_path, tie_word_embeddings=False) / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][7] = math.nan
    save_file(weights, path)
    with Server(tmp_path, "--device", "cpu", "--max-total-tokens", 256) as server:
        for stream in (False, True):
            body = {"prompt": [1, 7], "max_tokens": 1, "stream": stream}
            assert "NaN" in server.post("/v1/completions", body, 500)["error"]["message"]
        server.post("/v1/completions", {"prompt": [1, 8], "max_tokens": 1})
        assert server.worker(0)["restarts"] == 0
