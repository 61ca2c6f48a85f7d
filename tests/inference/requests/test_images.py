import base64
import struct
import weakref
import zlib

import pytest

import sgl_prebuilt as sp
from sgl_prebuilt.inference.requests import images
from support.checkpoints import greedy
from support.smolvlm import encoded, oracle_answer, picture, save_smolvlm


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def seeing(smolvlm):
    return sp.Engine(smolvlm, device="cpu", page_size=2, chunked_prefill_size=7)


def test_answers_equal_transformers_and_one_image_is_never_cached_for_another(smolvlm, seeing):
    answers = []
    for colours in (["red"], ["blue"], ["red"], ["red", "blue"]):
        shown = list(map(picture, colours))
        prompt, expected = oracle_answer(smolvlm, shown, "What?", 12)
        result = seeing.generate(prompt, greedy(12), image_data=list(map(encoded, shown)))
        assert result["output_ids"][: len(expected)] == expected
        answers.append(result)
    red, blue, red_again, _ = answers
    assert red["output_ids"] != blue["output_ids"]
    meta = red_again["meta_info"]
    assert blue["meta_info"]["cached_tokens"] < meta["prompt_tokens"] - 3 < meta["cached_tokens"]


def test_shutdown_frees_the_tower_for_good(smolvlm):
    engine = sp.Engine(smolvlm, device="cpu")
    request = {"prompt": "<image>?", "image_data": encoded(picture("red"))}
    engine.generate(sampling_params=greedy(1), **request)
    weight = weakref.ref(next(engine._intake.tower._model.parameters()))
    engine.shutdown()
    assert weight() is None
    with pytest.raises(RuntimeError, match="shut down"):
        engine.generate(**request)
    assert "tower" not in vars(engine._intake)


def test_the_spellings_of_an_image(seeing):
    text = encoded(picture("green"))
    file = base64.b64decode(text)
    spellings = [
        *(text, file, f"data:image/png;base64,{text}", {"url": f"DATA:image/jpeg;base64,{text}"}),
        base64.urlsafe_b64encode(file).decode().rstrip("="),
        base64.encodebytes(file).decode().replace("\n", "\r\n"),
        *(encoded(picture("green"), kind) for kind in ("BMP", "GIF")),
        encoded(picture("green").convert("RGBA")),
    ]
    results = seeing.generate(["<image>?"] * len(spellings), greedy(6), image_data=spellings)
    assert len({tuple(result["output_ids"]) for result in results}) == 1


def png_that_claims(width, height):
    file = base64.b64decode(encoded(picture("red")))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("image", "complaint"),
    [
        ("https://example.com/cat.png", "URLs and paths are not opened"),
        ("not an image", "is not a PNG, JPEG"),
        (encoded(picture("red"), "TIFF"), "is not a PNG, JPEG"),
        (encoded(picture("red"))[:200], "damaged or truncated"),
        (png_that_claims(8000, 8000), "limit of 40000000 pixels"),
        (png_that_claims(80_000, 80_000), "limit of 40000000 pixels"),
        (bytes(images.MAX_IMAGE_BYTES + 1), "the limit is 16777216"),
        ([encoded(picture("red"))] * 9, "at most 8 images"),
        ([encoded(picture("red"))] * 2, "1 <image> markers for 2 images"),
    ],
    ids=range(9),
)
def test_bad_images(seeing, image, complaint):
    with pytest.raises(ValueError, match=complaint):
        seeing.generate("<image>?", image_data=image)


def test_a_path_is_not_opened(seeing, tmp_path):
    picture("red").save(tmp_path / "cat.png")
    for name in (tmp_path / "cat.png", (tmp_path / "cat.png").as_uri()):
        with pytest.raises(ValueError, match="URLs and paths are not opened"):
            seeing.generate("<image>?", image_data=str(name))


def test_a_text_model_refuses_images(engine):
    with pytest.raises(ValueError, match="this model takes no images"):
        engine.generate("a", image_data=encoded(picture("red")))
