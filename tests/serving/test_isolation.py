"""What one client sends must not hold up the others."""

import asyncio
import json
import resource
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from sgl_prebuilt.serving.bodies import BODIES_AT_ONCE
from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.front_end import FrontEnd, Limits
from sgl_prebuilt.serving.generation import Generation, Output
from sgl_prebuilt.serving.responses import GenerationEndpoint
from support.checkpoints import greedy
from support.server import Server, wait_for

BRIEF = {"text": "a", "sampling_params": greedy(2)}
CHAT, MIB = "/v1/chat/completions", 2**20
#: The front end may open 128 files, or 512 if it asks. It says when it parses a large document.
PRELUDE = """
import json, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 512))
def loads(text, loads=json.loads, **options):
    if len(text) > 2**20:
        print("the front end holds the GIL", flush=True)
    return loads(text, **options)
json.loads = loads
"""


@pytest.fixture(scope="module")
def lone(model):
    flags = ["--device", "cpu", "--max-total-tokens", 2048, "--max-body-mib", 2]
    with Server(model, *flags, prelude=PRELUDE) as running:
        yield running


def readers(server):
    return [child for child in server.children() if child.pid != server.worker(0)["pid"]]


def status_of(connection):
    with suppress(ConnectionError):
        return connection.recv(12).decode()[9:]


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        ("/generate", {"input_ids": [[]] * 400_000}, "the batch has 400000 prompts"),
        ("/generate", {"input_ids": [1] * 500_000}, "500000 prompt tokens"),
        ("/generate", {"text": "a", **{f"k{i}": 1 for i in range(100_000)}}, "64 unknown keys"),
        ("/generate", {"text": "a", "rid": "a" * MIB}, "rid takes at most"),
        ("/generate", {"text": "a", "image_data": "QUJD" * 300_000}, "takes no images"),
        (CHAT, {"messages": [{"role": "a"}] * 100_001}, "100001 messages"),
        (CHAT, {"messages": [0] * 500_000}, "messages.0: must be a JSON object"),
    ],
    ids=range(7),
)
def test_a_large_body_is_not_parsed_by_the_front_end(lone, route, body, complaint):
    response = lone.client.post(route, json=body)
    assert "holds the GIL" not in lone.log
    assert response.status_code == 400 and complaint in response.json()["error"]["message"]


@pytest.mark.parametrize("padding", [2**15, MIB])
def test_a_large_body_gets_the_same_answer_as_a_small_one(lone, padding):
    body = {"prompt": ["a", "größer"], "max_tokens": 5, "seed": 1, "stop": ["xyz"]}
    large = lone.client.post("/v1/completions", content=json.dumps(body) + " " * padding)
    assert large.json()["choices"] == lone.post("/v1/completions", body)["choices"]


def test_a_reader_that_is_held_up_delays_nobody_and_ends_with_its_client(lone):
    large = BRIEF | {"user": "a" * MIB}
    lone.post("/generate", large)
    (reader,) = readers(lone)
    reader.suspend()
    with lone.connect("/generate", large):
        for _ in range(20):  # by when the body has gone to that reader
            lone.post("/generate", BRIEF)
        lone.post("/generate", large)
        assert len(readers(lone)) == 2
    wait_for(lambda: not reader.is_running())


def test_uploads_that_never_end_fill_a_bounded_space(lone):
    head = b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (2 * MIB)
    medium = BRIEF | {"user": "a" * 2**15}
    with ExitStack() as stack:

        def upload():
            with suppress(ConnectionError):  # it may be refused
                stack.enter_context(lone.connect()).sendall(head + b" " * (2 * MIB - 1))

        def is_full():
            # The last question may have had an upload refused that was still being read.
            return lone.client.post("/generate", json=medium).status_code == 429 or upload()

        for _ in range(32):
            upload()
        wait_for(is_full, 10)
        lone.post("/generate", BRIEF)
    wait_for(lambda: lone.client.post("/generate", json=medium).status_code == 200)


def test_a_header_that_never_ends_is_refused(lone):
    with lone.connect() as connection:
        connection.settimeout(10)
        connection.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"a" * 70_000)
        assert status_of(connection) == "431"


@pytest.mark.parametrize(("clients", "statuses"), [(200, {"200"}), (600, {"200", "503"})])
def test_every_client_gets_an_answer_whatever_the_limit_on_open_files(lone, clients, statuses):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > clients + 100
    with ExitStack() as stack:
        connections = [stack.enter_context(lone.connect()) for _ in range(clients)]
        with lone.connect("/generate", BRIEF) as newcomer:
            assert status_of(newcomer) == "200"
        for connection in connections:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert Counter(map(status_of, connections)).keys() == statuses
    assert "the hard limit of 512 open files" in lone.log


def test_a_batchs_long_outputs_are_written_in_portions():
    async def portions():
        generation = Generation(bytes)
        generation.outputs += [Output(generation, index, "", 1) for index in range(50)]
        for output in generation.outputs:
            output.extend([0] * 10_000, "", {"type": "length"}, 0, None)
        return [[output.index for output in changed] async for changed in generation.changes()]

    given = asyncio.run(portions())
    assert max(map(len, given)) <= 2
    assert [index for portion in given for index in portion] == list(range(50))


def test_connections_that_are_kept_alive_lock_nobody_out(lone):
    with ExitStack() as stack:
        for _ in range(lone.info()["max_connections"] + 1):
            connection = stack.enter_context(lone.connect())
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
            assert status_of(connection) == "200"
            connection.sendall(b"\r\n")  # no request, but it stops uvicorn's keep-alive timer


def test_images_that_wait_for_the_vision_tower_fill_a_bounded_space():
    body, tower_is_free = bytes(2**15), threading.Event()

    def run_tower(_):
        tower_is_free.wait(30)
        raise ValueError("the image is damaged")

    async def parse(_):
        return SimpleNamespace(prompts=["an image"], ignored_keys=[], batched=False)

    intake = SimpleNamespace(
        device=SimpleNamespace(type="cpu"), check_prompt=run_tower, spell=bytes
    )
    parsers, workers = SimpleNamespace(parse=parse), SimpleNamespace(prompts=0)
    endpoint = GenerationEndpoint(FrontEnd("", intake, parsers, workers, Limits(len(body), 1, 99)))

    async def post():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body, "more_body": False})
        with pytest.raises(HttpError) as caught:
            await endpoint({"path": "/generate", "headers": []}, messages.get, None)
        return caught.value.status

    async def flood():
        posts = [asyncio.create_task(post()) for _ in range(BODIES_AT_ONCE + 3)]
        await asyncio.sleep(0)
        tower_is_free.set()
        return await asyncio.gather(*posts)

    assert asyncio.run(flood()) == [400] * BODIES_AT_ONCE + [429] * 3
