import gc
import json
import shutil
from dataclasses import replace
from functools import cache

import pytest

from tests.checkpoints import tiny_checkpoint


def pytest_generate_tests(metafunc):
    if "half" in metafunc.fixturenames:  # Triton's interpreter gets bfloat16 wrong
        metafunc.parametrize("half", ["bfloat16" if metafunc.config.getoption("--gpu") else "float16"])


@pytest.fixture(scope="session")
def device(request):
    return "cuda" if request.config.getoption("--gpu") else "cpu"


@pytest.fixture
def gpu_only(device):
    if device != "cuda":
        pytest.skip("needs a GPU: make test-gpu")


@pytest.fixture
def memory_returned():
    import torch

    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return cache(lambda family="llama": tiny_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a tiny checkpoint with other values in its config.json. `...` removes a key."""

    def edit(family="llama", **changes):
        folder = shutil.copytree(tiny(family), tmp_path / "a módel", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != ...}))
        return folder

    return edit


@pytest.fixture(scope="session")
def load(device):
    from paged_inference_engine import Engine, EngineConfig

    defaults = {"device": device, "dtype": "float32", "block_size": 16, "num_blocks": 128, "warmup": False}

    def load_engine(folder, adapters=None, draft=None, **settings):
        return Engine.load(folder, EngineConfig(**defaults | settings), adapters, draft)

    return load_engine


@pytest.fixture
def load_with(load, monkeypatch):
    """Loads a folder with other layers than its family gives it."""
    from paged_inference_engine import engine as engine_module
    from paged_inference_engine.families import read_spec

    def load_changed(folder, layers, ignored=(), **settings):
        spec = read_spec(folder)
        spec = replace(spec, layers=tuple(layers), ignored=(*spec.ignored, *ignored))
        with monkeypatch.context() as patch:
            patch.setattr(engine_module, "read_spec", lambda _: spec)
            return load(folder, **settings)

    return load_changed
