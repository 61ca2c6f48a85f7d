"""A remembered digest of torch or Triton is used only while their files are as installed."""

import base64
import hashlib
import os
import sys
from types import SimpleNamespace

import pytest

from sgl_prebuilt.compilers.inductor import hashing


@pytest.fixture
def key_now(tmp_path, monkeypatch):
    def key():
        request = hashing._request.__wrapped__("toy")
        return request and request.key

    (module := tmp_path / "toy/__init__.py").parent.mkdir()
    module.write_text("x = 1")
    os.utime(module, (0, 0))
    sha256 = base64.urlsafe_b64encode(hashlib.sha256(b"x = 1").digest()).decode().rstrip("=")
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/RECORD").write_text(
        f"toy/__init__.py,sha256={sha256},5\ntoy/a.pyc,,\n"
    )
    monkeypatch.setitem(sys.modules, "toy", SimpleNamespace(__file__=str(module), __version__="1"))
    return key


def test_a_copy_is_recognised_and_an_edit_of_the_same_size_is_not(key_now, tmp_path):
    module, installed = tmp_path / "toy/__init__.py", key_now()
    module.write_text("x = 1")
    assert key_now() == installed is not None
    module.write_text("x = 2")
    assert key_now() is None
    for file in (module, tmp_path / "toy-1.dist-info/RECORD"):  # as in a reproducible image
        os.utime(file, (0, 0))
    assert key_now() is None
    module.unlink()
    assert key_now() is None
