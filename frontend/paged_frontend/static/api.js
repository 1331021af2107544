// Calls to the server. Every failure becomes a `Failure`, whose message is written for the person at the page.

export class Failure extends Error {
  /** `status` is the HTTP status, if there was one, and `code` is the `error.code` of the server's own errors. */
  constructor(message, { status, code } = {}) {
    super(message);
    this.status = status;
    this.code = code;
  }

  get needsKey() {
    return this.status === 401;
  }
}

const NO_ANSWER = "The server is not answering. It may be stopped, or still starting.";
const CUT_OFF = "The connection to the server was lost before the reply ended.";
const GATEWAY_STATUSES = [502, 503, 504];
const METRICS_TIMEOUT_MS = 5000;

/** Keeps the API key until the tab closes. A key that no header can carry cannot be right, so it is dropped. */
export function useKey(key) {
  const fitsHeader = /^[ -\xff]*$/.test(key);
  sessionStorage.setItem("key", fitsHeader ? key : "");
}

async function failureOf(response) {
  const { status } = response;
  if (status === 401) return new Failure("The server needs its API key.", { status });
  const error = (await response.json().catch(() => null))?.error; // a proxy's errors are not JSON
  if (error?.message) return new Failure(error.message, { status, code: error.code });
  if (GATEWAY_STATUSES.includes(status)) return new Failure(NO_ANSWER);
  return new Failure(`The server answered with status ${status}.`, { status });
}

/** Sends a POST if there is a body, and otherwise a GET. */
async function call(path, { body, signal } = {}) {
  const headers = { Accept: "application/json", "Content-Type": "application/json" };
  const key = sessionStorage.getItem("key");
  if (key) headers.Authorization = `Bearer ${key}`;
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  } catch {
    throw new Failure(NO_ANSWER);
  }
  if (!response.ok) throw await failureOf(response);
  return response;
}

/** Resolves to the list of models: `data` has every name and adapter, and `models` has each model once. */
export async function servedModels() {
  const response = await call("v1/models");
  return response.json();
}

export async function metrics() {
  const response = await call("metrics", { signal: AbortSignal.timeout(METRICS_TIMEOUT_MS) });
  return response.json();
}

/** Resolves to whether these messages leave any room for a reply in the model's context. */
export async function fitsContext(model, messages) {
  try {
    const response = await call("tokenize", { body: { model, messages } });
    const { count, max_model_len } = await response.json();
    return count < max_model_len;
  } catch (failure) {
    if (failure.code === "context_length_exceeded") return false; // they are too long even to count
    throw failure;
  }
}

/** Yields the data of each server-sent event. `EventSource` would not do: it can neither POST nor send a key. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield line.slice("data: ".length);
    }
  }
}

/** Yields the chunks of a chat completion. */
export async function* completion(fields, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true }; // so that a stopped reply has its count too
  const body = { ...fields, stream: true, stream_options: usage };
  const response = await call("v1/chat/completions", { body, signal });
  for await (const data of eventsOf(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Failure(chunk.error.message, { code: chunk.error.code });
    yield chunk;
  }
  throw new Failure(CUT_OFF);
}
