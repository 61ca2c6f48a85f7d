import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from sgl_prebuilt.inference.output_text import OutputText
from sgl_prebuilt.inference.sampling_params import SamplingParams
from sgl_prebuilt.inference.tokenizer import Tokenizer

ALPHABET = "ab é🌊\n"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@given(st.text(ALPHABET), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=2))
def test_the_stream_only_grows_and_ends_at_the_first_stop(tokenizer, text, stops):
    output, shown = (
        OutputText(tokenizer, tokenizer.encode("né"), SamplingParams(stop=tuple(stops))),
        "",
    )
    for token in tokenizer.encode(text, add_special_tokens=False):
        output.push(token)
        assert output.settled.startswith(shown)
        shown = output.settled
        if output.matched_stop:
            break
    output.finish()
    ends = (end for end in range(len(text) + 1) if any(text[:end].endswith(stop) for stop in stops))
    seen = text[: next(ends, len(text))]
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=len(seen))]
    assert output.settled == expected and expected.startswith(shown)


def test_sentencepiece_keeps_the_space_before_each_word(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    output = OutputText(Tokenizer(tmp_path), [0], SamplingParams())
    output.push(1)
    output.push(0)
    assert output.settled == " b a"
