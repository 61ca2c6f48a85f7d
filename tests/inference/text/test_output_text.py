import itertools

import pytest
import tokenizers
from hypothesis import example, given, settings, strategies as st

import sgl_prebuilt as sp
from sgl_prebuilt.inference.requests.output_text import OutputText
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from sgl_prebuilt.inference.text.tokenizer import Tokenizer
from support.checkpoints import EOS, greedy, save_fallback_tokenizer

ALPHABET = "ab é鬱🌊\n\N{REPLACEMENT CHARACTER}"
BROKEN = "\N{REPLACEMENT CHARACTER}"
#: The end of one 鬱 and the start of the next, so that a run of them never ends on a whole one.
STRADDLE = b"\xb1\xe9\xac"


class Spelling:
    """A tokenizer, the library's own reading of its file, and the bytes of its plain tokens."""

    def __init__(self, folder, kind):
        if kind == "fallback":
            save_fallback_tokenizer(folder)
            self.pieces = [*(bytes([b]) for b in range(256)), None, None, None]
            self.pieces += [b" ", b"a", b"b", b" a"]
        else:
            self.pieces = [*(bytes([b]) for b in range(256)), None, None, STRADDLE, b"ab\xf0"]
            printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
            shifted = itertools.count(256)
            letters = [chr(b if b in printable else next(shifted)) for b in range(256)]
            specials = iter(["<s>", "</s>"])
            names = [
                "".join(letters[b] for b in piece) if piece else next(specials)
                for piece in self.pieces
            ]
            model = tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [])
            tokenizer = tokenizers.Tokenizer(model)
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = tokenizers.decoders.ByteLevel()
            tokenizer.add_special_tokens(["<s>", "</s>"])
            tokenizer.save(str(folder / "tokenizer.json"))
        self.kind, self.ours = kind, Tokenizer(folder)
        self.library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(self, text):
        return self.library.encode(text).ids

    def stream(self, prompt, tokens, **params):
        output, shown = OutputText(self.ours, prompt, SamplingParams(**params)), ""
        for token in tokens:
            output.push(token)
            assert output.settled.startswith(shown)
            shown = output.settled
            if output.matched_stop:
                break
        output.finish()
        assert output.settled.startswith(shown)
        return output.settled


@pytest.fixture(scope="module", params=["byte-level", "fallback"])
def spelling(request, tmp_path_factory):
    return Spelling(tmp_path_factory.mktemp("tokenizer"), request.param)


@given(st.text(ALPHABET), st.text(ALPHABET), st.booleans())
@example("a鬱鬱", "鬱a", True)
@example("a" + BROKEN, BROKEN * 20 + "鬱", True)
@settings(max_examples=300)
def test_the_pieces_add_up_to_the_decoded_whole(spelling, prompt, output, skip):
    prompt, output = (spelling.encode(text.replace("\n", "</s>")) for text in (prompt, output))
    prompt = prompt or [EOS]
    before, whole = (spelling.library.decode(ids, skip) for ids in (prompt, prompt + output))
    assert before + spelling.stream(prompt, output, skip_special_tokens=skip) == whole


@given(st.text(ALPHABET), st.sampled_from("é鬱🌊"), st.text(ALPHABET), st.data())
def test_a_character_that_the_prompt_began_is_in_the_output(spelling, head, split, tail, data):
    cut = len(spelling.encode("a" + head)) + data.draw(st.integers(1, len(split.encode()) - 1))
    ids = spelling.encode("a" + head + split + tail)
    assert spelling.stream(ids[:cut], ids[cut:]) == split + tail
    assert spelling.stream(ids[:cut], spelling.encode("b" + tail)) == "b" + tail


@given(st.data())
@settings(max_examples=300)
def test_any_ids_give_their_bytes_and_a_bad_byte_spoils_no_neighbour(spelling, data):
    characters = st.sampled_from([list(character.encode()) for character in ALPHABET])
    any_id = st.sampled_from([0xFF, 0xE9, 0xAC, 0xB1, 0xF0, *range(256, 270)]).map(lambda i: [i])
    ids = list(itertools.chain(*data.draw(st.lists(characters | any_id, max_size=30))))
    pieces = (spelling.pieces[i] or b"" for i in ids if i < len(spelling.pieces))
    expected = b"".join(pieces).decode(errors="replace")
    assert spelling.stream([ord("a")], ids) == expected
    # With byte fallback, the library gives up a whole run of bytes for one bad one.
    assert spelling.kind == "fallback" or expected == spelling.library.decode(ids)


@pytest.mark.parametrize("run", [[0xFF], [0xE9], [EOS], [258], [999], list(BROKEN.encode())])
def test_each_token_is_decoded_a_bounded_number_of_times(spelling, run):
    decoded = []

    class Counting:
        def decode_chain(self, tokens):
            decoded.append(len(tokens))
            return [original.decode(tokens)]

    inner = spelling.ours._tokenizer
    original = spelling.library.decoder
    inner.decoder = tokenizers.decoders.Decoder.custom(Counting())
    try:
        spelling.stream([ord("a")], [0xE9, 0xAC, *run * 500, ord("a")])
    finally:
        inner.decoder = original
    assert 0 < sum(decoded) < 40 * 500 * len(run)


stops = st.lists(st.text("ab é🌊<s>", min_size=1, max_size=3) | st.just("</s>"), max_size=2)


@given(st.lists(st.sampled_from([*"ab é🌊", "</s>"])), stops, st.booleans(), st.booleans())
@example(["a", "</s>", "b"], ["</s>"], True, False)
@example(["a", "</s>", "b"], ["ab"], True, False)
@settings(max_examples=300)
def test_text_ends_at_the_first_stop_even_in_a_hidden_token(spelling, parts, stops, skip, keep):
    seen, shown = "", []
    for part in parts:
        seen += part
        shown += ["" if skip and part == "</s>" else character for character in part]
        if found := [(seen.index(stop), len(stop)) for stop in stops if stop in seen]:
            start, length = min(found)
            del shown[start + length * keep :]
            break
    ids = [token for part in parts for token in spelling.encode(part)]
    params = {"stop": tuple(stops), "skip_special_tokens": skip, "no_stop_trim": keep}
    assert spelling.stream(spelling.encode("né"), ids, **params) == "".join(shown)


def test_an_engine_stops_at_a_special_token_given_as_text(folder, engine):
    free = engine.generate("hello", greedy(30))["output_ids"]
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    turn = next(token for token in free[3:] if token < 256 and token not in free[:3])
    stop = library.id_to_token(turn)
    library.add_special_tokens([stop])
    library.save(str(folder / "tokenizer.json"))
    prompt = engine._intake.encode("hello")
    stream = sp.Engine(folder, device="cpu").generate(
        None, greedy(30, stop=stop), prompt, stream=True
    )
    *_, last = stream
    assert last["output_ids"] == free[: free.index(turn) + 1]
    assert last["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}


def test_sentencepiece_keeps_the_space_before_each_word(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    output = OutputText(Tokenizer(tmp_path), [0], SamplingParams())
    output.push(1)
    output.push(0)
    assert output.settled == " b a"
