"""Ctrl-C at any line of a call leaves the engine, and everyone else's requests, right."""

import random
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest

import sgl_prebuilt as sp
from sgl_prebuilt import inference
from sgl_prebuilt.inference.requests.output_text import OutputText
from support.checkpoints import greedy, save_byte_tokenizer, save_tiny

PACKAGE = str(Path(inference.__file__).parent)


class Interrupter:
    """Lists the engine's lines that run, and raises in place of the one at index `at`."""

    def __init__(self, at=None):
        self.at, self.lines = at, []

    def __enter__(self):
        self._previous = sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(self._previous)

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            if len(self.lines) == self.at:
                raise KeyboardInterrupt
            self.lines.append((frame.f_code, frame.f_lasti))
        return self._trace


def outcome(result):
    return result["output_ids"], result["text"], result["meta_info"]["finish_reason"]


class Scene:
    """A stream is under way while a batch shares its prefix, is chunked and is preempted."""

    def __init__(self, folder, seed, *, stream_stops=False):
        self.folder, self.random = folder, random.Random(seed)
        prefix = self.random.choices(range(256), k=4)
        self.prompts = [prefix + self.random.choices(range(256), k=n) for n in (1, 4, 2)]
        self.params = [greedy(5, stop=["never"]), greedy(3), greedy(3, stop=["no"])]
        alone = self.engine()
        if stream_stops:  # in one of the batch's steps
            start = alone.generate(None, greedy(3), self.prompts[0])["text"]
            self.params[0] = greedy(5, stop=start[-2:])
        self.expected = [
            outcome(alone.generate(None, params, prompt))
            for prompt, params in zip(self.prompts, self.params, strict=True)
        ]

    def engine(self):
        options = {"page_size": 2, "max_total_tokens": 16, "chunked_prefill_size": 5}
        return sp.Engine(self.folder, device="cpu", max_running_requests=3, **options)

    def play(self, stream, at=None):
        engine = self.engine()
        bystander = engine.generate(None, self.params[0], self.prompts[0], stream=True)
        chunks, interrupted = [next(bystander)], False
        try:
            with Interrupter(at) as interrupter:
                list(engine.generate(None, self.params[1:], self.prompts[1:], stream=stream))
        except KeyboardInterrupt:
            interrupted = True
        assert interrupted == (at is not None)

        def carry_on():
            chunks.extend(bystander)
            again.extend(engine.generate(None, self.params, self.prompts))

        again, thread = [], threading.Thread(target=carry_on, daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive(), "the lock is still held"
        assert outcome(chunks[-1]) == self.expected[0]
        assert all(chunks[-1]["text"].startswith(chunk["text"]) for chunk in chunks)
        assert list(map(outcome, again)) == self.expected
        assert engine._core.pages_in_use == 0
        return interrupter.lines


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return save_byte_tokenizer(save_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=1))


@pytest.mark.parametrize("stream", [False, True])
def test_an_interrupt_at_each_line(one_layer, stream):
    scene, visits = Scene(one_layer, seed=int(stream), stream_stops=stream), defaultdict(list)
    for index, (code, offset) in enumerate(scene.play(stream)):
        if not stream or code.co_filename.endswith(("engine.py", "request.py", "output_text.py")):
            visits[code, offset].append(index)
    names = {code.co_name for code, _ in visits}
    assert scene.expected[0][2]["type"] == ("stop" if stream else "length")
    assert stream or {"_admit", "_decode_step", "_preempt_newest", "release", "push"} <= names
    for indices in visits.values():
        scene.play(stream, scene.random.choice(indices))


def test_an_interrupt_while_the_last_one_is_being_repaired(one_layer, monkeypatch):
    scene, at = Scene(one_layer, seed=2), 0
    engine = scene.engine()
    stream = engine.generate(None, scene.params[0], scene.prompts[0], stream=True)
    next(stream), next(stream)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(OutputText, "push", lambda *_: 1 / 0)
        engine.generate("a", greedy(4))
    while True:
        try:
            with Interrupter(at := at + 1):
                engine._core.repair()
            break
        except KeyboardInterrupt:
            continue
    assert at > 50 and outcome(list(stream)[-1]) == scene.expected[0]


def test_the_finish_reason_comes_after_the_last_text(engine, monkeypatch):
    requests, seen = [], []
    make, finish = engine._intake.make_request, OutputText.finish
    monkeypatch.setattr(
        engine._intake, "make_request", lambda c: requests.append(make(c)) or requests[-1]
    )
    monkeypatch.setattr(
        OutputText, "finish", lambda text: seen.append(requests[0].finish_reason) or finish(text)
    )
    engine.generate("a", greedy(2))
    assert seen == [None]
