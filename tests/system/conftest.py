from contextlib import ExitStack

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.servers import byte_model
from tests.system.cluster import Cluster


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """For the fake engine. Its path has a space and an accent, as people's folders do."""
    return byte_model(tmp_path_factory.mktemp("fake") / "mon modèle")


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """Gives the same model with other weights, which write capitals."""
    return byte_model(tmp_path_factory.mktemp("tuned"), alphabet="A")


@pytest.fixture
def cluster(model):
    with ExitStack() as stack:
        yield Cluster(stack, model)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """For the real engine."""
    return byte_model(tiny_checkpoint(tmp_path_factory.mktemp("tiny") / "mon modèle"))
