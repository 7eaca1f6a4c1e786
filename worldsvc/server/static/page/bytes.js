// Showing bytes, and what they are made of.

import { element } from "./view.js";

const PALETTE = ["#7c9cff", "#3ecf8e", "#f0b24a", "#e8749b", "#54c7dd", "#b08cf2", "#c7cf5a", "#e88a5c"];
const colours = new Map();

export const total = (byName) => Object.values(byName).reduce((a, b) => a + b, 0);

export function formatBytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A bar and its legend, from bytes by name. */
export function breakdown(parts) {
  const entries = Object.entries(parts).sort(([, a], [, b]) => b - a);
  const line = ([name, bytes]) => element("li", {}, swatch(name), name, element("span", {}, formatBytes(bytes)));
  return [
    element("div", { className: "bar" }, ...entries.map(([name, bytes]) => swatch(name, bytes))),
    element("ul", { className: "legend" }, ...entries.map(line)),
  ];
}

/** A name keeps its colour wherever it appears. */
function swatch(name, grow) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size % PALETTE.length]);
  const node = element("i", {});
  node.style.background = colours.get(name);
  if (grow) node.style.flexGrow = grow;
  return node;
}
