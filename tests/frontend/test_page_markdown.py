"""How the page at / shows a reply's Markdown, in a headless browser."""

import json

import pytest
from playwright.sync_api import expect

from tests.frontend.pages import ask, says

pytestmark = pytest.mark.tools


def test_markup_stays_text_and_nothing_is_fetched(page):
    markup = "<img src=x onerror=alert(1)> <b>größe</b> [click](javascript:alert(1))"
    image = "![a chart](http://127.0.0.1:9/chart.png)"
    error = f"data: {json.dumps({'error': {'message': markup}})}\n\n"
    says(page, {"reasoning_content": markup}, {"content": f"{markup}\n\n```<b>\n{markup}\n```\n{image}"}, then=error)
    text, note = ask(page, f"**{markup}**")
    expect(text.locator("> *")).to_have_text([markup, markup, "!a chart"])
    expect(page.locator(".user")).to_have_text(f"**{markup}**")
    expect(note).to_contain_text(markup)
    expect(page.locator("#log img, #log b")).to_have_count(0)
    expect(page.locator("#log a")).to_have_attribute("rel", "noopener noreferrer")


BARE_CODE = "(x+y)**2 + z**2, x**2 + y**2, (a)*(b)*(c), a*b*c, 2 * 3 * 4, snake_case_name, __init__"
MARKDOWN = {
    "# Title\nText\n\n---": "<h3>Title</h3><p>Text</p><hr>",
    "**b** *i* _j_ ~~s~~ `*c*` ***k*** 是**重点**啊": (
        "<p><strong>b</strong> <em>i</em> <em>j</em> <s>s</s> <code>*c*</code> <em><strong>k</strong></em> "
        "是<strong>重点</strong>啊</p>"
    ),
    BARE_CODE: f"<p>{BARE_CODE}</p>",
    "**It is (x+y)**2.** And **f(x)**.": "<p><strong>It is (x+y)**2.</strong> And <strong>f(x)</strong>.</p>",
    "See (http://a.test/x_y_z), main.py. [B](http://b.test)": (
        "<p>See (<a>http://a.test/x_y_z</a>), main.py. <a>B</a></p>"
    ),
    "Code:\n\n    if a:\n        b": "<p>Code:</p><pre><code>if a:\n    b</code></pre>",
    "- a\n\t- b\n- c": "<ul><li>a<ul><li>b</li></ul></li><li>c</li></ul>",
    "one\ntwo\n```py\nopen": "<p>one<br>two</p><pre><code>open</code></pre>",
}
GROW = r"""async ([text, step]) => {
  const { showMarkdown } = await import("./static/markdown.js");
  const box = document.createElement("div");
  for (let end = step; end < text.length + step; end += step) showMarkdown(box, text.slice(0, end));
  return box.innerHTML.replace(/<(\w+) [^>]*>/g, "<$1>").replace(/\n(?=<)|(?<=>)\n/g, "");
}"""


def test_markdown_is_the_same_however_it_arrives(page):
    for source, html in MARKDOWN.items():
        assert [page.evaluate(GROW, [source, step]) for step in (1, 1000)] == [html, html]


def test_a_growing_reply_keeps_the_blocks_that_a_reader_may_have_selected(page):
    assert page.evaluate(r"""async () => {
      const { showMarkdown } = await import("./static/markdown.js");
      const box = document.createElement("div");
      showMarkdown(box, "First.\n\nSec");
      const first = box.firstChild;
      showMarkdown(box, "First.\n\nSecond.");
      return first === box.firstChild && box.lastChild.textContent === "Second.";
    }""")


def test_a_tables_columns_are_aligned_under_the_pages_content_policy(page):
    says(page, {"content": "| a | b |\n|---|--:|\n| 1 | 2 |"})
    expect(ask(page, "table")[0].locator("td").last).to_have_css("text-align", "end")


def test_a_model_that_repeats_a_mark_does_not_hang_the_page(page):
    for mark in "*", "**a ", "*a ", "_a ", "`", "` ``", "[", "[a](", "> ", "- ", "1. ", "|", " ", "~~a ", "http://(":
        assert page.evaluate(GROW, [f"start\n\n{mark * 20_000}end`", 10**6]).startswith("<p>start</p><")
