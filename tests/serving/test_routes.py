import json

import pytest
from hypothesis import given, settings, strategies as st

from sgl_prebuilt.serving.api.extra_keys import _UNSUPPORTED
from support import commands
from support.checkpoints import greedy

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 2}},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
}
routes = pytest.mark.parametrize("route", BODIES)


def test_every_released_route_still_answers(server):
    released = json.loads((commands.TESTS / "released/surface-0.2.0.json").read_text())["routes"]
    statuses = {
        route: server.client.request(*route.split(), json=BODIES.get(route.split()[1])).status_code
        for route in released
    }
    assert set(statuses.values()) == {200}, statuses


def essence(result):
    return result["text"], result["output_ids"], result["meta_info"]["finish_reason"]


@pytest.mark.parametrize(
    "given",
    [
        {"text": "Hello"},
        {"text": ["a", "größer"]},
        {"input_ids": [1, 2]},
        {"input_ids": [[1], [2, 3]]},
    ],
)
@pytest.mark.parametrize(
    "params", [greedy(20), greedy(20, temperature=1, sampling_seed=3), greedy(0)]
)
def test_generate_answers_as_engine_does(server, engine, given, params):
    expected = engine.generate(given.get("text"), params, given.get("input_ids"))
    whole = server.post("/generate", {**given, "sampling_params": params})
    events = server.post("/generate", {**given, "sampling_params": params, "stream": True})
    assert type(whole) is type(expected)
    expected, whole = (r if isinstance(r, list) else [r] for r in (expected, whole))
    assert whole[0]["meta_info"].keys() == expected[0]["meta_info"].keys()
    assert list(map(essence, whole)) == list(map(essence, expected))
    last = {event.get("index", 0): event for event in events}
    assert [essence(last[i]) for i in range(len(whole))] == list(map(essence, expected))
    assert all(last[e.get("index", 0)]["text"].startswith(e["text"]) for e in events)


def test_what_the_server_says_of_itself(server, model):
    assert server.client.get("/health").status_code == 200
    assert server.client.get("/v1/models").json()["data"][0]["id"] == "tiny"
    assert server.client.get("/model_info").json()["model_path"] == str(model)
    info = server.info()
    assert (info["dp_size"], info["feature_transport"]) == (2, "cpu")
    assert info["kv_cache_dtype"] == "auto"
    assert {worker["pid"] for worker in info["workers"]} == {c.pid for c in server.children()}
    assert server.url.startswith("http://127.0.0.1:")
    assert server.client.get("/generate").json()["error"]["code"] == 405


#: The header, routed_dp_rank, data_parallel_rank; and the worker, or None for a 400.
ALIAS_TABLE = [
    (None, None, 0, 0),
    (None, None, 1, 1),
    (None, 0, None, 0),
    (None, 1, None, 1),
    (None, 0, 1, 0),
    (None, 1, 0, 1),
    (None, 1, 7, 1),
    ("0", 1, 1, 0),
    ("1", 0, None, 1),
    ("1", None, 0, 1),
    ("0", None, None, 0),
    *((None, bad, None, None) for bad in (2, -1, True, "1", 0.5, [0])),
    *((None, None, bad, None) for bad in (2, -1, True, "1")),
    *((bad, 0, None, None) for bad in ("2", "-1", "one", "")),
]


@routes
@pytest.mark.parametrize("stream", [False, True])
def test_the_alias_table(server, route, stream):
    for header, routed, alias, rank in ALIAS_TABLE * 2:  # twice, so that taking turns cannot pass
        body = BODIES[route] | {"routed_dp_rank": routed, "data_parallel_rank": alias}
        headers = {} if header is None else {"X-Data-Parallel-Rank": header}
        status = 400 if rank is None else 200
        answer = server.post(route, body | {"stream": stream}, status, headers=headers)
        if rank is None:
            assert "rank" in answer["error"]["message"].lower()
        else:
            assert (answer[-1] if stream else answer)["meta_info"]["dp_rank"] == rank
            server.post(route, BODIES[route])
    assert server.log.count("data_parallel_rank is deprecated") == 1


@routes
def test_without_a_rank_the_workers_share_the_load(server, route):
    assert {server.post(route, BODIES[route])["meta_info"]["dp_rank"] for _ in range(2)} == {0, 1}


def test_batch_items_inherit_the_rank(server):
    body = {"text": list("abcd"), "sampling_params": greedy(1), "rid": "job"}
    for ranks, expected in (({"data_parallel_rank": 1}, [1] * 4), ({}, [0, 0, 1, 1])):
        metas = [result["meta_info"] for result in server.post("/generate", body | ranks)]
        assert sorted(meta["dp_rank"] for meta in metas) == expected
        assert [meta["id"] for meta in metas] == [f"job_{i}" for i in range(4)]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/nothing"])
def test_an_error_code_is_a_string_on_openais_routes(server, path):
    assert server.client.post(path, json={}).json()["error"]["code"] in ("bad_request", "not_found")
    assert server.post("/generate", {}, 400)["error"]["code"] == 400


def test_health_generate_runs_the_model(server):
    assert server.client.get("/health_generate").status_code == 200


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_flush_cache_empties_every_workers_prefix_cache(server, method):
    def results():
        body = {"text": "Some words that fill a few pages. " * 3, "sampling_params": greedy(4)}
        return [server.post("/generate", body | {"routed_dp_rank": rank}) for rank in (0, 1)]

    before = results()
    assert all(result["meta_info"]["cached_tokens"] for result in results())
    assert server.client.request(method, "/flush_cache").status_code == 200
    after = results()
    assert [result["meta_info"]["cached_tokens"] for result in after] == [0, 0]
    assert list(map(essence, after)) == list(map(essence, before))
    assert server.client.request(method, "/flush_cache?timeout=nan").status_code == 400


@routes
@pytest.mark.parametrize("key", ["stream", "temperature", "echo", "rid", "routed_dp_rank", "stop"])
def test_an_error_is_short_and_names_the_key(server, route, key):
    body = BODIES[route] | {key: "x" * 100_000}
    message = server.post(route, body, 400)["error"]["message"]
    assert key in message and len(message) <= 600


def test_limits(server):
    for route, body, status, complaint in [
        ("/generate", {"text": "a" * 2**20}, 413, "limit of 1048576 bytes"),
        ("/generate", {"text": ["a"] * 9}, 400, "9 prompts, and the limit is 8"),
        ("/v1/completions", {"prompt": [[1]] * 9}, 400, "9 prompts, and the limit is 8"),
        ("/generate", {"text": ["a", "b" * 1792]}, 400, "prompt 1: the request is too long"),
        ("/v1/completions", {"prompt": "a", "stop": ["x"] * 65}, 400, "at most 64 strings"),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": [*range(10**5)]}, 400, "stop_token"),
        ("/generate", {"text": []}, 400, "the batch is empty"),
    ]:
        assert complaint in server.post(route, body, status)["error"]["message"]
    chunked = server.client.post("/generate", content=(b" " * 2**16 for _ in range(17)))
    assert chunked.status_code == 413


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_windows_file(server, encoding):
    text = json.dumps(BODIES["/generate"], indent=1).replace("\n", "\r\n")
    assert server.client.post("/generate", content=text.encode(encoding)).status_code == 200


@routes
@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 200_000, b'{"text": ' + b"9" * 9000 + b"}"],
    ids=range(7),
)
def test_a_body_that_is_no_object(server, route, content):
    response = server.client.post(route, content=content)
    assert response.status_code == 400 and "body" in response.json()["error"]["message"]


KEYS = """text input_ids prompt messages role content type image_url url name image_data stream rid
    sampling_params max_new_tokens max_tokens temperature top_k top_p seed stop n
    stop_token_ids ignore_eos logit_bias stream_options include_usage chat_template_kwargs self
    bos_token model logprobs sampling_seed routed_dp_rank data_parallel_rank""".split()  # noqa: SIM905
keys = st.sampled_from(KEYS) | st.sampled_from(sorted(_UNSUPPORTED))
odd = st.sampled_from(["\ud800", "\0", "", "text", "image_url", "user", 2**64, -(2**64), 10**400])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 6) | st.floats() | st.text(max_size=3) | odd,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@routes
@given(
    changes=st.dictionaries(st.sampled_from(KEYS), values, min_size=1, max_size=2),
    deep=st.booleans(),
)
@settings(max_examples=250)
def test_no_body_causes_a_500(server, route, changes, deep):
    body = dict(BODIES[route])
    if deep and route == "/generate":
        body["sampling_params"] = body["sampling_params"] | changes
    elif deep and "messages" in body:
        body["messages"] = [HELLO[0] | changes, {"role": "user", "content": [changes]}][
            : len(changes)
        ]
    else:
        body |= changes
    response = server.client.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400), response.text
    assert response.status_code == 200 or response.json()["error"]["message"]
    assert [worker["restarts"] for worker in server.info()["workers"]] == [0, 0]
