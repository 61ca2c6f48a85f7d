"""Logits that are NaN or infinite fail their own request, by name, and no other."""

import math
import shutil

import pytest
import safetensors.torch

import sgl_prebuilt as sp
from sgl_prebuilt.cli import main
from support.checkpoints import greedy
from support.server import Server

POISON = 300
GOOD = list(range(40))
OVERFLOW = "NaN or infinite: float16 has probably overflowed; use the dtype bfloat16"


def with_weight(folder, name, index, value):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors[f"{name}.weight"][index] = value
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def poisoned(tiny, tmp_path_factory):
    """One token's embedding is past the range of fp16."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("poisoned") / "model")
    return with_weight(folder, "model.embed_tokens", POISON, 1e5)


def ids(results):
    return [result["output_ids"] for result in results]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_only_its_own_request_fails(poisoned, device, temperature, backend):
    params = greedy(4, temperature=temperature, top_k=3, sampling_seed=1)
    options = {"device": device, "max_total_tokens": 512, "attention_backend": backend}
    engine = sp.Engine(poisoned, "float16", **options)
    # The second shares pages that the first one's prefill fills.
    with pytest.raises(sp.Error, match=f"prompt 0: .*token 1 are {OVERFLOW}") as caught:
        engine.generate(None, params, [[*GOOD, POISON], GOOD, [7]])
    bad, *others = caught.value.results
    assert bad["output_ids"] == [] and bad["meta_info"]["finish_reason"]["type"] == "abort"
    assert list(map(len, ids(others))) == [4, 4]
    assert len(engine.generate(None, params, GOOD)["output_ids"]) == 4
    assert engine._core.pages_in_use == 0
    if device == "cpu":  # on a GPU, another batch may round differently
        clean = sp.Engine(poisoned, "float16", **options)
        assert ids(others) == ids(clean.generate(None, params, [GOOD, [7]]))


def test_a_stream_fails_in_the_middle_of_decoding(folder, device):
    def stream():
        engine = sp.Engine(folder, "float32", device=device, max_total_tokens=512)
        return engine.generate(None, greedy(12), [[1, 2, 3], [9]], stream=True)

    last = {chunk["index"]: chunk["output_ids"] for chunk in stream()}
    tokens, others = last[0], {1, 2, 3, 9, *last[1]}
    at = next(i for i in range(3, 11) if tokens[i] not in {*others, *tokens[:i]})
    with_weight(folder, "model.embed_tokens", tokens[at], math.nan)
    seen = {}
    with pytest.raises(sp.Error, match=f"prompt 0: .*token {at + 2} .*weights are probably"):
        for chunk in stream():
            seen[chunk["index"]] = chunk["output_ids"]
    assert seen == {0: tokens[: at + 1], 1: last[1]}


def test_one_nan_among_the_logits_is_enough_and_the_command_says_so(folder, device, capsys):
    with_weight(folder, "lm_head", 17, math.nan)
    options = ["--model", str(folder), "--device", device, "--dtype", "float16"]
    assert main(["generate", *options, "--prompt", "hi"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and OVERFLOW in err.splitlines()[-1]


def test_a_server_answers_with_the_error_and_goes_on(poisoned, device):
    options = ["--device", device, "--dtype", "float16", "--max-total-tokens", "512"]
    with Server(poisoned, *options) as server:
        body = {"input_ids": [*GOOD, POISON], "sampling_params": greedy(3)}
        assert OVERFLOW in server.post("/generate", body, 500)["error"]["message"]
        assert len(server.post("/generate", body | {"input_ids": GOOD})["output_ids"]) == 3
