"""The real openai client and the real sglang-router, on loopback."""

import random
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from support.checkpoints import greedy, random_prompts
from support.ports import free_port
from support.server import events_of, wait_for

openai = pytest.importorskip("openai")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def router(server, model, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("router") / "log"
    command = [
        *(sys.executable, "-m", "sglang_router.launch_router", "--worker-urls", server.url),
        *("--dp-aware", "--policy", "round_robin", "--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
    ]
    url = f"http://127.0.0.1:{port}"

    def knows_both_ranks():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            workers = httpx.get(f"{url}/workers", trust_env=False).json()["workers"]
            return sum(worker["is_healthy"] for worker in workers) == 2

    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
    try:
        wait_for(knows_both_ranks)
        yield url
    finally:
        process.kill()
        process.wait()


@pytest.fixture(params=["direct", "through the router"])
def client(request, server):
    url = server.url if request.param == "direct" else request.getfixturevalue("router")
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_chat(client, engine, server):
    log = server.log
    ids = engine.apply_chat_template(HELLO, tokenize=True)
    expected = engine.generate(input_ids=ids, sampling_params=greedy(40))["text"]
    options = {
        "model": "tiny",
        "temperature": 0,
        "max_tokens": 40,
        "extra_body": {"ignore_eos": True},
    }
    answer = client.chat.completions.create(messages=HELLO, **options)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
        expected,
        "length",
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 40)

    stream = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=HELLO, **options, **stream)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert len(chunks) > 1 and chunks[0].choices[0].delta.role == "assistant"
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == (
        "length",
        len(ids) + 40,
    )

    parts = {"role": "user", "content": [{"type": "text", "text": "More"}]}
    client.chat.completions.create(messages=[*HELLO, answer.choices[0].message, parts], **options)
    assert "unknown request key" not in server.log[len(log) :]


def test_completions(client, engine):
    expected = [
        result["text"]
        for result in engine.generate(["a", "bc"], {"temperature": 0, "max_new_tokens": 16})
    ]
    options = {"model": "tiny", "prompt": ["a", "bc"], "temperature": 0}
    assert [choice.text for choice in client.completions.create(**options).choices] == expected
    texts = ["", ""]
    for chunk in client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    with pytest.raises(openai.BadRequestError, match="top_k"):
        client.completions.create(
            **options | {"top_p": 1, "prompt": "a", "extra_body": {"top_k": -5}}
        )


def test_one_model_is_retrieved_by_its_name(server):
    models = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).models
    assert models.retrieve("tiny") == models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="some/other") as caught:
        models.retrieve("some/other")
    assert caught.value.code == "model_not_found"


def test_the_routers_choice_of_rank_is_kept(server, router):
    log = server.log
    with httpx.Client(base_url=router, trust_env=False) as client:
        body = {"text": "Hello", "sampling_params": greedy(30)}
        ranks = []
        for _ in range(4):
            ranks.append(client.post("/generate", json=body).json()["meta_info"]["dp_rank"])
            server.post(
                "/generate", body
            )  # were the rank dropped, this would take every other turn
        events = events_of(client.post("/generate", json=body | {"stream": True}).text.splitlines())
    assert sorted(ranks) == [0, 0, 1, 1]
    assert len(events) > 1 and len(events[-1]["output_ids"]) == 30
    assert "unknown request key" not in server.log[len(log) :]


def hit_rate(server, pinned):
    """Of eight conversations of twenty turns, first turns included."""
    histories, order, metas = random_prompts(*[300] * 8), random.Random(0), []
    for _ in range(20):
        for index in order.sample(range(8), 8):
            body = {"input_ids": histories[index], "sampling_params": greedy(2)}
            result = server.post(
                "/generate", body | {"data_parallel_rank": index % 2 if pinned else None}
            )
            histories[index] += [*result["output_ids"], index]
            metas.append(result["meta_info"])
    return sum(meta["cached_tokens"] for meta in metas) / sum(
        meta["prompt_tokens"] for meta in metas
    )


def test_pinned_conversations_stay_in_their_workers_cache(server):
    pinned, control = hit_rate(server, pinned=True), hit_rate(server, pinned=False)
    print(f"hit rates: {pinned:.3f} pinned, {control:.3f} unpinned")
    assert pinned > 0.9 and control < 0.7
