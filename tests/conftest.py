import gc
import os
import signal
import sys
from contextlib import contextmanager

import pytest

from tests import triton_interpreter

# These start first, so that no process is left alone with one of them at the end.
LONGEST = "tests/frontend/", "tests/engine/test_compile.py", "tests/docs/", "tests/deploy/", "tests/system/"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernels and the engine on a GPU")


def pytest_configure(config):
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("--gpu") else "1"
    # The tests start hundreds of processes, and without cached bytecode each would compile all our source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Some oracles would otherwise spend minutes compiling themselves.
    if hasattr(config, "workerinput"):  # each of `make test`'s processes has a core, and torch's threads would fight
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs two processes, and gives each group in turn to whichever is free.

    A file is a group, so that its servers and checkpoints are made once. The frontend's files share theirs, and are one
    group. Compiling the kernels takes minutes for each GPU generation and shares nothing, so those tests are in none.
    """
    for item in items:
        if item.path.name != "test_compile.py":
            folder = item.path.parent.name
            item.add_marker(pytest.mark.xdist_group(folder if folder == "frontend" else f"{folder}-{item.path.stem}"))
    items.sort(key=place_in_line)


def place_in_line(item):
    places = (place for place, start in enumerate(LONGEST) if item.nodeid.startswith(start))
    return next(places, len(LONGEST))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk through all of torch and Transformers.


@pytest.fixture
def ctrl_c(monkeypatch):
    """Presses it when the engine has planned its next step but not yet run it, and expects the interrupt."""

    @contextmanager
    def press(engine, times=1):
        def forward(plan):
            monkeypatch.undo()
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
            engine._runner.forward(plan)

        monkeypatch.setattr(engine._runner, "forward", forward)
        with pytest.raises(KeyboardInterrupt):
            yield

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    yield press
    signal.signal(signal.SIGINT, usual)


@pytest.fixture(scope="session", autouse=True)
def adjusted_interpreter(request):
    interpreter = sys.modules.get("triton.runtime.interpreter")  # It is there if a collected test has a kernel.
    if interpreter and not request.config.getoption("--gpu"):
        triton_interpreter.adjust(interpreter)
