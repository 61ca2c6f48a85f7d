import pytest

from sgl_prebuilt.cli import main
from support.checkpoints import greedy


@pytest.fixture
def generate(tiny, capsys):
    def run(*options, status=0):
        fixed = ["--model", str(tiny), "--device", "cpu", "--max-new-tokens", "12", "--ignore-eos"]
        assert main(["generate", *fixed, *map(str, options)]) == status
        return capsys.readouterr()

    return run


def test_text_on_stdout_and_rates_on_stderr(generate, engine):
    chat = [{"role": "system", "content": "be {{ brief }}"}, {"role": "user", "content": "hi"}]
    out, err = generate("--system", "be {{ brief }}", "--prompt", "hi")
    assert out == engine.generate(engine.apply_chat_template(chat), greedy(12))["text"] + "\n"
    assert "CPU reference path in float32" in err and "12 new tokens" in err and "tok/s" in err
    assert (
        generate("--raw", "--prompt", "hi").out == engine.generate("hi", greedy(12))["text"] + "\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_prompt_files_as_editors_save_them(generate, tmp_path, encoding, newline):
    (tmp_path / "prompt").write_bytes(f"café{newline}two{newline}".encode(encoding))
    assert (
        generate("--prompt-file", tmp_path / "prompt").out == generate("--prompt", "café\ntwo").out
    )


@pytest.mark.parametrize(
    ("text", "encoding"), [("café", "utf-16"), ("tea", "utf-16-le"), ("café", "cp1252")]
)
def test_a_prompt_file_in_another_encoding_is_refused(generate, tmp_path, encoding, text):
    (tmp_path / "prompt").write_bytes(text.encode(encoding))
    assert "save it as UTF-8" in generate("--prompt-file", tmp_path / "prompt", status=1).err


def test_sampling_flags_that_greedy_decoding_ignores_are_named(generate):
    assert "do nothing without --temperature" in generate("--prompt", "a", "--top-k", 5).err
    assert "do nothing" not in generate("--prompt", "a", "--top-k", 5, "--temperature", 1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt-file", "/no/such/file"], "cannot read the prompt file /no/such/file"),
        (["--prompt", "hi", "--top-p", "2"], "top_p must be a number from 0 to 1"),
        (["--prompt", "hi", "--stop", "x" * 1025], "1025 characters, and the limit is 1024"),
        (["--prompt", "hi", "--dtype", "int4"], "dtype must be"),
        (["--prompt", "x" * 600], "the request is too long"),
        (["--prompt", "hi", "--model", "/no/such/model"], "/no/such/model is not a folder"),
    ],
)
def test_errors_are_one_clear_line(generate, options, message):
    out, err = generate(*options, status=1)
    assert out == "" and message in err.splitlines()[-1] and "Traceback" not in err
