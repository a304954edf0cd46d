import { bar, clock, count, el, percent, seconds } from "./dom.js";

const LEVELS = { ready: "good", starting: "note", draining: "warn", backoff: "bad", failed: "bad" };
const TIERS = { disk: "back on disk", host: "in host memory", gpu: "on the GPU", running: "running" }; // nearest last
const RECENT_POINTS = 15;
const MOST_ADAPTERS = 120;

export function tiles(model, workers, points) {
  const recent = points.slice(-RECENT_POINTS);
  const sum = (key) => recent.reduce((total, point) => total + point[key], 0);
  const rate = (key) => count(sum(key) / (sum("span_s") || 1));
  const share = (part, whole) => (sum(whole) ? `${Math.floor((1000 * sum(part)) / sum(whole)) / 10}%` : "–");
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const running = workers.reduce((total, worker) => total + worker.in_flight, 0);
  const met = sum("within_target") / sum("judged");
  const tile = (name, value, detail, level = "") =>
    el("div", { class: "card" },
      el("span", { class: "dim" }, name), el("strong", { class: level }, value), el("small", { class: "dim" }, detail));
  return [
    tile("Within target", share("within_target", "judged"), "in the last 30 s",
      met >= 0.95 ? "good" : met >= 0.8 ? "warn" : met >= 0 ? "bad" : ""),
    tile("Requests a second", rate("requests"), `${count(sum("faults"))} failed`, sum("faults") ? "bad" : ""),
    tile("Tokens a second", rate("output_tokens"), "made by all workers"),
    tile("Queued", count(model.queued), `${count(running)} running`),
    tile("Adapter hits", share("adapter_hits", "adapter_requests"), "already on the GPU"),
    tile("Workers ready", `${ready} of ${workers.length}`, `engine: ${model.engine}`,
      ready === workers.length ? "" : ready ? "warn" : "bad"),
  ];
}

function meter(used, most, text, warns = true) {
  if (used == null) return null;
  return el("div", { class: "meter" }, most ? bar(used / most, warns) : null, el("span", {}, text));
}

export function workerTable(workers, gpus) {
  const outOf = (used, most) => meter(used, most, most ? `${used} / ${most}` : `${used}`);
  const gib = (bytes) => Math.round(bytes / 2 ** 30);
  const eachGpu = (draw) => (worker) => {
    const lines = gpus.filter((gpu) => worker.gpu_uuids.includes(gpu.uuid)).map(draw).filter(Boolean);
    return lines.length ? lines : null;
  };
  const columns = Object.entries({
    Worker: (w) => el("span", { title: w.url ?? `pid ${w.pid}` }, w.id),
    State: (w) => el("span", { class: `pill ${LEVELS[w.state]}` }, w.state),
    Running: (w) => outOf(w.in_flight, w.max_batch_size),
    "KV cache": (w) => w.kv_cache_tokens && meter(w.kv_used_tokens, w.kv_cache_tokens, percent(w.kv_used_tokens / w.kv_cache_tokens)),
    "Adapter slots": (w) => w.gpu_slots && outOf(w.adapter_tiers.running.length, w.gpu_slots),
    GPU: eachGpu((gpu) => el("div", { title: `${gpu.name}, ${gpu.uuid}` }, gpu.label)),
    Busy: eachGpu((gpu) => meter(gpu.utilization, 1, percent(gpu.utilization), false)),
    Memory: eachGpu((gpu) => gpu.memory_total_bytes && el("div", {}, `${gib(gpu.memory_used_bytes)} / ${gib(gpu.memory_total_bytes)} GiB`)),
    Power: eachGpu((gpu) => gpu.power_watts && el("div", {}, `${Math.round(gpu.power_watts)} W`)),
    Served: (w) => count(w.served),
    Restarts: (w) => (w.url ? null : el("span", { class: w.restarts ? "warn" : "dim" }, w.restarts)),
  }).filter(([, cell]) => workers.some((worker) => cell(worker) != null));
  const rows = workers.flatMap((worker) => [
    el("tr", {}, columns.map(([, cell]) => el("td", {}, cell(worker)))),
    worker.error && worker.state !== "ready"
      ? el("tr", { class: "error bad" }, el("td", { colspan: columns.length }, worker.error))
      : null,
  ]);
  return [el("thead", {}, el("tr", {}, columns.map(([name]) => el("th", {}, name)))), el("tbody", {}, rows)];
}

// A row for each worker and a column for each adapter. Where there are too many, those nearest a GPU are kept.
export function adapterMap(workers) {
  const nearness = new Map();
  const places = workers.map((worker) => {
    const tiers = new Map();
    Object.keys(TIERS).forEach((tier, rank) => {
      for (const name of worker.adapter_tiers[tier]) {
        tiers.set(name, tier);
        nearness.set(name, Math.max(rank, nearness.get(name) ?? 0));
      }
    });
    return tiers;
  });
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const all = [...nearness.keys()].sort((a, b) => nearness.get(b) - nearness.get(a) || byName(a, b));
  const names = all.slice(0, MOST_ADAPTERS).sort(byName);
  const cell = (name, tier) =>
    el("td", {}, el("i", tier ? { class: `cell ${tier}`, title: `${name}: ${TIERS[tier]}` } : { class: "cell" }));
  const head = el("tr", {}, el("td"), names.map((name) => el("th", { title: name }, el("span", {}, name))));
  const rows = workers.map((worker, n) =>
    el("tr", {}, el("th", {}, worker.id), names.map((name) => cell(name, places[n].get(name)))));
  return { table: [el("thead", {}, head), el("tbody", {}, rows)], shown: names.length, total: all.length };
}

export const eventList = (events) =>
  events.map((event) =>
    el("li", {}, el("i", { class: event.level }), el("time", { class: "dim" }, clock(event.time)), el("span", {}, event.text)));

export function reasons(request) {
  const { worker, adapter, adapter_tier: tier } = request;
  const story = [
    worker ? `Went to ${worker} after ${seconds(request.wait_s)}` : `Waited ${seconds(request.wait_s)}`,
    request.attempts.length > 1 && `tried ${request.attempts.join(", then ")}`,
    tier && `${adapter} was ${tier === "disk" ? "on disk" : TIERS[tier]}`,
    request.cached_tokens && `about ${count(request.cached_tokens)} prompt tokens were cached`,
  ];
  const costs = Object.entries(request.costs_s ?? {}).sort((a, b) => a[1] - b[1]);
  const most = Math.max(1e-9, ...costs.map(([, cost]) => cost));
  const format = request.policy === "cost" ? seconds : count;
  return [
    el("p", {}, `${story.filter(Boolean).join("; ")}. Outcome: ${request.outcome}.`),
    ...costs.map(([name, cost]) =>
      el("div", { class: name === worker ? "meter" : "meter dim" },
        el("span", {}, name), bar(Math.max(0, cost) / most), el("span", {}, format(cost)))),
  ];
}
