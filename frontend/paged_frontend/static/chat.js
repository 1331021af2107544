// The conversation. Whatever the user, the model or the server says is only ever set as text.

const $ = (id) => document.getElementById(id);

let messages = []; // the turns that the model is shown
let model;
let running = null; // the AbortController of the reply being written

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    $("login").hidden = false;
    $("key").focus();
  }
  if (!response.ok) {
    const body = await response.json().catch(() => null); // a proxy's errors are not JSON
    throw new Error(body?.error?.message ?? `HTTP ${response.status}`);
  }
  return response;
}

async function findModel() {
  model = (await (await call("v1/models")).json()).data[0].id;
  $("model").textContent = model;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (partial + chunk.value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function request(question) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const settings = [...new FormData($("settings"))].filter(([, value]) => value !== "");
  return JSON.stringify({
    ...Object.fromEntries(settings.map(([name, value]) => [name, Number(value)])),
    model,
    messages: [...system, ...messages, question],
    stream: true,
    stream_options: { include_usage: true },
  });
}

function addMessage(role, content) {
  const article = $("message").content.firstElementChild.cloneNode(true);
  article.className = role;
  article.firstElementChild.textContent = content;
  $("log").append(article);
  $("log").scrollTop = $("log").scrollHeight;
  return article;
}

/** Keeps the end of the conversation in view, unless the reader has scrolled up. */
function following(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function setRunning(controller, article) {
  if (document.activeElement.matches("#send, #stop")) $("prompt").focus();
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  article.setAttribute("aria-busy", Boolean(running));
}

async function answer(content) {
  const question = { role: "user", content };
  const conversation = messages; // "New chat" may replace `messages` meanwhile
  const asked = addMessage("user", content);
  const article = addMessage("assistant", "");
  const [text, note] = article.children;
  const facts = [];
  const start = performance.now();
  let first;
  setRunning(new AbortController(), article);
  try {
    const options = { method: "POST", body: request(question), signal: running.signal };
    for await (const { choices: [choice], usage } of events(await call("v1/chat/completions", options))) {
      const piece = choice?.delta.content ?? choice?.delta.reasoning_content;
      if (piece && !first) {
        first = performance.now();
        facts.push(`first token in ${Math.round(first - start)} ms`);
      }
      if (choice?.finish_reason === "length") facts.push("reached the token limit");
      if (usage?.completion_tokens > 1 && first) {
        const rate = (1000 * (usage.completion_tokens - 1)) / Math.max(performance.now() - first, 1);
        facts.splice(1, 0, `${usage.completion_tokens} tokens`, `${rate.toFixed(1)} tokens/s`);
      }
      following(() => {
        text.append(piece ?? "");
        note.textContent = facts.join(" · ");
      });
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    following(() => (note.textContent = [...facts, stopped ? "stopped" : error.message].join(" · ")));
    note.classList.toggle("error", !stopped);
    if (!text.textContent && asked.isConnected) $("prompt").value ||= content; // so that it can be sent again
  }
  if (text.textContent) conversation.push(question, { role: "assistant", content: text.textContent });
  setRunning(null, article);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("prompt").value;
  if (running || !content.trim() || !$("settings").reportValidity()) return;
  $("prompt").value = "";
  answer(content);
};

$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};

new ResizeObserver(() => ($("log").scrollTop = $("log").scrollHeight)).observe($("log")); // a phone's keyboard

$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};

$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  $("prompt").focus();
};

$("login").onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  try {
    await findModel();
    $("login").hidden = true;
    $("prompt").focus();
  } catch {
    sessionStorage.removeItem("key");
    $("key-error").textContent = "The server did not accept that key.";
  }
};

findModel().catch(() => {}); // a 401 opens the login form, and the monitor reports a server that is down
