// Shows which model is served and whether it can chat, and asks for the API key when the server wants one.
// With several models, it offers those that can chat.

import { servedModels, useKey } from "./api.js";
import { offerImages } from "./attachments.js";
import { byId, setText } from "./dom.js";
import { onSample } from "./monitor.js";

const CHAT = "/v1/chat/completions";
const picker = byId("model-picker");
let offered = []; // the entries of /v1/models that a chat could go to

/** Returns the `model` for a request. With one model there is none, so it suits whichever is served by then. */
export function pickedModel() {
  return picker.hidden ? undefined : picker.value;
}

/** Keeps the workers of a request's model. They name their model only on a server that has several. */
export function workersOf(request, workers) {
  const model = offered.find(({ id }) => id === request.model) ?? offered[0];
  if (!model) return workers;
  return workers.filter((worker) => !worker.model_name || worker.model_name === (model.parent ?? model.id));
}

export function showModelName(name) {
  setText(byId("model"), name);
}

export function askForKeyIfNeeded(failure) {
  if (!failure.needsKey || !byId("login").hidden) return;
  byId("login").hidden = false;
  byId("key").focus();
}

function describeNoChat(names, entries) {
  const routes = [...new Set(entries.flatMap((entry) => entry.routes))];
  if (!routes.length) return "This key may use none of the models that are served here.";
  if (names.length > 1) return `None of these models can chat. They answer ${routes.join(", ")}.`;
  const answers = `It answers ${routes.join(", ")}.`;
  if (!routes.includes("/v1/completions")) return `This model does not chat. ${answers}`;
  return `This model has no chat template, so it cannot chat unless the server is given --chat-template. ${answers}`;
}

function showPicker(hasSeveral) {
  const wanted = picker.value || sessionStorage.getItem("model");
  picker.replaceChildren(...offered.map(({ id }) => new Option(id, id, false, id === wanted)));
  picker.hidden = !hasSeveral || !offered.length;
  byId("model").hidden = !picker.hidden;
}

function offerImagesIfRead() {
  const model = offered.find(({ id }) => id === pickedModel()) ?? offered[0];
  offerImages(Boolean(model?.input_modalities?.includes("image")));
}

async function showModel() {
  const { data, models } = await servedModels();
  const names = models.map(({ name }) => name);
  const distinct = data.filter(({ id, parent }) => parent || names.includes(id));
  offered = distinct.filter(({ routes }) => routes.includes(CHAT));
  const canChat = offered.length > 0;
  showPicker(names.length > 1);
  offerImagesIfRead();
  showModelName(offered[0]?.id ?? names.join(", "));
  for (const element of document.querySelectorAll("[data-for-chat]")) element.hidden = !canChat;
  byId("no-chat").hidden = canChat;
  setText(byId("no-chat"), canChat ? "" : describeNoChat(names, data));
}

picker.onchange = () => {
  sessionStorage.setItem("model", picker.value);
  offerImagesIfRead();
};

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
