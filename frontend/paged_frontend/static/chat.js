// Asking and answering: the composer, the settings and the key.

import { completion, servedModel } from "./api.js";
import { addTurn, clearLog } from "./log.js";
import { onSample } from "./monitor.js";
import { keep, kept } from "./store.js";

const $ = (id) => document.getElementById(id);
const FULL = { kind: "full", text: "This chat is full: the model's context has no room for more." };
const note = (text) => ({ kind: "note", text });
const WAITING = note("waiting for a worker");

let turns = kept.turns;
let running = null; // the reply being written: { turn, stopper, showSoon }

const settings = () => Object.fromEntries(new FormData($("settings")));
const answered = () => turns.filter((turn) => turn.answer); // the model is shown no others

function save() {
  const ended = turns.map((turn) => (turn === running?.turn ? { ...turn, ending: note("stopped") } : turn));
  const unanswered = running && !running.turn.answer ? running.turn.question : "";
  $("unsaved").hidden = keep({ draft: $("prompt").value || unanswered, settings: settings(), turns: ended });
}

/** Numbers go as text, which the server reads exactly. A JavaScript number would round a large seed. */
function requestFor(question) {
  const { system, ...numbers } = settings();
  const given = Object.entries(numbers).filter(([, text]) => text.trim());
  const history = answered().flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer },
  ]);
  return {
    ...Object.fromEntries(given.map(([name, text]) => [name, text.trim().replace(",", ".")])),
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history, { role: "user", content: question }],
  };
}

function figures({ start, first, last, tokens }) {
  const rate = (1000 * (tokens - 1)) / Math.max(last - first, 1);
  const speed = tokens > 1 ? ` · ${tokens} tokens · ${rate.toFixed(1)} tokens/s` : "";
  return `first token in ${Math.round(first - start)} ms${speed}`;
}

async function write({ turn, stopper, showSoon }) {
  const request = requestFor(turn.question);
  const times = { start: performance.now() };
  for await (const { choices: [choice], usage, model } of completion(request, stopper.signal)) {
    if (model && model !== $("model").textContent) $("model").textContent = model;
    turn.thought += choice?.delta.reasoning_content ?? "";
    turn.answer += choice?.delta.content ?? "";
    if (choice && usage?.completion_tokens) {
      times.last = performance.now();
      times.first ??= times.last;
      turn.figures = figures({ ...times, tokens: usage.completion_tokens });
      turn.ending = null;
    }
    if (choice?.finish_reason === "length") {
      turn.ending = usage.completion_tokens >= Number(request.max_tokens) ? note("reached the token limit") : FULL;
    }
    showSoon();
  }
}

function endingFor(failure) {
  if (failure.code !== "context_length_exceeded") return { kind: "error", text: failure.message };
  return answered().length ? FULL : { kind: "error", text: "This message is too long for the model's context." };
}

function setRunning(reply) {
  if (document.activeElement.matches("#send, #stop")) $("prompt").focus();
  running = reply;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  save();
}

async function ask(question) {
  const turn = { question, thought: "", answer: "", figures: "", ending: null };
  const show = addTurn(turn, newChat);
  let frame;
  const showSoon = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => show(true));
  };
  turns.push(turn);
  setRunning({ turn, stopper: new AbortController(), showSoon });
  show(true);
  try {
    await write(running);
  } catch (failure) {
    turn.ending = running.stopper.signal.aborted ? note("stopped") : endingFor(failure);
    askForKeyAfter(failure);
  }
  if (!turn.answer && turns.includes(turn)) $("prompt").value ||= question; // so that it can be sent again
  cancelAnimationFrame(frame);
  show(false);
  setRunning(null);
}

function stop() {
  running?.stopper.abort();
}

function newChat() {
  stop();
  turns = [];
  clearLog();
  save();
  $("prompt").focus();
}

function askForKeyAfter(failure) {
  if (failure.code !== "key" || !$("login").hidden) return;
  $("login").hidden = false;
  $("key").focus();
}

async function showModel() {
  const { id, routes } = await servedModel();
  const chats = routes?.includes("/v1/chat/completions") ?? true;
  $("model").textContent = id;
  $("composer").hidden = !chats;
  $("no-chat").hidden = chats;
  $("no-chat").textContent = chats ? "" : `This model does not chat. It answers ${routes.join(", ")}.`;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("prompt").value;
  if (running || !question.trim() || !$("settings").reportValidity()) return;
  $("prompt").value = "";
  ask(question);
};

// Send and Stop take each other's place, so the second click of a double click would land on the other.
$("send").onclick = (event) => event.detail < 2;
$("stop").onclick = (event) => {
  if (event.detail < 2) stop();
};
$("clear").onclick = newChat;

const isForInputMethod = (event) => event.isComposing || event.keyCode === 229; // Safari sets only the second

$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || isForInputMethod(event)) return;
  event.preventDefault();
  if (!event.repeat) $("composer").requestSubmit();
};

document.onkeydown = (event) => {
  if (event.key === "Escape" && !isForInputMethod(event)) stop();
};

$("login").onsubmit = async (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  const fitsHeader = /^[ -\xff]*$/.test(key);
  sessionStorage.setItem("key", fitsHeader ? key : "");
  try {
    await showModel();
    $("login").hidden = true;
    $("key-error").textContent = "";
    $("prompt").focus();
  } catch (failure) {
    $("key-error").textContent = failure.code === "key" ? "The server did not accept that key." : failure.message;
  }
};

onSample((now, before) => {
  if (now && before === null) showModel().catch(askForKeyAfter); // a server that is back may have another model or key
  if (running && now?.ready === 0) {
    running.turn.ending ??= WAITING;
    running.showSoon();
  }
});

$("prompt").value = kept.draft;
for (const field of $("settings").elements) field.value = kept.settings[field.name] ?? "";
for (const turn of turns) addTurn(turn, newChat);
showModel().catch(askForKeyAfter);
addEventListener("beforeunload", stop); // or leaving would pass for a lost connection
addEventListener("pagehide", save);
document.onvisibilitychange = save; // a phone may discard a hidden tab without a word
