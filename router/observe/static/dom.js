// Strings only ever become text nodes and attributes, so no name can be read as HTML.

export const $ = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// What has not changed is left alone, so that selections, focus and tooltips last.
export function show(parent, children) {
  children.forEach((child, at) => {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export function bar(share, warns = false) {
  const filled = el("i");
  filled.style.width = `${Math.round(100 * Math.min(1, share))}%`;
  return el("div", { class: warns && share >= 0.95 ? "bar full" : "bar" }, filled);
}

const digits = (value) => String(Number(value.toPrecision(3)));
export const count = (value) => (value >= 100 ? Math.round(value).toLocaleString("en") : digits(value));
export const seconds = (value) =>
  value >= 1 ? `${digits(value)} s` : `${digits(Math.round(value * 1e4) / 10)} ms`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const clock = (unixS) => new Date(unixS * 1000).toLocaleTimeString("en-GB");
