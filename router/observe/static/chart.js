import { clock, el, show, svg } from "./dom.js";

const LEFT = 48, TOP = 8, BOTTOM = 20, LEAST_SPAN_S = 60;

// A round number that halves to another.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// `series` maps each line's name to a function of a point. Under the pointer, the legend shows that moment.
export function chart(box, points, series, format, target) {
  const { width, height } = box.getBoundingClientRect();
  const lines = Object.entries(series);
  const end = points.at(-1)?.time ?? Date.now() / 1000;
  const span = Math.max(LEAST_SPAN_S, end - (points[0]?.time ?? end));
  const values = points.flatMap((point) => lines.map(([, read]) => read(point) ?? 0));
  const top = ceiling(Math.max(target ? target * 1.1 : 10, ...values));
  const x = (time) => LEFT + (width - LEFT - 2) * (1 - (end - time) / span);
  const y = (value) => TOP + (height - TOP - BOTTOM) * (1 - value / top);
  const level = (value, kind) => svg("path", { class: kind, d: `M${LEFT},${y(value)}H${width}` });

  const parts = [0, top / 2, top].flatMap((value) => [
    level(value, "grid"),
    svg("text", { x: LEFT - 7, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  ["start", "middle", "end"].forEach((anchor, n) => {
    const time = end - span + (n * span) / 2;
    parts.push(svg("text", { x: x(time), y: height - 3, "text-anchor": anchor }, clock(time)));
  });
  lines.forEach(([, read], n) => {
    for (const run of runs(points, read)) {
      const d = `M${run.map((point) => `${x(point.time).toFixed(1)},${y(read(point)).toFixed(1)}`).join("L")}h0`;
      parts.push(svg("path", { class: `area series${n}`, d: `${d}V${y(0)}H${x(run[0].time)}Z` }));
      parts.push(svg("path", { class: `line series${n}`, d }));
    }
  });
  if (target) parts.push(level(target, "target"));
  show(box, [svg("svg", { role: "img", "aria-label": `${Object.keys(series).join(" and ")} over time` }, parts)]);

  const legend = () => {
    const pointed = box.pointerX == null ? null : points.find((point) => x(point.time) >= box.pointerX);
    const point = pointed ?? points.at(-1);
    const key = (kind, text) => el("span", {}, el("i", { class: `key ${kind}` }), text);
    const keys = lines.map(([name, read], n) => {
      const value = point && read(point);
      return key(`series${n}`, value == null ? name : `${name} ${format(value)}`);
    });
    if (pointed) keys.push(el("span", {}, `at ${clock(pointed.time)}`));
    else if (target) keys.push(key("target", `target ${format(target)}`));
    show(box.parentElement.querySelector(".legend"), keys);
  };
  box.onpointermove = box.onpointerleave = (event) => {
    box.pointerX = event.type === "pointermove" ? event.clientX - box.getBoundingClientRect().left : null;
    legend();
  };
  legend();
}

// A time with no requests is a gap in the line, not a zero.
function runs(points, read) {
  const found = [[]];
  for (const point of points) {
    if (read(point) == null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}
