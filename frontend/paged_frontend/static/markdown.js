// A model's Markdown as elements. Its text is never parsed as HTML, and nothing that it names is fetched: the only
// elements are those made here, and an image becomes a link.

const DEEPEST = 12; // quotes and lists inside each other. Any deeper stay text

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

// Within a line. A span's length is bounded, or each stray mark would be followed to the end of its paragraph.

const SPANS = new RegExp(
  [
    /\\(?<escaped>[*_`~|#])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<address>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<bare>https?:\/\/(?:[^\s<>()*]|\([^\s()]{0,200}\)){0,2000}(?:[^\s<>()*.,;:!?'"_~\]]|\([^\s()]{0,200}\)))/,
    /\*\*(?<strong>[^\s].{0,500}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\p{L}\p{N}*])\*(?<em>[^\s*](?:[^*]|\*\*[^*]{1,200}\*\*){0,500}?)(?<!\s)\*(?![\p{L}\p{N}*])/,
    /(?<![\p{L}\p{N}_])_(?<underscored>[^\s_][^_]{0,500}?)(?<!\s)_(?![\p{L}\p{N}_])/,
    /~~(?<struck>[^\s].{0,500}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "gsu",
);

function link(address, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return source;
  return element("a", children, { href: address, title: address, target: "_blank", rel: "noopener noreferrer" });
}

function span({ escaped, code, label, address, bare, strong, em, underscored, struck }, source) {
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  if (address) return link(address, label ? spans(label) : [address], source);
  if (bare) return link(bare, [bare], source);
  if (strong) return element("strong", spans(strong));
  if (struck) return element("del", spans(struck));
  return element("em", spans(em ?? underscored));
}

function spans(text) {
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(SPANS)) {
    parts.push(text.slice(end, match.index), span(match.groups, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

// Blocks. Given the lines and where to look, each reader returns nothing, or where its block ends and how to make it.

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const dedented = (line, most) => line.slice(Math.min(indentOf(line), most));
const cellsOf = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

function firstFrom(lines, at, test) {
  while (at < lines.length && !test(lines[at], at)) at++;
  return at;
}

/** One that is still open runs to the end, as it does while it is being written. */
function fenced(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const close = firstFrom(lines, at + 1, (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim()));
  const make = () => {
    const code = lines.slice(at + 1, close).map((line) => dedented(line, indent.length));
    const block = element("pre", [element("code", [code.join("\n")])], { dir: "ltr", tabIndex: 0 });
    if (language) block.dataset.language = language;
    return block;
  };
  return { end: close + 1, make };
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return { end: at + 1, make: () => element(`h${Math.min(marks.length + 2, 6)}`, spans(text)) };
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return { end: at + 1, make: () => element("hr") };
}

function quote(lines, at, depth) {
  if (!QUOTE.test(lines[at])) return;
  const end = firstFrom(lines, at, (line) => !QUOTE.test(line));
  const inner = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { end, make: () => element("blockquote", nested(inner(), depth)) };
}

/** An item holds all that follows it indented, by however little: models are careless about that. */
function list(lines, at, depth) {
  const [, indent, number] = ITEM.exec(lines[at]) ?? [];
  if (indent === undefined) return;
  const items = [];
  let end = at;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && !item[2] === !number && !RULE.test(lines[end]); ) {
    const start = end;
    end = firstFrom(lines, start + 1, (line) => !isBlank(line) && indentOf(line) <= indent.length + 1);
    const rest = lines.slice(start + 1, end).map((line) => dedented(line, item[0].length));
    items.push([lines[start].slice(item[0].length), ...rest]);
  }
  const children = () => items.map((inner) => element("li", nested(inner, depth)));
  return { end, make: () => (number ? element("ol", children(), { start: number }) : element("ul", children())) };
}

function table(lines, at) {
  const ruling = lines[at].includes("|") && lines[at + 1]?.includes("|") && cellsOf(lines[at + 1]);
  if (!ruling || !ruling.every((cell) => /^:?-+:?$/.test(cell))) return;
  const end = firstFrom(lines, at + 2, (line) => !line.includes("|"));
  const alignment = (i) => (ruling[i]?.endsWith(":") ? (ruling[i].startsWith(":") ? "center" : "right") : "");
  const row = (tag, line) => {
    const cells = cellsOf(line).map((cell, i) => element(tag, spans(cell), { className: alignment(i) }));
    return element("tr", cells);
  };
  const rows = () => [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
  return { end, make: () => element("table", rows(), { tabIndex: 0 }) };
}

function paragraph(lines, at) {
  const opensBlock = (line, i) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) || table(lines, i);
  const end = firstFrom(lines, at + 1, (line, i) => isBlank(line) || opensBlock(line, i));
  return { end, make: () => element("p", spans(lines.slice(at, end).join("\n")), { dir: "auto" }) };
}

function* blocks(lines, depth) {
  const readers = depth < DEEPEST ? [fenced, heading, rule, quote, list, table, paragraph] : [paragraph];
  for (let at = 0; (at = firstFrom(lines, at, (line) => !isBlank(line))) < lines.length; ) {
    const { end, make } = readers.reduce((found, read) => found ?? read(lines, at, depth), undefined);
    yield { source: lines.slice(at, end).join("\n").trimEnd(), make };
    at = end;
  }
}

function nested(lines, depth) {
  return Array.from(blocks(lines, depth + 1), (block) => block.make());
}

const sources = new WeakMap(); // of the blocks on the page

/** Blocks that have not changed stay, so that a reader can select from them while the reply grows. */
export function showMarkdown(container, text) {
  let shown = container.firstChild;
  for (const { source, make } of blocks(text.split(/\r?\n/), 0)) {
    if (shown && sources.get(shown) === source) {
      shown = shown.nextSibling;
    } else {
      sources.set(container.insertBefore(make(), shown), source);
    }
  }
  while (shown) {
    const stale = shown;
    shown = shown.nextSibling;
    stale.remove();
  }
}
