// Works out why a reply ended early or never came. An ending is { kind: "note" | "error" | "full", text }.
// Only "full" offers a new chat, so it is kept for the cases that a new chat would mend.

import { fitsContext, metrics, servedModels } from "./api.js";
import { workersOf } from "./model.js";

const note = (text) => ({ kind: "note", text });
const error = (text) => ({ kind: "error", text });

export const STOPPED = note("stopped");
export const WAITING = note("waiting for a worker");
const FULL = { kind: "full", text: "This chat is full: the model's context has no room for more." };

/** Splits a request's messages into the system prompt, the earlier turns and the new message. Each is a list. */
function partsOf({ messages }) {
  const system = messages.filter((message) => message.role === "system");
  return { system, history: messages.slice(system.length, -1), question: messages.slice(-1) };
}

async function contextOf(request) {
  const { data } = await servedModels();
  return data.find(({ id }) => !request.model || id === request.model).max_model_len;
}

/** The API says "length" for the user's limit, the server's limit and the end of the context alike. */
async function endingForLength(request, usage) {
  const tokens = usage.completion_tokens;
  if (tokens >= Number(request.max_tokens)) return note("reached the token limit");
  const context = await contextOf(request).catch(() => null);
  if (!context) return note(`was cut off after ${tokens} tokens`);
  if (usage.total_tokens < context) return note(`reached the server's limit of ${tokens} tokens for a reply`);
  if (partsOf(request).history.length) return FULL;
  return note(`reached the end of the model's context of ${context} tokens`);
}

/** Resolves to the ending of a reply that the server finished, or to null if there is nothing to explain. */
export async function endingForReply(request, turn, { finishReason, usage }) {
  const hasAnswer = Boolean(turn.answer.trim());
  const hasThought = Boolean(turn.thought.trim());
  if (finishReason === "length") {
    const ending = await endingForLength(request, usage);
    if (hasThought && !hasAnswer && ending !== FULL) return note(`${ending.text}, while the model was still thinking`);
    return ending;
  }
  if (hasAnswer) return null;
  return note(hasThought ? "The model thought, but wrote no answer." : "The model ended its reply without any text.");
}

async function endingForLongPrompt(request) {
  const { system, history, question } = partsOf(request);
  const blankQuestion = { role: "user", content: "" };
  if (system.length && !(await fitsContext(request.model, [...system, blankQuestion]))) {
    return error("The system prompt is too long for the model's context.");
  }
  if (!(await fitsContext(request.model, question))) return error("This message is too long for the model's context.");
  if (system.length && !(await fitsContext(request.model, [...system, ...question]))) {
    return error("The system prompt and this message together are too long for the model's context.");
  }
  return history.length ? FULL : null;
}

async function endingForNoWorker(request) {
  const workers = workersOf(request, (await metrics()).workers);
  const states = workers.map((worker) => worker.state);
  if (states.includes("ready")) return null;
  if (states.includes("loading")) return error("The model is still loading. Try again in a moment.");
  const reasons = new Set(workers.map((worker) => worker.reason).filter(Boolean));
  return reasons.size ? error(`No worker is ready: ${[...reasons].join("; ")}.`) : null;
}

/** Resolves to the ending of a reply that failed. Where we can learn no more, that is the failure's own message. */
export async function endingForFailure(request, failure) {
  let ending = null;
  if (failure.code === "context_length_exceeded") ending = await endingForLongPrompt(request).catch(() => null);
  else if (failure.status === 503) ending = await endingForNoWorker(request).catch(() => null);
  return ending ?? error(failure.message);
}
