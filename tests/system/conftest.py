import pytest

from tests.checkpoints import tiny_checkpoint
from tests.servers import byte_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """For the fake engine. Its path has a space and an accent, as people's folders do."""
    return byte_model(tmp_path_factory.mktemp("fake") / "mon modèle")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """For the real engine."""
    return byte_model(tiny_checkpoint(tmp_path_factory.mktemp("tiny") / "mon modèle"))
