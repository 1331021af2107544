// Shows the conversation. A reply goes through markdown.js, and everything else is only ever set as text.

import { thumbnail } from "./attachments.js";
import { byId, copyText } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const NEAR_END_PIXELS = 40;
const COPIED_MS = 1500;

const log = byId("log");
let isFollowing = true; // the reader has not scrolled up
let lastScroll = { top: 0, height: 0 };

function followEnd() {
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

// Growth and resizing move the end too. Only a scroll upwards, in content that has not shrunk, is the reader's.
log.onscroll = () => {
  const isNearEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PIXELS;
  const isByReader = log.scrollTop < lastScroll.top && log.scrollHeight >= lastScroll.height;
  if (isNearEnd) isFollowing = true;
  else if (isByReader) isFollowing = false;
  lastScroll = { top: log.scrollTop, height: log.scrollHeight };
};
new ResizeObserver(followEnd).observe(log); // a phone's keyboard shrinks it

export function clearLog() {
  log.replaceChildren();
}

/** Copies the answer as the model wrote it, with its Markdown. */
function copyAnswer(turn, button) {
  button.textContent = copyText(turn.answer) ? "Copied" : "The browser refused to copy";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

/** Adds a turn to the log. Returns a function that shows the turn again, once it has changed. */
export function addTurn(turn, onNewChat) {
  const articles = byId("turn").content.cloneNode(true);
  const [question, reply] = articles.children;
  const part = (name) => reply.querySelector(`.${name}`);
  question.querySelector(".images").append(...(turn.images ?? []).map(thumbnail));
  question.querySelector(".text").textContent = turn.question;
  part("new-chat").onclick = onNewChat;
  part("copy").onclick = () => copyAnswer(turn, part("copy"));
  log.append(articles);
  isFollowing = true;

  function show({ isBusy }) {
    const { thought, answer, figures, ending } = turn;
    reply.setAttribute("aria-busy", isBusy);
    part("thinking").hidden = !thought.trim();
    part("label").textContent = isBusy && !answer ? "Thinking…" : "Reasoning";
    showMarkdown(part("thought"), thought);
    showMarkdown(part("text"), answer);
    part("figures").textContent = figures;
    part("ending").textContent = ending?.text ?? "";
    part("ending").classList.toggle("error", ending?.kind === "error");
    part("copy").hidden = isBusy || !answer.trim();
    part("new-chat").hidden = ending?.kind !== "full";
    followEnd();
  }

  show({ isBusy: false });
  return show;
}
