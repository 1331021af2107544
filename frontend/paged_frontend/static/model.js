// Shows which model is served and whether it can chat, and asks for the API key when the server wants one.

import { servedModel, useKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { onSample } from "./monitor.js";

export function showModelName(name) {
  setText(byId("model"), name);
}

export function askForKeyIfNeeded(failure) {
  if (!failure.needsKey || !byId("login").hidden) return;
  byId("login").hidden = false;
  byId("key").focus();
}

function describeNoChat(routes) {
  const answers = `It answers ${routes.join(", ")}.`;
  if (!routes.includes("/v1/completions")) return `This model does not chat. ${answers}`;
  return `This model has no chat template, so it cannot chat unless the server is given --chat-template. ${answers}`;
}

async function showModel() {
  const { id, routes } = await servedModel();
  const canChat = routes.includes("/v1/chat/completions");
  showModelName(id);
  for (const element of document.querySelectorAll("[data-for-chat]")) element.hidden = !canChat;
  byId("no-chat").hidden = canChat;
  setText(byId("no-chat"), canChat ? "" : describeNoChat(routes));
}

byId("login").onsubmit = async (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  try {
    await showModel();
    byId("login").hidden = true;
    byId("key-error").textContent = "";
    byId("prompt").focus();
  } catch (failure) {
    byId("key-error").textContent = failure.needsKey ? "The server did not accept that key." : failure.message;
  }
};

onSample((now, before) => {
  const isBack = now && before === null; // it may have another model or another key
  if (isBack) showModel().catch(askForKeyIfNeeded);
});

showModel().catch(askForKeyIfNeeded);
