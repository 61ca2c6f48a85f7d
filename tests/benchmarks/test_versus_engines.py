import sys

from benchmarks.engine import versus_engines
from benchmarks.engine.contenders import OURS
from sgl_prebuilt.bench.shapes import shape


def test_our_engine_is_timed_in_a_process_of_its_own(monkeypatch):
    tiny = shape("qwen2", 32, 32, 1, (2, 1, 16), vocab_size=10_000)
    monkeypatch.setitem(versus_engines.MODELS, "tiny", (tiny, [(2, 5)]))
    results = []
    assert versus_engines.compare({OURS: sys.executable}, ["tiny"], results).keys() == {OURS}
    (result,) = results
    assert (result["model"], result["batch"], result["prompt"]) == ("tiny", 2, 5)
    assert result["tokens_per_s"].keys() == result["first_token_ms"].keys() == {OURS}


def test_the_peer_is_the_best_in_each_figure():
    class Answering:
        def __init__(self, *answer):
            self.send, self.recv = lambda case: None, lambda: answer

    sides = {OURS: Answering(9, 1.0), "a": Answering(5, 3.0), "b": Answering(4, 2.0)}
    result = versus_engines.measure(sides, 1, 128)
    assert (result["tokens_per_s"]["peer"], result["first_token_ms"]["peer"]) == (5, 2.0)
