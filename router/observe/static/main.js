import { chart } from "./chart.js";
import { $, count, el, seconds, show } from "./dom.js";
import { adapterMap, eventList, reasons, tiles, workerTable } from "./views.js";

const POLL_MS = 1000, PATIENCE_MS = 8000, KEPT_S = 900;

let overview, chosen;
const history = new Map(); // each model's points; only new ones are fetched

async function call(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`admin/${path}`, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function setState(text, level) {
  if ($("#state").textContent !== text) Object.assign($("#state"), { textContent: text, className: `pill ${level}` });
}

function remember(news) {
  for (const name of history.keys()) if (!Object.hasOwn(news, name)) history.delete(name);
  for (const [name, points] of Object.entries(news)) {
    const all = [...(history.get(name) ?? []), ...points];
    history.set(name, all.filter((point) => point.time > all.at(-1).time - KEPT_S));
  }
}

function draw() {
  if (!overview || $("main").hidden) return;
  const { models, targets } = overview;
  const model = models.find((one) => one.name === chosen) ?? models[0];
  const workers = overview.workers.filter((worker) => worker.model === model.name);
  const points = history.get(model.name) ?? [];
  show($("#models"), models.map((one) =>
    el("button", { "aria-pressed": one === model, class: one.ready ? "" : "bad" }, one.name)));
  const gpuNames = [...new Set(overview.gpus.map((gpu) => gpu.name))].join(", ");
  $("#about").textContent = `${gpuNames && `${overview.gpus.length} × ${gpuNames} · `}version ${overview.version}`;
  Object.assign($("#advice"), { hidden: !model.advice, textContent: model.advice ?? "" });
  show($("#tiles"), tiles(model, workers, points));

  const spread = (key) => ({ p95: (point) => point[key]?.p95, p50: (point) => point[key]?.p50 });
  chart($("#first-token"), points, spread("first_token_s"), seconds, targets.first_token_s);
  chart($("#output-token"), points, spread("output_token_s"), seconds, targets.output_token_s);
  chart($("#queue"), points, { queued: (point) => point.queued, running: (point) => point.in_flight }, count);

  show($("#workers"), workerTable(workers, overview.gpus));
  const { table, shown, total } = adapterMap(workers);
  $("#adapter-card").hidden = !total;
  show($("#adapters"), table);
  $("#more-adapters").textContent = shown < total ? `The ${shown} nearest a GPU, of ${total}.` : "";
  show($("#events"), eventList(overview.events));
}

function askForToken() {
  if (sessionStorage.getItem("token")) Object.assign($("#token"), { value: "", placeholder: "That token was refused" });
  sessionStorage.removeItem("token");
  setState("locked", "note");
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#token").focus();
}

async function poll() {
  if (document.hidden && overview) return setTimeout(poll, POLL_MS);
  const since = Math.max(0, ...[...history.values()].map((points) => points.at(-1)?.time ?? 0));
  try {
    overview = await call(`overview?since=${since}`);
  } catch (error) {
    if (error.status === 401) return askForToken();
    setState("not answering", "bad");
    $("main").classList.add("stale");
    return setTimeout(poll, POLL_MS);
  }
  setTimeout(poll, POLL_MS);
  remember(overview.history);
  Object.assign($("main"), { hidden: false, className: "" });
  if (overview.closed) setState(overview.closed, "warn");
  else setState(overview.ready ? "ready" : "not ready", overview.ready ? "good" : "bad");
  draw();
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("#token").value.trim());
  $("#login").hidden = true;
  poll();
};
$("#models").onclick = (event) => {
  if (event.target.matches("button")) chosen = event.target.textContent;
  draw();
};
$("#why").onsubmit = async (event) => {
  event.preventDefault();
  try {
    const { requests } = await call(`requests/${encodeURIComponent($("#request-id").value.trim())}`);
    show($("#reasons"), reasons(requests[0]));
  } catch (error) {
    show($("#reasons"), [el("p", { class: "bad" }, error.message)]);
  }
};
addEventListener("resize", draw);
poll();
