"""Images on the page at /, in a headless browser, against a real server."""

import base64

import pytest
from playwright.sync_api import expect

from tests.frontend.pages import sent_by
from tests.pictures import data_url, noise, saved, seeing_model, text_part
from tests.servers import byte_model, serve

pytestmark = pytest.mark.tools

FILES = [saved(noise(60, 40, seed)) for seed in range(3)]
HAND_OVER = """(target, [kind, type, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))], "shot", { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
  target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def hand_over(page, kind, file, type="image/png"):
    page.get_by_label("Message").evaluate(HAND_OVER, [kind, type, base64.b64encode(file).decode()])


def part(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def send(page, text):
    page.get_by_label("Message").fill(text)
    return sent_by(page, lambda: page.keyboard.press("Enter"))["messages"]


def test_images_come_by_button_paste_and_drop_and_stay_in_the_chat(browser, tmp_path):
    with serve(seeing_model(tmp_path / "model"), "--num-blocks", 256) as server, browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        page.get_by_label("Max tokens").fill("20")
        page.get_by_label("Temperature").fill("0")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add images").click()
        chooser.value.set_files([{"name": "a.png", "mimeType": "image/png", "buffer": FILES[0]}])
        hand_over(page, "paste", FILES[1])
        hand_over(page, "drop", FILES[2])
        expect(page.locator("#attachments img")).to_have_count(3)
        page.get_by_role("button", name="Remove image 2").click()
        hand_over(page, "drop", b"%PDF", "application/pdf")
        expect(page.locator("#attachment-problem")).to_contain_text("shot is not a JPEG, PNG, WebP or GIF")

        first = {"role": "user", "content": [part(FILES[0]), part(FILES[2]), text_part("What?")]}
        assert send(page, "What?") == [first]
        expect(page.locator(".assistant .note")).to_contain_text("20 tokens")
        expect(page.locator("#attachments img")).to_have_count(0)
        page.reload()
        expect(page.locator(".user img")).to_have_count(2)
        assert page.locator(".user img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 60

        expect(page.get_by_role("button", name="Add images")).to_be_visible()
        hand_over(page, "paste", FILES[1][:-60])
        assert send(page, "")[::2] == [first, {"role": "user", "content": [part(FILES[1][:-60])]}]
        expect(page.locator(".assistant .note").last).to_contain_text("damaged or cut short")
        expect(page.locator("#attachments img")).to_have_count(1)  # It is back, to be removed or sent again.
        assert not errors


def test_a_model_that_reads_no_images_offers_none(browser, tmp_path):
    with serve(byte_model(tmp_path), fake=True) as server, browser.new_page() as page:
        page.goto(server.url)
        expect(page.locator("#model")).not_to_be_empty()
        expect(page.get_by_role("button", name="Add images")).to_be_hidden()
        hand_over(page, "paste", FILES[0])
        expect(page.locator("#attachment-problem")).to_have_text("This model does not read images.")
