import sys

import pytest
import transformers

from benchmarks.engine import versus_engines
from benchmarks.engine.contenders import OURS, Setup
from sgl_prebuilt.bench.shapes import shape
from sgl_prebuilt.inference.checkpoint.config import read_config


def test_our_engine_is_timed_in_a_process_of_its_own_and_a_failed_peer_is_named(monkeypatch):
    tiny = shape("qwen2", 32, 32, 1, (2, 1, 16), vocab_size=10_000)
    monkeypatch.setitem(versus_engines.MODELS, "tiny", (tiny, [(2, 5)]))
    results = []
    pythons = {OURS: sys.executable, "SGLang": "false"}
    assert versus_engines.compare(pythons, ["tiny"], results).keys() == {OURS}
    (result,) = results
    assert (result["model"], result["batch"], result["prompt"]) == ("tiny", 2, 5)
    assert result["tokens_per_s"].keys() == result["first_token_ms"].keys() == {OURS}
    assert result["absent"] == ["SGLang"]


def test_a_failure_of_our_engine_ends_the_run():
    with pytest.raises((EOFError, ConnectionError)):
        versus_engines.compare({OURS: "false"}, ["Qwen3-0.6B"], [])


@pytest.mark.parametrize("model", versus_engines.MODELS)
def test_the_peers_read_the_same_model_from_a_config(model, tmp_path):
    Setup(versus_engines.MODELS[model][0], False, 1, 0).save(tmp_path)
    ours, theirs = read_config(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    assert getattr(transformers, theirs.architectures[0]).config_class is type(theirs)
    kinds = getattr(theirs, "layer_types", ["full_attention"] * theirs.num_hidden_layers)
    windows = [theirs.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    assert list(ours.windows) == windows
    assert (ours.moe and ours.moe.top_k) == getattr(theirs, "num_experts_per_tok", None)


def test_the_peer_is_the_best_in_each_figure():
    result = versus_engines.side_by_side({OURS: (9, 1.0), "a": (5, 3.0), "b": (4, 2.0)})
    assert (result["tokens_per_s"]["peer"], result["first_token_ms"]["peer"]) == (5, 2.0)
