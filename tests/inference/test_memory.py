"""What does not fit is refused by name, and what is shut down is freed."""

import gc
import pickle
import subprocess
import sys
import tracemalloc
import weakref

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from support.checkpoints import edit_json, greedy

UNDER_A_LIMIT = """
import resource, sys, sgl_prebuilt.inference.engine
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
try:
    sgl_prebuilt.Engine(sys.argv[1], device="cpu", max_total_tokens=2**21)
except sgl_prebuilt.Error as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"max_total_tokens": 10**12}, "KV cache of 1000000000000 tokens .* lower max_total"),
        ({}, {"page_size": 10**30}, "KV cache"),
        ({}, {"max_total_tokens": 64, "max_running_requests": 10**13}, "lower max_running"),
        ({"intermediate_size": 2**30, "num_hidden_layers": 99}, {}, "the model's weights"),
    ],
)
def test_what_does_not_fit_is_named(folder, device, config, options, message):
    edit_json(folder / "config.json", **config)
    with pytest.raises(sp.Error, match=f"not enough .*{message}") as caught:
        sp.Engine(folder, device=device, **options)
    assert isinstance(caught.value, torch.OutOfMemoryError)


def test_an_allocation_that_the_system_refuses_is_named(tiny):
    result = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT, tiny], capture_output=True)
    assert b"not enough RAM for a KV cache of 2097152 tokens" in result.stdout, result.stderr


@pytest.mark.gpu
def test_a_cache_that_fits_the_gpu_but_not_its_free_memory(tiny):
    taken = torch.empty(2**31, dtype=torch.uint8, device="cuda")
    tokens = (torch.cuda.mem_get_info()[1] - len(taken) // 2) // 512
    with pytest.raises(sp.Error, match=r"not enough memory on cuda:0 for a KV cache .*GiB\); "):
        sp.Engine(tiny, "float32", max_total_tokens=tokens)


def test_shutdown_frees_everything_even_with_a_stream_open(tiny, device):
    engine = sp.Engine(tiny, device=device, max_total_tokens=256)
    stream = engine.generate("a", greedy(50), stream=True)
    for _ in range(5):
        next(stream)
    runner = engine._core._runner
    held = [weakref.ref(t) for t in (runner._model.embedding, runner._kv_cache[0][0])]
    del runner
    gc.disable()
    try:
        engine.shutdown()
        assert [ref() for ref in held] == [None, None]
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="shut down"):
        list(stream)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"stop_token_ids": list(range(10**6))}, "1000000 ids, and the limit is 4096"),
        ({"stop": ["a"] * 10**6}, "1000000 strings, and the limit is 1024"),
        ({"stop": "a" * 10**6}, "1000000 characters, and the limit is 1024"),
        ({"top_k": [1] * 10**6}, "top_k must be"),
        ({"logit_bias": dict.fromkeys(range(10**5), 1)}, "logit_bias"),
    ],
)
def test_huge_sampling_params_get_a_short_refusal(engine, params, message):
    with pytest.raises(ValueError, match=message) as caught:
        engine.generate("a", {**params, "max_new_tokens": 0})
    assert len(str(caught.value)) < 200


def test_a_batch_shares_its_stop_token_ids(engine):
    params = [greedy(0, stop_token_ids=list(range(4096)), sampling_seed=i) for i in range(100)]
    tracemalloc.start()
    try:
        engine.generate(["a"] * 100, params)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * sys.getsizeof(frozenset(range(4096)))
    first, second = (pickle.loads(pickle.dumps(SamplingParams.parse(p))) for p in params[:2])
    assert first.stop_token_ids is second.stop_token_ids and second.sampling_seed == 1
