// Small helpers for drawing. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Setting the same text again would end a selection in it, and make a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

/** Makes `nodes` the children, and leaves those that are in their place alone, so they keep their focus. */
export function arrange(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

export function showProblem(text) {
  byId("problem").hidden = !text;
  byId("problem-text").textContent = text;
}

export const asMilliseconds = (value) => `${value.toFixed(0)} ms`;

/** Shows the mean of recent readings. */
export class Meter {
  #node;
  #format;
  #count;
  #readings = [];

  constructor(id, format, count = 30) {
    this.#node = byId(id);
    this.#format = format;
    this.#count = count;
  }

  add(reading) {
    this.#readings = [...this.#readings, reading].slice(-this.#count);
    setText(this.#node, this.#format(this.#readings.reduce((a, b) => a + b) / this.#readings.length));
  }

  clear() {
    this.#readings = [];
    setText(this.#node, "–");
  }
}
