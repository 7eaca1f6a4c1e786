// Small helpers for drawing. Text only ever enters the page as text nodes.

import { NdArray } from "./msgpack.js";

export const byId = (id) => document.getElementById(id);
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export function showProblem(error) {
  Object.assign(byId("problem"), { textContent: error?.message ?? "", hidden: !error });
}

export function paint(canvas, rgb) {
  const image = new ImageData(canvas.width, canvas.height);
  for (let index = 0; index < image.data.length; index++) {
    image.data[index] = index % 4 === 3 ? 255 : rgb[index - (index >> 2)];
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** The rows of an array, along its first axis. */
export function rows({ shape, values }) {
  const size = values.length / shape[0];
  return Array.from({ length: shape[0] }, (_, row) => values.subarray(row * size, (row + 1) * size));
}

export function stack(frames, side) {
  const values = new Uint8Array(frames.length * frames[0].length);
  frames.forEach((frame, index) => values.set(frame, index * frame.length));
  return new NdArray("|u1", [frames.length, side, side, 3], values);
}

/** Shows the mean of recent readings. */
export class Meter {
  #readings = [];

  constructor(id, format) {
    Object.assign(this, { id, format });
  }

  add(reading) {
    this.#readings = [...this.#readings.slice(-29), reading];
    byId(this.id).textContent = this.format(this.#readings.reduce((a, b) => a + b) / this.#readings.length);
  }
}

export const asMilliseconds = (mean) => `${mean.toFixed(0)} ms`;

export class FrameRate extends Meter {
  #last = -Infinity;

  constructor(id) {
    super(id, (interval) => (1000 / interval).toFixed(0));
  }

  tick() {
    const now = performance.now();
    if (now - this.#last < 1000) this.add(now - this.#last); // A longer gap is a pause.
    this.#last = now;
  }
}
