// Shows a model's Markdown. HTML in it stays text, and it has no images, so a reply can make the browser fetch nothing.

import markdownIt from "./vendor/markdown-it.esm.min.mjs";

const markdown = markdownIt({ html: false, linkify: true, breaks: true }).disable("image");
markdown.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

// Models often write code without backticks, and CommonMark would read its operators as emphasis and drop them.
const STARS_BETWEEN_OPERANDS = /(?<=[A-Za-z0-9)\]])\*{1,2}(?=[A-Za-z0-9])|(?<=[)\]])\*{1,2}(?=\()/y; // x**2, (a)*(b)
const DUNDER_NAME = /(?<!\w)__[a-z][a-z_]{0,40}__/y; // __init__

markdown.inline.ruler.before("emphasis", "bare_code", (state, onlyChecking) => {
  for (const pattern of [STARS_BETWEEN_OPERANDS, DUNDER_NAME]) {
    pattern.lastIndex = state.pos;
    const match = pattern.exec(state.src);
    if (match) {
      if (!onlyChecking) state.pending += match[0];
      state.pos += match[0].length;
      return true;
    }
  }
  return false;
});

/** Fits an element that markdown-it is about to write to this page. */
function adapt(token) {
  switch (token.type) {
    case "heading_open":
    case "heading_close":
      token.tag = `h${Math.min(Number(token.tag[1]) + 2, 6)}`; // the page itself uses h1 and h2
      break;
    case "paragraph_open":
      token.attrSet("dir", "auto");
      break;
    case "table_open":
      token.attrSet("tabindex", "0"); // so that a keyboard can scroll it
      break;
    case "th_open":
    case "td_open": {
      const alignment = token.attrGet("style")?.replace("text-align:", ""); // our content policy forbids inline styles
      token.attrs = alignment ? [["class", alignment]] : null;
      break;
    }
    case "link_open":
      token.attrSet("title", token.attrGet("href"));
      token.attrSet("target", "_blank");
      token.attrSet("rel", "noopener noreferrer");
      break;
  }
  token.children?.forEach(adapt);
}

markdown.core.ruler.push("adapt_to_page", (state) => state.tokens.forEach(adapt));

function render(text) {
  const template = document.createElement("template");
  template.innerHTML = markdown.render(text);
  for (const block of template.content.querySelectorAll("pre")) {
    block.dir = "ltr";
    block.tabIndex = 0;
    const language = block.firstElementChild.className.replace("language-", "");
    if (language) block.dataset.language = language;
  }
  return [...template.content.children];
}

const shownTexts = new WeakMap(); // by container

/** Shows the text in the container. Unchanged blocks stay, so that a reader can select from them as the reply grows. */
export function showMarkdown(container, text) {
  if (shownTexts.get(container) === text) return;
  shownTexts.set(container, text);
  const shown = [...container.children];
  const blocks = render(text);
  blocks.forEach((block, index) => {
    if (index >= shown.length) container.append(block);
    else if (!block.isEqualNode(shown[index])) shown[index].replaceWith(block);
  });
  for (const stale of shown.slice(blocks.length)) stale.remove();
}
