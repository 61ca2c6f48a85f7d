import shutil

import pytest

import sgl_prebuilt as sp
from support.checkpoints import save_byte_tokenizer, save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama with a tokenizer. Tests must not change it."""
    return save_byte_tokenizer(save_tiny(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy to edit."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def engine(tiny):
    return sp.Engine(tiny, device="cpu")
