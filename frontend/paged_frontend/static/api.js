// Calls to the server. Every failure becomes a `Failure`, in words for the person at the page.

export class Failure extends Error {
  /** `code` is the server's own, or "key" when it wants another key. */
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const NO_ANSWER = "The server is not answering. It may be stopped, or still starting.";
const CUT_OFF = "The connection to the server was lost before the reply ended.";
const BY_STATUS = {
  429: "The server is too busy. Try again in a moment.",
  502: NO_ANSWER, // from a proxy
  503: "No worker is ready. The model may still be loading: try again in a moment.",
  504: NO_ANSWER,
};

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Failure(NO_ANSWER);
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Failure("The server needs its API key.", "key");
  const error = (await response.json().catch(() => null))?.error; // a proxy's errors are not JSON
  const message = BY_STATUS[response.status] ?? error?.message ?? `The server answered with status ${response.status}.`;
  throw new Failure(message, error?.code);
}

export async function servedModel() {
  return (await (await call("v1/models")).json()).data[0];
}

/** The chunks of a chat completion. It names no model, so it suits whichever is served by then. */
export async function* completion(fields, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true }; // so that a stopped reply has its count too
  const body = JSON.stringify({ ...fields, stream: true, stream_options: usage });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk; !(chunk = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (partial + chunk.value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Failure(event.error.message, event.error.code);
      yield event;
    }
  }
  throw new Failure(CUT_OFF);
}
