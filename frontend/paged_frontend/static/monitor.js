// The workers and the plots, from /metrics once a second. That route needs no key.

const $ = (id) => document.getElementById(id);
const POINTS = 61; // the plots' viewBox is 60 by 20

const kvUse = ({ free_blocks, total_blocks }) => (total_blocks ? 100 * (1 - free_blocks / total_blocks) : 0);
const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

function throughput(now, before) {
  return before ? Math.max(0, (1000 * (now.generated_tokens - before.generated_tokens)) / (now.time - before.time)) : 0;
}

function plot(title, measure, { unit = "", leastTop }) {
  const figure = $("plot").content.firstElementChild.cloneNode(true);
  const values = [];
  figure.querySelector("span").textContent = title;
  $("plots").append(figure);
  return (now, before) => {
    values.push(now ? measure(now, before) : 0);
    if (values.length > POINTS) values.shift();
    const top = Math.max(leastTop, ...values);
    const left = POINTS - values.length;
    const points = values.map((value, i) => `${left + i},${19.5 - (18 * value) / top}`).join(" ");
    figure.querySelector("b").textContent = now ? rounded(values.at(-1)) + unit : "–";
    figure.querySelector("polyline").setAttribute("points", points);
    figure.querySelector("polygon").setAttribute("points", `${left},20 ${points} 60,20`);
  };
}

const plots = [
  plot("Tokens/s", throughput, { leastTop: 10 }),
  plot("KV use", kvUse, { unit: "%", leastTop: 5 }),
  plot("Running", (now) => now.running, { leastTop: 4 }),
  plot("Queued", (now) => now.waiting, { leastTop: 4 }),
];

/** Leaves an unchanged element alone, so that a pid can be selected and a screen reader stays quiet. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showWorkers(workers) {
  const list = $("workers");
  while (list.children.length > workers.length) list.lastElementChild.remove();
  while (list.children.length < workers.length) list.append($("worker").content.cloneNode(true));
  workers.forEach((worker, i) => {
    const [state, endpoint, detail] = list.children[i].children;
    const load = `pid ${worker.pid} · ${worker.running} running · KV ${rounded(kvUse(worker))}%`;
    list.children[i].dataset.state = worker.state;
    endpoint.title = worker.endpoint;
    setText(state, worker.state);
    setText(endpoint, worker.endpoint.split("/").at(-1));
    setText(detail, { ready: load, draining: "handing over its requests", down: "not answering" }[worker.state]);
  });
}

async function sample() {
  const options = { headers: { Accept: "application/json" }, signal: AbortSignal.timeout(5000) };
  const response = await fetch("metrics", options);
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const metrics = await response.json();
  const ready = metrics.workers.filter((worker) => worker.state === "ready").length;
  return { ...metrics, ready, time: performance.now() };
}

const listeners = [...plots];

/** It is called with each sample and the one before. A sample is null if the server did not answer. */
export function onSample(listener) {
  listeners.push(listener);
}

async function watch(before) {
  const now = await sample().catch(() => null);
  setTimeout(watch, 1000, now);
  setText($("health"), now ? `${now.ready} ready · ${now.resumes} resumed` : "the server is not answering");
  showWorkers(now?.workers ?? []);
  for (const listener of listeners) listener(now, before);
}

watch();
