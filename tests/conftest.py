import os


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernels and the engine on a GPU")


def pytest_configure(config):
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("--gpu") else "1"
