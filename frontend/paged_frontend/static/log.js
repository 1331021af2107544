// The conversation on the page. What the user or the server says is only ever set as text.

import { showMarkdown } from "./markdown.js";

const log = document.getElementById("log");
let atEnd = true; // the reader has not scrolled up
let seen = { top: 0, height: 0 }; // at the last scroll

function follow() {
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// Growth and resizing move the end too. Only a scroll upwards, in a box of the same height, is the reader's.
log.onscroll = () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 40) atEnd = true;
  else if (log.scrollTop < seen.top && log.scrollHeight >= seen.height) atEnd = false;
  seen = { top: log.scrollTop, height: log.scrollHeight };
};
new ResizeObserver(follow).observe(log); // a phone's keyboard

export function clearLog() {
  log.replaceChildren();
}

/** Returns a function that shows the turn again, once it has changed. */
export function addTurn(turn, onNewChat) {
  const parts = document.getElementById("turn").content.cloneNode(true);
  const [asked, reply] = parts.children;
  const part = (name) => reply.querySelector(`.${name}`);
  asked.firstElementChild.textContent = turn.question;
  part("anew").onclick = onNewChat;
  log.append(parts);
  atEnd = true;

  function show(busy) {
    const { thought, answer, figures, ending } = turn;
    reply.setAttribute("aria-busy", busy);
    part("thinking").hidden = !thought.trim();
    part("label").textContent = busy && !answer ? "Thinking…" : "Reasoning";
    showMarkdown(part("thought"), thought);
    showMarkdown(part("text"), answer);
    part("figures").textContent = figures;
    part("ending").textContent = ending?.text ?? "";
    part("ending").classList.toggle("error", ending?.kind === "error");
    part("anew").hidden = ending?.kind !== "full";
    follow();
  }

  show(false);
  return show;
}
