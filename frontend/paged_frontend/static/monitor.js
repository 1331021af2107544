// Shows the workers and the plots, from a sample of /metrics each second.

import { metrics } from "./api.js";
import { byId, setText } from "./dom.js";

const SAMPLE_MS = 1000;
const PLOT_WIDTH = 60; // in samples. These two are the viewBox in index.html
const PLOT_HEIGHT = 20;

function kvUse({ free_blocks, total_blocks }) {
  return total_blocks ? 100 * (1 - free_blocks / total_blocks) : 0;
}

function throughput(now, before) {
  if (!before) return 0;
  const tokens = Math.max(now.generated_tokens - before.generated_tokens, 0); // a restart resets the counter
  return (1000 * tokens) / (now.time - before.time);
}

function rounded(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/** Adds a plot whose scale reaches at least `leastTop`. Returns the listener that gives it each sample. */
function addPlot({ title, measure, unit = "", leastTop }) {
  const figure = byId("plot").content.firstElementChild.cloneNode(true);
  const values = [];
  figure.querySelector("span").textContent = title;
  byId("plots").append(figure);
  return (now, before) => {
    values.push(now ? measure(now, before) : 0);
    if (values.length > PLOT_WIDTH + 1) values.shift();
    const top = Math.max(leastTop, ...values);
    const left = PLOT_WIDTH + 1 - values.length;
    const yOf = (value) => PLOT_HEIGHT - 0.5 - ((PLOT_HEIGHT - 2) * value) / top; // with room for the line's width
    const line = values.map((value, index) => `${left + index},${yOf(value)}`).join(" ");
    const area = `${left},${PLOT_HEIGHT} ${line} ${PLOT_WIDTH},${PLOT_HEIGHT}`;
    figure.querySelector("b").textContent = now ? rounded(values.at(-1)) + unit : "–";
    figure.querySelector("polyline").setAttribute("points", line);
    figure.querySelector("polygon").setAttribute("points", area);
  };
}

const listeners = [
  addPlot({ title: "Tokens/s", measure: throughput, leastTop: 10 }),
  addPlot({ title: "KV use", measure: kvUse, unit: "%", leastTop: 5 }),
  addPlot({ title: "Running", measure: (now) => now.running, leastTop: 4 }),
  addPlot({ title: "Queued", measure: (now) => now.waiting, leastTop: 4 }),
];

/** The listener is called with each sample and the one before it. A sample is null if the server did not answer. */
export function onSample(listener) {
  listeners.push(listener);
}

function describeWorker(worker) {
  switch (worker.state) {
    case "ready": {
      const details = [`${worker.running} running`, `KV ${rounded(kvUse(worker))}%`];
      if (worker.pid) details.unshift(`pid ${worker.pid}`);
      if (worker.standby_pid) details.push(`standby ${worker.standby_pid}`);
      return details.join(" · ");
    }
    case "loading":
      return "loading the model";
    case "draining":
      return "finishing or handing over its requests";
    default:
      return worker.reason ?? "not answering";
  }
}

function showWorkers(workers) {
  const list = byId("workers");
  while (list.children.length > workers.length) list.lastElementChild.remove();
  while (list.children.length < workers.length) list.append(byId("worker").content.cloneNode(true));
  workers.forEach((worker, index) => {
    const item = list.children[index];
    const [state, endpoint, detail] = item.children;
    item.dataset.state = worker.state;
    endpoint.title = worker.endpoint;
    setText(state, worker.state);
    setText(endpoint, (worker.model_name ?? worker.endpoint).split("/").at(-1));
    setText(detail, describeWorker(worker));
  });
}

async function takeSample() {
  const sample = await metrics();
  const ready = sample.workers.filter((worker) => worker.state === "ready").length;
  return { ...sample, ready, time: performance.now() };
}

async function watch(before) {
  const now = await takeSample().catch(() => null);
  setTimeout(watch, SAMPLE_MS, now);
  setText(byId("health"), now ? `${now.ready} ready · ${now.resumes} resumed` : "the server is not answering");
  showWorkers(now?.workers ?? []);
  for (const listener of listeners) listener(now, before);
}

watch();
