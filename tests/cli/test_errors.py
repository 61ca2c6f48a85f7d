"""An error is never a traceback, and never as long as its input."""

import subprocess
import sys
from pathlib import Path

import pytest

from sgl_prebuilt.cli import listing, main


@pytest.mark.parametrize(
    ("error", "start", "end"),
    [
        (ValueError("first " + "x" * 10**6 + " last"), "first", "last"),
        (ValueError("first\n" + "x\n" * 10**6 + "last"), "first", "last"),
        (ValueError("\x1b[2J"), r"\x1b", "[2J"),
        (MemoryError(), "out of", "memory"),
        (KeyError("odd"), "KeyError: 'odd'", "where it was raised."),
    ],
)
def test_any_error_is_short_and_keeps_both_ends(monkeypatch, capsys, error, start, end):
    def fail(_):
        raise error

    monkeypatch.setattr(listing, "run", fail)
    assert main(["list"]) == 1
    text = capsys.readouterr().err
    assert text.startswith(f"sgl-prebuilt: error: {start}") and text.endswith(f"{end}\n")
    assert len(text) < 6100


def test_a_long_wrong_argument(capsys):
    with pytest.raises(SystemExit):
        main(["list", "--" + "x" * 10**5])
    assert len(capsys.readouterr().err) < 2000


def test_output_to_a_full_disk():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-E", "-m", "sgl_prebuilt", "list", "--kernel", "kv_store"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.stderr == "sgl-prebuilt: error: [Errno 28] No space left on device\n"
    assert result.returncode == 1
