"""The page at /, in a headless browser, against a real server."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.fake_engine.fake_engine import expected_text
from tests.frontend.clients import KEY
from tests.frontend.pages import ask, says, sent_by
from tests.retrievers import fake_model
from tests.servers import Paged, Server, byte_model, free_endpoint, free_port, serve

pytestmark = pytest.mark.tools


def test_a_conversation_remembers_until_a_new_chat(page):
    first = expected_text("one", 20)
    for prompt, seen in ("one", "one"), ("two", f"one{first}two"):
        text, note = ask(page, prompt, 20)
        expect(note).to_have_text(re.compile(r"first token in \d+ ms · 20 tokens · [\d.]+ tokens/s"))
        expect(text).to_have_text(expected_text(seen, 20))
    page.get_by_role("button", name="New chat").press("Enter")
    expect(ask(page, "two", 20)[0]).to_have_text(expected_text("two", 20))


def test_escape_stops_the_reply_on_the_server_too(page, page_server):
    text, note = ask(page, "go on and on")
    expect(page.locator("figure", has_text="Running").locator("b")).to_have_text("1")
    expect(page.locator("figure", has_text="Tokens/s").locator("b")).to_have_text(re.compile("^[1-9]"))
    page.keyboard.press("Escape")
    expect(note).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s\s*stopped"))
    page_server.wait_idle()
    assert page_server.series("paged_requests_total", outcome="cancelled") == [1] and text.text_content()


def test_a_reply_carries_on_when_its_worker_is_killed(page):
    workers = page.locator("#workers")
    expect(workers).to_contain_text("pid")
    pid = int(re.search(r"pid (\d+)", workers.text_content())[1])
    text, note = ask(page, "survive", 400)
    expect(text).not_to_be_empty()
    os.kill(pid, signal.SIGKILL)
    expect(note).to_contain_text("waiting for a worker")
    expect(text).to_have_text(expected_text("survive", 400))
    expect(note).not_to_contain_text("waiting")
    expect(page.locator("#health")).to_have_text("1 ready · 1 resumed")
    expect(workers).not_to_contain_text(f"pid {pid} ")


def test_a_worker_is_shown_with_its_standby(page, page_server):
    metrics = page_server.metrics()
    metrics["workers"][0] |= {"standby_pid": 4242}
    page.route("**/metrics", lambda route: route.fulfill(json=metrics))
    expect(page.locator("#workers .detail")).to_contain_text("standby 4242")


def test_a_draining_worker_has_no_pid_to_show(page, page_server):
    metrics = page_server.metrics()
    metrics["workers"][0] |= {"state": "draining", "pid": None}
    page.route("**/metrics", lambda route: route.fulfill(json=metrics))
    expect(page.locator("#workers .detail")).to_have_text("finishing or handing over its requests")


def test_a_browser_must_ask_before_it_uses_a_cached_file(page_server):
    assert {page_server.get(path).headers["cache-control"] for path in ("/", "/static/log.js")} == {"no-cache"}


def test_errors_are_shown_and_lose_nothing(page):
    expect(ask(page, "x" * 5000)[1]).to_contain_text("This message is too long")
    expect(page.get_by_label("Message")).to_have_value("x" * 5000)
    page.evaluate("sessionStorage.clear()")
    page.reload()
    for key in "wrong", "пароль":
        page.get_by_role("alert").evaluate("(alert) => alert.replaceChildren()")
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("did not accept")


def test_a_server_that_is_down_starting_or_changed(browser, tmp_path):
    model, port, page = byte_model(tmp_path), free_port(), browser.new_page()

    def start(name, **env):
        flags = "--port", port, "--served-model-name", name, "--api-key", KEY
        return Paged("serve", model, *flags, fake=True, env=env)

    with start("first", FAKE_LOAD_SECONDS="600") as first:
        first.wait_for_log("Listening")
        page.goto(f"http://127.0.0.1:{port}")
        page.locator("#key").fill(KEY)
    expect(page.locator("#health")).to_contain_text("not answering")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The server is not answering")
    expect(ask(page, "down")[1]).to_contain_text("The server is not answering")

    with start("second", FAKE_LOAD_SECONDS="600"):
        expect(page.locator("#model")).to_have_text("second")
        expect(page.locator("#workers .state")).to_have_text("loading")
        expect(ask(page, "loading")[1]).to_contain_text("The model is still loading")
    expect(page.locator("#health")).to_contain_text("not answering")
    with start("third") as third:
        third.wait_for_log("Ready at")
        page.get_by_label("Temperature").fill("0")
        expect(ask(page, "up", 10)[0]).to_have_text(expected_text("up", 10))
        expect(page.locator("#model")).to_have_text("third")
        text, note = ask(page, "cut")
        expect(text).not_to_be_empty()
    expect(note).to_contain_text("The connection to the server was lost")
    page.close()


def test_a_full_chat_says_so_and_offers_a_new_one(page):
    expect(ask(page, "short", 3)[1]).to_contain_text("reached the token limit")
    expect(ask(page, "x" * 4070)[1]).to_contain_text("This chat is full")
    expect(ask(page, "more")[1]).to_have_text(re.compile("^This chat is full"))
    page.get_by_role("button", name="Start a new chat").last.click()
    expect(page.locator("#log article")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("more")


def test_what_a_new_chat_would_not_mend_offers_none_and_names_its_cause(page):
    expect(ask(page, "x" * 4090)[1]).to_contain_text("reached the end of the model's context of 4096 tokens")
    for system, message, cause in [
        ("", "x" * 5000, "This message is too long"),
        ("", "x " * 300_000, "This message is too long"),
        ("s" * 5000, "short", "The system prompt is too long"),
        ("s" * 3000, "x" * 3000, "The system prompt and this message together are too long"),
    ]:
        page.get_by_label("System prompt").fill(system)
        expect(ask(page, message)[1]).to_contain_text(cause)
    expect(page.get_by_role("button", name="Start a new chat")).to_have_count(0)


def test_the_servers_limit_on_a_reply_is_not_a_full_chat(browser, tmp_path):
    flags = "--override-generation-config", '{"max_new_tokens": 12}'
    with serve(byte_model(tmp_path), *flags, fake=True) as server, browser.new_page() as page:
        page.goto(server.url)
        for max_tokens in "", 100:
            expect(ask(page, "go on", max_tokens)[1]).to_contain_text("the server's limit of 12 tokens for a reply")
        expect(page.get_by_role("button", name="Start a new chat")).to_have_count(0)


def test_an_empty_reply_is_explained(page):
    cut_short = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": {"completion_tokens": 5}}
    for delta, last, explanation in [
        ({"content": ""}, "", "The model ended its reply without any text"),
        ({"content": "\n"}, "", "The model ended its reply without any text"),
        ({"reasoning_content": "Hm."}, "", "The model thought, but wrote no answer"),
        ({"reasoning_content": "Hm."}, f"data: {json.dumps(cut_short)}\n\n", "while the model was still thinking"),
    ]:
        says(page, delta, then=f"{last}data: [DONE]\n\n")
        expect(ask(page, "Well?", 5)[1]).to_contain_text(explanation)
        expect(page.get_by_label("Message")).to_have_value("Well?")


def test_a_reply_is_copied_as_the_model_wrote_it(page):
    source = "# Größe\n\n**x**2\n\n\tindented"
    says(page, {"reasoning_content": "Hm."}, {"content": source})
    ask(page, "Write")
    page.get_by_role("button", name="Copy").click()
    page.get_by_label("Message").press("ControlOrMeta+V")
    expect(page.get_by_label("Message")).to_have_value(source)


def test_a_worker_that_cannot_be_used_is_not_said_to_be_loading(browser, tmp_path):
    ours, theirs, endpoint = byte_model(tmp_path / "ours"), byte_model(tmp_path / "theirs"), free_endpoint()
    (theirs / "config.json").write_text('{"model_type": "mistral"}')
    with Server("frontend", ours, "--workers", endpoint) as frontend, browser.new_page() as page:
        frontend.wait_for_log("Listening")
        page.goto(frontend.url)
        expect(page.locator("#workers .state")).to_have_text("down")
        with Paged("worker", theirs, "--bind", endpoint, fake=True):
            expect(page.locator("#workers .detail")).to_contain_text("model_type")
            expect(ask(page, "Hi")[1]).to_contain_text(re.compile("^No worker is ready: .*model_type"))


def test_a_double_click_is_one_action(page):
    page.get_by_label("Message").fill("go on")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    expect(page.locator(".assistant .note")).to_have_text(re.compile(r"\d\d tokens"))
    page.get_by_label("Message").fill("a draft")
    page.get_by_role("button", name="Stop").dblclick(delay=50)
    expect(page.locator(".assistant .note")).to_contain_text("stopped")
    expect(page.get_by_label("Message")).to_have_value("a draft")


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(page):
    page.get_by_label("System prompt").fill("Be brief.")
    text, _ = ask(page, "one")
    expect(text).not_to_be_empty()
    page.get_by_label("Message").fill("two")
    page.reload()
    expect(page.locator(".assistant .note")).to_contain_text("stopped")
    said, sent = text.text_content(), sent_by(page, page.get_by_role("button", name="Send").click)
    assert [message["content"] for message in sent["messages"]] == ["Be brief.", "one", said, "two"]
    assert said and float(sent["temperature"]) == 0


def test_numbers_arrive_as_they_were_typed(page):
    seed = 2**63 - 3  # as a double it would be out of range
    page.get_by_label("Temperature").fill("0,7")
    page.get_by_label("Seed").fill(str(seed))
    assert float(sent_by(page, lambda: ask(page, "noisy", 20))["temperature"]) == 0.7
    expect(page.locator(".assistant .text")).to_have_text(expected_text("noisy", 20, seed))
    ask(page, "never sent", "1,000")
    expect(page.get_by_label("Max tokens")).to_be_focused()
    expect(page.locator(".assistant")).to_have_count(1)


def test_an_input_method_keeps_its_escape(page):
    _, note = ask(page, "go on", 150)
    page.get_by_label("Message").dispatch_event("keydown", {"key": "Escape", "isComposing": True})
    expect(note).to_contain_text("reached the token limit")


def test_resizing_follows_the_end_only_for_a_reader_who_is_there(page):
    def after_resizing(height):
        page.set_viewport_size({"width": 900, "height": height})
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return page.evaluate("[log.scrollTop, log.scrollHeight - log.scrollTop - log.clientHeight]")

    says(page, {"content": "line\n\n" * 100})
    expect(ask(page, "long")[0]).to_contain_text("line")
    assert after_resizing(600)[1] < 2
    page.evaluate("new Promise((done) => { log.addEventListener('scroll', done); log.scrollTop = 100 })")
    assert after_resizing(500)[0] == 100


def test_focus_and_placeholders_can_be_seen(page):
    page.get_by_label("Message").press("Tab")
    expect(page.locator("#send:focus-visible")).to_have_css("outline-offset", "2px")  # clear of its own colour
    hint = page.get_by_label("Seed").evaluate("(box) => getComputedStyle(box, '::placeholder').color")
    expect(page.locator("#health")).to_have_css("color", hint)


def test_a_thought_is_folded_and_stays_out_of_the_history(page):
    says(page, {"reasoning_content": "Let me see."}, {"content": "Two."})
    expect(ask(page, "One and one?")[0]).to_have_text("Two.")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    assert sent_by(page, lambda: ask(page, "Sure?"))["messages"][1] == {"role": "assistant", "content": "Two."}


def test_it_fits_a_phone_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 340, "height": 640})
    expect(ask(page, "w" * 300, 100)[1]).to_contain_text("tokens/s")
    says(page, {"content": f"```\n{'code ' * 50}\n```\n{'|cell' * 20}|\n{'|-' * 20}|"})
    expect(ask(page, "wide")[0].locator("table")).to_be_visible()
    page.locator("#model").evaluate("(name) => name.textContent = 'an-organisation/A-Model-30B-A3B-Instruct-2507-FP8'")
    assert page.evaluate("[document.documentElement, log, model].every((box) => box.scrollWidth <= box.clientWidth)")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")


def without_template(folder):
    (byte_model(folder) / "chat_template.jinja").unlink()
    return folder


@pytest.mark.parametrize(
    ("make_model", "explanation"),
    [
        (lambda folder: fake_model(folder, "Pooling"), "This model does not chat. It answers /v1/embeddings"),
        (without_template, "This model has no chat template"),
    ],
    ids=["embedder", "no template"],
)
def test_a_model_that_cannot_chat_invites_no_chat(browser, tmp_path, make_model, explanation):
    with serve(make_model(tmp_path), fake=True) as server, browser.new_page() as page:
        page.goto(server.url)
        expect(page.get_by_text(explanation)).to_be_visible()
        expect(page.locator(":is(button, input, textarea, #log):visible")).to_have_count(0)


def test_with_several_models_a_chat_goes_to_the_one_that_is_picked(browser, tmp_path):
    fake_model(tmp_path / "vectors", "Pooling")
    byte_model(tmp_path / "lower")
    byte_model(tmp_path / "upper", alphabet="A")
    pace = {"FAKE_STEP_SECONDS": "0.01", "FAKE_LOAD_SECONDS": "2"}
    with Server("serve", "vectors", "lower", "upper", fake=True, cwd=tmp_path, env=pace).wait_ready(3) as server:
        page = browser.new_page()
        page.goto(server.url)
        picker = page.get_by_label("Model")
        expect(picker.locator("option")).to_have_text(["lower", "upper"])
        expect(page.locator("#workers .endpoint")).to_have_text(["vectors", "lower", "upper"])
        picker.select_option("upper")
        page.reload()
        expect(picker).to_have_value("upper")
        page.get_by_label("Temperature").fill("0")
        text, note = ask(page, "survive", 300)
        expect(text).not_to_be_empty()
        os.kill(server.ready_workers()[2]["pid"], signal.SIGKILL)
        expect(note).to_contain_text("waiting for a worker")
        expect(text).to_have_text(expected_text("survive", 300, alphabet="A"))
        page.close()
