"""The page at /, in a headless browser, against a real server."""

import json
import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.fake_engine.fake_engine import expected_text
from tests.servers import byte_model, serve

pytestmark = pytest.mark.tools
expect.set_options(timeout=30_000)

KEY = "sesame"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = byte_model(tmp_path_factory.mktemp("model"))
    with serve(model, "--api-key", KEY, fake=True, env={"FAKE_STEP_SECONDS": "0.01"}) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("google-chrome") or shutil.which("chromium")
    assert program, "no Chromium on PATH: run .ci/install-tools"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, server):
    """Signed in by keyboard alone, and set to greedy sampling."""
    page = browser.new_page()
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(page.get_by_label("Message")).to_be_focused()
    page.get_by_label("Temperature").fill("0")
    yield page
    page.close()
    assert not errors and all(url.startswith(server.url) for url in urls)


def ask(page, text, max_tokens=""):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    reply = page.locator(".assistant").last
    return reply.locator(".text"), reply.locator(".note")


def test_a_conversation_remembers_until_a_new_chat(page):
    first = expected_text("one", 20)
    for prompt, seen in ("one", "one"), ("two", f"one{first}two"):
        text, note = ask(page, prompt, 20)
        expect(note).to_have_text(re.compile(r"first token in \d+ ms · 20 tokens · [\d.]+ tokens/s"))
        expect(text).to_have_text(expected_text(seen, 20))
    page.get_by_role("button", name="New chat").press("Enter")
    expect(ask(page, "two", 20)[0]).to_have_text(expected_text("two", 20))


def test_escape_stops_the_reply_on_the_server_too(page, server):
    text, note = ask(page, "go on and on")
    expect(page.locator("figure", has_text="Running").locator("b")).to_have_text("1")
    expect(page.locator("figure", has_text="Tokens/s").locator("b")).to_have_text(re.compile("^[1-9]"))
    page.keyboard.press("Escape")
    expect(note).to_contain_text("stopped")
    server.wait_idle()
    assert 'outcome="cancelled"} 1' in server.get("/metrics").text and text.text_content()


def test_a_reply_carries_on_when_its_worker_is_killed(page):
    workers = page.locator("#workers")
    expect(workers).to_contain_text("pid")
    pid = int(re.search(r"pid (\d+)", workers.text_content())[1])
    text, _ = ask(page, "survive", 400)
    expect(text).not_to_be_empty()
    os.kill(pid, signal.SIGKILL)
    expect(text).to_have_text(expected_text("survive", 400))
    expect(page.locator("#health")).to_have_text("1 ready · 1 resumed")
    expect(workers).not_to_contain_text(f"pid {pid} ")


def test_a_draining_worker_has_no_pid_to_show(page, server):
    metrics = server.metrics()
    metrics["workers"][0] |= {"state": "draining", "pid": None}
    page.route("**/metrics", lambda route: route.fulfill(json=metrics))
    expect(page.locator("#workers .detail")).to_have_text("handing over its requests")


def test_errors_are_shown_and_lose_nothing(page):
    expect(ask(page, "x" * 5000)[1]).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message")).to_have_value("x" * 5000)
    page.evaluate("sessionStorage.clear()")
    page.reload()
    page.locator("#key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")


def test_markup_stays_text(page):
    markup = "<img src=x onerror=alert(1)> <b>größe</b>"
    events = [{"choices": [{"delta": {"content": markup}}]}, {"error": {"message": markup}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    text, note = ask(page, markup)
    expect(text).to_have_text(markup)
    expect(note).to_contain_text(markup)
    expect(page.locator("#log img, #log b")).to_have_count(0)


def test_it_fits_a_phone_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 340, "height": 640})
    expect(ask(page, "w" * 300, 100)[1]).to_contain_text("tokens/s")
    assert page.evaluate("[document.documentElement, log].every((box) => box.scrollWidth <= 340)")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")
