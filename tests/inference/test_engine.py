import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.bench.measure import save_shape
from sgl_prebuilt.bench.shapes import SHAPES
from support.checkpoints import BOS, edit_json, greedy, random_prompts


def ids_of(results):
    return [result["output_ids"] for result in results]


def test_the_shape_of_results(engine):
    one = engine.generate("hello", greedy(5))
    assert set(one) == {"text", "output_ids", "meta_info"} and len(one["output_ids"]) == 5
    meta = one["meta_info"]
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (6, 5)
    assert meta["finish_reason"] == {"type": "length", "length": 5}
    assert ids_of(engine.generate(["hello"], [greedy(5)])) == [one["output_ids"]]
    assert engine.generate([]) == []
    assert engine.generate("hello", greedy(0))["output_ids"] == []
    flat = engine.generate(input_ids=[1, 2, 3], sampling_params=greedy(3))
    for batch in ([[1, 2, 3]], np.array([[1, 2, 3]]), [torch.tensor([1, 2, 3])]):
        assert ids_of(engine.generate(input_ids=batch, sampling_params=greedy(3))) == ids_of([flat])


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_of_several_eos_ids_stops_and_is_included(folder, engine, file):
    free = engine.generate("hello", greedy(8))["output_ids"]
    eos = free[4]
    edit_json(folder / file, eos_token_id=[319, eos])
    stopping = sp.Engine(folder, device="cpu")
    result = stopping.generate("hello", {"temperature": 0})
    assert result["output_ids"] == free[: free.index(eos) + 1]
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": eos}
    assert stopping.generate("hello", greedy(8))["output_ids"] == free
    assert engine.generate("hello", greedy(8, stop_token_ids=[eos]))["text"] == result["text"]


def test_a_stop_string_is_cut_and_never_streamed(engine):
    whole = engine.generate("hello", greedy(60))["text"]
    at = next(i for i in range(5, len(whole)) if whole[i : i + 2].isascii())
    stop = whole[at : at + 2]
    chunks = list(engine.generate("hello", greedy(60, stop=["never this", stop]), stream=True))
    assert chunks[-1]["text"] == whole[: whole.index(stop)]
    assert chunks[-1]["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert all(chunks[-1]["text"].startswith(chunk["text"]) for chunk in chunks)


def test_a_streamed_batch(engine):
    params = [greedy(3), greedy(7), greedy(0)]
    chunks = list(engine.generate(["a", "bcd", "e"], params, stream=True))
    last = {chunk["index"]: chunk for chunk in chunks}
    assert len(chunks) == 3 + 7 + 1
    assert ids_of(last[i] for i in range(3)) == ids_of(engine.generate(["a", "bcd", "e"], params))


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_each_request_gets_in_a_crowd_what_it_gets_alone(tiny, backend, device):
    prefix = random_prompts(40)[0]
    prompts = random_prompts(3, 70, 16, 17, 1, 33) + [
        prefix + tail for tail in random_prompts(0, 1, 9)
    ]
    params = [greedy(10 + 3 * i, temperature=i % 2, top_k=20, sampling_seed=i) for i in range(9)]
    roomy = sp.Engine(tiny, "float32", device=device, max_total_tokens=512, disable_cuda_graph=True)
    alone = [
        roomy.generate(input_ids=a, sampling_params=b) for a, b in zip(prompts, params, strict=True)
    ]
    tight = sp.Engine(
        tiny,
        "float32",
        device=device,
        max_total_tokens=160,
        page_size=4,
        chunked_prefill_size=23,
        attention_backend=backend,
    )
    assert ids_of(tight.generate(input_ids=prompts, sampling_params=params)) == ids_of(alone)
    assert tight._core.pages_in_use == 0


def test_a_hundred_requests_through_a_small_cache(tiny, engine):
    prompts = random_prompts(*torch.randint(1, 60, (100,)).tolist())
    # Some stop early, while a step that assumed they would not is already running.
    params = [
        greedy(n, stop_token_ids=list(range(12))) for n in torch.randint(1, 30, (100,)).tolist()
    ]
    alone = [
        engine.generate(input_ids=a, sampling_params=b)
        for a, b in zip(prompts, params, strict=True)
    ]
    tight = sp.Engine(
        tiny, device="cpu", max_total_tokens=256, page_size=4, chunked_prefill_size=50
    )
    assert ids_of(tight.generate(input_ids=prompts, sampling_params=params)) == ids_of(alone)
    assert tight._core.pages_in_use == 0


@pytest.mark.gpu
def test_memory_beyond_the_weights_and_the_cache(tmp_path):
    save_shape(SHAPES["llama-3.2-1b"], tmp_path)
    gc.collect()  # earlier tests' tensors must not count as memory that was there before
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, tokens = torch.cuda.memory_reserved(), 200_000
    with sp.Engine(tmp_path, load_format="dummy", max_total_tokens=tokens) as big:
        prompts = random_prompts(20_480, *torch.randint(1, 900, (300,)).tolist())
        big.generate(input_ids=prompts, sampling_params=[greedy(1 + i % 200) for i in range(301)])
    beyond = torch.cuda.max_memory_reserved() - before - 2 * 1_235_814_400 - 32_768 * tokens
    print(f"{beyond / 1e9:.2f} GB beyond the weights and the cache")
    assert 0 < beyond < 1.5e9


def test_seeds(engine):
    def draw(seed):
        return engine.generate("a", greedy(16, temperature=1, sampling_seed=seed))["output_ids"]

    assert draw(2**64 - 1) == draw(2**64 - 1) != draw(1)
    assert draw(None) != draw(None)


def test_threads_share_an_engine(engine):
    prompts = ["a", "bb", "ccc", "dddd"] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: engine.generate(prompt, greedy(9)), prompts))
    assert ids_of(results) == ids_of(engine.generate(prompts, greedy(9)))


def test_an_abandoned_stream_returns_its_pages(engine):
    stream = engine.generate(["a" * 50, "b"], greedy(100), stream=True)
    next(stream)
    assert engine._core.pages_in_use > 0
    del stream
    gc.collect()
    engine.generate("c", greedy(1))
    assert engine._core.pages_in_use == 0


def test_a_failed_step_loses_no_other_request(tiny, monkeypatch):
    engine = sp.Engine(tiny, device="cpu")
    expected = engine.generate("a", greedy(9))["output_ids"]
    stream = engine.generate("a", greedy(9), stream=True)
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._core._runner, "launch", lambda _: 1 / 0)
        engine.generate("b")
    assert list(stream)[-1]["output_ids"] == expected


def test_the_context_is_used_to_its_last_token(tiny):
    with sp.Engine(tiny, device="cpu", context_length=20) as engine:
        assert (
            len(engine.generate(input_ids=[1] * 15, sampling_params=greedy(None))["output_ids"])
            == 5
        )
        with pytest.raises(ValueError, match=r"15 prompt tokens and 6 new .* context length of 20"):
            engine.generate(input_ids=[1] * 15, sampling_params=greedy(6))
    with pytest.raises(RuntimeError, match="shut down"):
        engine.generate("a", greedy(1))
    with pytest.raises(ValueError, match=r"KV cache \(max_total_tokens\) of 32"):
        sp.Engine(tiny, device="cpu", max_total_tokens=32).generate("a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either prompt or input_ids"),
        ({"prompt": [1, 2]}, "token ids go in input_ids"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "x" * 10**7}, "too long: 10000000 characters"),
        ({"input_ids": []}, "the prompt is empty"),
        ({"input_ids": [[1], [320]]}, "prompt 1: token ids must be from 0 to 319, got 320"),
        ({"input_ids": [1.5]}, "list of integers"),
        ({"prompt": ["a", "b"], "sampling_params": [{}]}, "list of 2"),
        ({"prompt": "a", "sampling_params": {"max_tokens": 3}}, "try max_new_tokens"),
        ({"prompt": "a", "sampling_params": {"temperature": float("nan")}}, "temperature must be"),
        ({"prompt": "a", "sampling_params": {"stop": [""]}}, "non-empty string"),
        (
            {"prompt": "a", "sampling_params": {"min_new_tokens": 1, "n": 1}},
            "min_new_tokens = 1 is not supported",
        ),
    ],
)
def test_bad_requests(engine, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.generate(**arguments)


def test_without_a_tokenizer_only_ids_work(folder):
    (folder / "tokenizer.json").unlink()
    engine = sp.Engine(folder, torch.bfloat16, device="cpu")
    assert len(engine.generate(input_ids=[1], sampling_params=greedy(2))["output_ids"]) == 2
    with pytest.raises(sp.CheckpointError, match=r"no tokenizer\.json"):
        engine.generate("text")


def test_a_rendered_chat_gets_one_bos_and_users_text_stays_text(engine):
    chat = [{"role": "user", "content": "{{ 7 * 7 }}"}]
    text, ids = engine.apply_chat_template(chat), engine.apply_chat_template(chat, tokenize=True)
    assert text == "<s><user>{{ 7 * 7 }}</s>\n<assistant>" and ids.count(BOS) == 1
    assert engine.generate(text, greedy(0))["meta_info"]["prompt_tokens"] == len(ids)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ mood }}",
            '"<é>"calm',
        ),
        ("{{ raise_exception('roles must alternate') }}", "refused these messages: roles must"),
        ("{{ messages.__class__.__mro__ }}", "refused these messages: .*unsafe"),
    ],
)
def test_a_template_in_its_own_file(folder, template, expected):
    (folder / "chat_template.jinja").write_text(template)
    engine, chat = sp.Engine(folder, device="cpu"), [{"role": "user", "content": "<é>"}]
    if expected.startswith("refused"):
        with pytest.raises(ValueError, match=expected):
            engine.apply_chat_template(chat)
    else:
        assert engine.apply_chat_template(chat, mood="calm") == expected


def test_truncation_saved_in_the_tokenizer_is_ignored(folder):
    saved = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=saved)
    result = sp.Engine(folder, device="cpu").generate("x" * 20, greedy(0))
    assert result["meta_info"]["prompt_tokens"] == 21


def test_a_later_turn_finds_the_prompt_and_the_answer_in_the_cache(tiny, device):
    warm, cold = (sp.Engine(tiny, "float32", device=device, max_total_tokens=256) for _ in range(2))
    (prompt,) = random_prompts(40)
    first = warm.generate(input_ids=prompt, sampling_params=greedy(30))
    turn = {"input_ids": [*prompt, *first["output_ids"], 5], "sampling_params": greedy(10)}
    second = warm.generate(**turn)
    assert [result["meta_info"]["cached_tokens"] for result in (first, second)] == [0, 64]
    assert second["output_ids"] == cold.generate(**turn)["output_ids"]


def test_an_engine_is_rank_0_of_1(engine):
    for ranks in ({"data_parallel_rank": 0}, {"routed_dp_rank": 0, "data_parallel_rank": 1}):
        assert engine.generate("a", greedy(1), **ranks)["meta_info"]["dp_rank"] == 0
    for name in ("routed_dp_rank", "data_parallel_rank"):
        with pytest.raises(ValueError, match=f"{name} must be from 0 to 0, got 1"):
            engine.generate(["a", "b"], **{name: 1})
