import pytest

from tests.frontend.clients import KEY, Clients
from tests.frontend.scripted import scripted_checkpoint
from tests.servers import serve


@pytest.fixture(scope="session")
def smol():
    """A real model, for what needs real likelihoods."""
    flags = "--served-model-name", "org/smol", "--dtype", "float32", "--max-model-len", 2048, "--num-blocks", 256
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", *flags, "--api-key", KEY) as server:
        yield Clients(server)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A model that says what the test needs it to. Its KV pool is half its context."""
    folder = scripted_checkpoint(tmp_path_factory.mktemp("scripted"))
    flags = "--served-model-name", "scripted", "--num-blocks", 1024, "--allowed-origins", "http://localhost:3000"
    with serve(folder, *flags, "--api-key", KEY) as server:
        yield Clients(server)
