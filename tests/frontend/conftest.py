import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.frontend.clients import KEY, Clients
from tests.frontend.grammar_families import FAMILIES, Family
from tests.frontend.scripted import scripted_checkpoint
from tests.servers import byte_model, serve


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


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return {name: Family(tmp_path_factory.mktemp(name), *parts) for name, parts in FAMILIES.items()}


@pytest.fixture(params=FAMILIES)
def family(request, families):
    return families[request.param]


@pytest.fixture(scope="module")
def page_server(tmp_path_factory):
    model = byte_model(tmp_path_factory.mktemp("model"))
    pace = {"FAKE_STEP_SECONDS": "0.01", "FAKE_LOAD_SECONDS": "2"}
    with serve(model, "--api-key", KEY, fake=True, env=pace) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("google-chrome") or shutil.which("chromium")
    assert program, "no Chromium on PATH: run .ci/install-tools"
    expect.set_options(timeout=30_000)  # The limit only ends a failing test, and other tests share the machine.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, page_server):
    """Signed in by keyboard alone, and set to greedy sampling."""
    page = browser.new_page()
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(page_server.url)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(page.get_by_label("Message")).to_be_focused()
    page.get_by_label("Temperature").fill("0")
    yield page
    page.close()
    assert not errors and all(url.startswith(page_server.url) for url in urls)
