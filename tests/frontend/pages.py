"""The ways in which tests use the page at /."""

import json

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def ask(page, text, max_tokens=""):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    reply = page.locator(".assistant").last
    return reply.locator(".text"), reply.locator(".note")


def says(page, *deltas, then="data: [DONE]\n\n"):
    """Stands in for the model, to have it write just these."""
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas) + then
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))


def sent_by(page, action):
    with page.expect_request("**/v1/chat/completions") as request:
        action()
    return request.value.post_data_json
