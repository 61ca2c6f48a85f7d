import pytest

import sgl_prebuilt as sp
from support.checkpoints import save_byte_tokenizer, save_tiny
from support.server import Server

#: Holds four of test_clients' conversations, and not all eight.
CACHE_TOKENS = 1792


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("served"), max_position_embeddings=100_000)
    return save_byte_tokenizer(folder)


@pytest.fixture(scope="module")
def engine(model):
    return sp.Engine(model, device="cpu")


@pytest.fixture(scope="session")
def server(model):
    """Two workers on the CPU. Tests must leave it as they found it."""
    flags = ["--device", "cpu", "--dp-size", 2, "--max-total-tokens", CACHE_TOKENS]
    limits = ["--max-body-mib", 1, "--max-batch-size", 8]
    with Server(model, *flags, *limits, "--served-model-name", "tiny") as running:
        yield running
