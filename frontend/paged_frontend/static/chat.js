// Asks and answers: the composer, the settings, and the turns of the chat.
//
// A turn is { question, thought, answer, figures, images, ending }. The first four are text, the images are data: URLs,
// and endings.js describes the last.

import { completion } from "./api.js";
import { attachedImages, setAttachedImages, showAttachmentProblem, whenRead } from "./attachments.js";
import { byId } from "./dom.js";
import { STOPPED, WAITING, endingForFailure, endingForReply } from "./endings.js";
import { addTurn, clearLog } from "./log.js";
import { askForKeyIfNeeded, pickedModel, showModelName, workersOf } from "./model.js";
import { onSample } from "./monitor.js";
import { loadChat, saveChat } from "./store.js";

const saved = loadChat();
let turns = saved.turns;
let running = null; // the reply that is being written: { request, turn, stopper, showSoon }

function readSettings() {
  return Object.fromEntries(new FormData(byId("settings")));
}

function hasAnswer(turn) {
  return Boolean(turn.answer.trim());
}

/** Saves the chat as a reload would leave it, with the running reply stopped. */
function save() {
  const endedTurns = turns.map((turn) => (turn === running?.turn ? { ...turn, ending: STOPPED } : turn));
  const unanswered = running && !hasAnswer(running.turn) ? running.turn.question : "";
  const draft = byId("prompt").value || unanswered;
  byId("unsaved").hidden = saveChat({ draft, settings: readSettings(), turns: endedTurns });
}

function userMessage({ question, images }) {
  if (!images?.length) return { role: "user", content: question };
  const content = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (question) content.push({ type: "text", text: question });
  return { role: "user", content };
}

function requestFor(newTurn) {
  const { system, ...numbers } = readSettings();
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of turns.filter(hasAnswer)) {
    messages.push(userMessage(turn), { role: "assistant", content: turn.answer });
  }
  messages.push(userMessage(newTurn));

  // Numbers go as text, which the server reads exactly. A JavaScript number would round a large seed.
  const request = { model: pickedModel(), messages };
  for (const [name, text] of Object.entries(numbers)) {
    if (text.trim()) request[name] = text.trim().replace(",", ".");
  }
  return request;
}

function describeSpeed({ askedAt, firstTokenAt, lastTokenAt }, tokens) {
  const wait = `first token in ${Math.round(firstTokenAt - askedAt)} ms`;
  if (tokens < 2) return wait;
  const rate = (1000 * (tokens - 1)) / Math.max(lastTokenAt - firstTokenAt, 1);
  return `${wait} · ${tokens} tokens · ${rate.toFixed(1)} tokens/s`;
}

/** Streams the reply into its turn. Resolves to how the server says that it finished. */
async function receive(request, { turn, stopper, showSoon }) {
  const times = { askedAt: performance.now() };
  const finish = {};
  for await (const { choices, usage, model } of completion(request, stopper.signal)) {
    if (model) showModelName(model);
    finish.usage = usage ?? finish.usage;
    const [choice] = choices;
    if (!choice) continue;
    finish.finishReason = choice.finish_reason;
    turn.thought += choice.delta.reasoning_content ?? "";
    turn.answer += choice.delta.content ?? "";
    if (usage?.completion_tokens) {
      times.lastTokenAt = performance.now();
      times.firstTokenAt ??= times.lastTokenAt;
      turn.figures = describeSpeed(times, usage.completion_tokens);
      turn.ending = null; // it is not waiting for a worker
    }
    showSoon();
  }
  return finish;
}

function setRunning(reply) {
  if (document.activeElement.matches("#send, #stop")) byId("prompt").focus();
  running = reply;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  save();
}

async function ask(question, images) {
  const turn = { question, thought: "", answer: "", figures: "", images, ending: null };
  const request = requestFor(turn);
  const show = addTurn(turn, startNewChat);
  const stopper = new AbortController();
  let frame;

  function showSoon() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => show({ isBusy: true }));
  }

  turns.push(turn);
  setRunning({ request, turn, stopper, showSoon });
  show({ isBusy: true });
  try {
    const finish = await receive(request, running);
    turn.ending = await endingForReply(request, turn, finish);
  } catch (failure) {
    turn.ending = stopper.signal.aborted ? STOPPED : await endingForFailure(request, failure);
    askForKeyIfNeeded(failure);
  }
  if (!hasAnswer(turn) && turns.includes(turn)) offerAgain(turn);
  cancelAnimationFrame(frame);
  show({ isBusy: false });
  setRunning(null);
}

/** Puts a question that got no answer back in the composer, unless something new is there. */
function offerAgain({ question, images }) {
  byId("prompt").value ||= question;
  if (!attachedImages().length) setAttachedImages(images);
}

function stop() {
  running?.stopper.abort();
}

function startNewChat() {
  stop();
  turns = [];
  clearLog();
  save();
  byId("prompt").focus();
}

function isForInputMethod(event) {
  return event.isComposing || event.keyCode === 229; // Safari sets only the second
}

/** Send and Stop take each other's place, so the second click of a double click would land on the other. */
function isRepeatedClick(event) {
  return event.detail > 1;
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  await whenRead();
  const question = byId("prompt").value;
  const images = attachedImages();
  if (running || !(question.trim() || images.length) || !byId("settings").reportValidity()) return;
  byId("prompt").value = "";
  setAttachedImages([]);
  showAttachmentProblem("");
  ask(question, images);
};

byId("send").onclick = (event) => {
  if (isRepeatedClick(event)) event.preventDefault();
};

byId("stop").onclick = (event) => {
  if (!isRepeatedClick(event)) stop();
};

byId("clear").onclick = startNewChat;

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || isForInputMethod(event)) return;
  event.preventDefault();
  if (!event.repeat) byId("composer").requestSubmit();
};

document.onkeydown = (event) => {
  if (event.key === "Escape" && !isForInputMethod(event)) stop();
};

onSample((now) => {
  if (!running || !now) return;
  if (!workersOf(running.request, now.workers).some((worker) => worker.state === "ready")) {
    running.turn.ending ??= WAITING;
    running.showSoon();
  }
});

byId("prompt").value = saved.draft;
for (const field of byId("settings").elements) field.value = saved.settings[field.name] ?? "";
for (const turn of turns) addTurn(turn, startNewChat);
addEventListener("beforeunload", stop); // or leaving would pass for a lost connection
addEventListener("pagehide", save);
document.onvisibilitychange = save; // a phone may discard a hidden tab without any other event
