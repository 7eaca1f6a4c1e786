// Steering a stream by keyboard and mouse, from the controls that its model describes.

import type { Stream } from "./stream.js";
import type { Chunk, Control, Field } from "./types.js";

const FULL_TURN_PIXELS = 120; // Moving the mouse this far between two chunks turns as fast as a key does.

type Position = { up: number; right: number };

/** It listens until the stream ends. However briefly a key is down, it stays down until a chunk has used it. */
export class Controls {
  #stream: Stream;
  #fields: [string, Field][];
  #held = new Set<string>();
  #unusedPresses: { code: string; input: number; at: number }[] = [];
  #pressTimes = new WeakMap<Chunk, number>();
  #axes: Record<string, number> = {};
  #mouse: Position = { up: 0, right: 0 }; // The sum of all its moves,
  #usedMouse = this.#mouse; // and of those that chunks have used.
  #sentMouse = new Map<number, Position>(); // By the input's number.

  /** Dragging on the canvas looks around, and a double click there takes the mouse, as a game would. */
  constructor(stream: Stream, canvas: HTMLCanvasElement) {
    this.#stream = stream;
    this.#fields = Object.entries(stream.session.mode.inputs).filter(([, field]) => field.controls.length);
    const controls = this.#fields.flatMap(([, field]) => field.controls);
    stream.addEventListener("chunk", (event) => this.#noteUsed((event as CustomEvent<Chunk>).detail));
    stream.addEventListener("restart", () => this.#push());
    this.#listenToKeys(controls.flatMap((control) => [...control.keys, ...control.opposite_keys]));
    if (controls.some(({ pointer }) => pointer)) this.#listenToMouse(canvas);
    this.#push();
  }

  /** For buttons on a screen. `code` is a `KeyboardEvent.code`. */
  press(code: string): void {
    if (this.#held.has(code)) return;
    this.#held.add(code);
    this.#unusedPresses.push({ code, input: this.#push(), at: performance.now() });
  }

  release(code: string): void {
    if (this.#held.delete(code)) this.#push();
  }

  /** For a stick: by a control's name, how far it is pushed, from -1 to 1. Those left out are 0. */
  setAxes(axes: Record<string, number>): void {
    this.#axes = axes;
    this.#push();
  }

  /** If this chunk is the first to show a key, when that key went down, as `performance.now()` counts. */
  pressedAt(chunk: Chunk): number | undefined {
    return this.#pressTimes.get(chunk);
  }

  #push(): number {
    if (!this.#fields.length) return -1;
    const input = this.#stream.push(Object.fromEntries(this.#fields.map(([name, field]) => [name, this.#read(field)])));
    if (this.#mouse !== this.#usedMouse) this.#sentMouse.set(input, this.#mouse);
    return input;
  }

  #read({ controls, one_hot, shape }: Field): unknown {
    const values = controls.map((control) => this.#value(control));
    const row = one_hot ? values.map((_, index) => Number(index === values.indexOf(1))) : values;
    return shape.slice(0, -1).reduceRight<unknown>((inner, length) => Array(length).fill(inner), row);
  }

  #value({ name, keys, opposite_keys, pointer, scale }: Control): number {
    const isDown = (code: string) => this.#held.has(code) || this.#unusedPresses.some((press) => press.code === code);
    const byKeys = Number(keys.some(isDown)) - Number(opposite_keys.some(isDown));
    const byMouse = pointer ? (this.#mouse[pointer] - this.#usedMouse[pointer]) / FULL_TURN_PIXELS : 0;
    return scale * Math.max(-1, Math.min(1, byKeys + byMouse + (this.#axes[name] ?? 0)));
  }

  #noteUsed(chunk: Chunk): void {
    const used = chunk.input ?? -1;
    const firstPress = this.#unusedPresses.find(({ input }) => input <= used);
    const mouse = this.#sentMouse.get(used);
    if (firstPress) this.#pressTimes.set(chunk, firstPress.at);
    this.#unusedPresses = this.#unusedPresses.filter(({ input }) => input > used);
    this.#usedMouse = mouse ?? this.#usedMouse;
    for (const input of this.#sentMouse.keys()) if (input <= used) this.#sentMouse.delete(input);
    if (firstPress || mouse) this.#push();
  }

  #listenToKeys(codes: string[]): void {
    const options = { signal: this.#stream.signal };
    const onKeyDown = (event: KeyboardEvent) => {
      if (!codes.includes(event.code) || isForThePage(event)) return;
      event.preventDefault();
      this.press(event.code);
    };
    const releaseAll = () => {
      for (const code of this.#held) this.release(code);
    };
    addEventListener("keydown", onKeyDown, options);
    addEventListener("keyup", (event) => this.release(event.code), options);
    addEventListener("blur", releaseAll, options);
  }

  #listenToMouse(canvas: HTMLCanvasElement): void {
    const { signal } = this.#stream;
    const isLocked = () => document.pointerLockElement === canvas;
    const onMove = (event: PointerEvent) => {
      if (!event.buttons && !isLocked()) return;
      this.#mouse = { up: this.#mouse.up - event.movementY, right: this.#mouse.right + event.movementX };
      this.#push();
    };
    canvas.addEventListener("dblclick", () => canvas.requestPointerLock?.()?.catch(() => {}), { signal });
    canvas.addEventListener("pointerdown", (event) => isLocked() || canvas.setPointerCapture(event.pointerId), {
      signal,
    });
    canvas.addEventListener("pointermove", onMove, { signal });
    signal.addEventListener("abort", () => isLocked() && document.exitPointerLock());
  }
}

/** Typing, a shortcut, or pressing a button by keyboard. */
function isForThePage(event: KeyboardEvent): boolean {
  const isIn = (selector: string) => event.target instanceof Element && event.target.matches(selector);
  const pressesButton = ["Space", "Enter"].includes(event.code) && isIn("button, a, summary");
  const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
  return event.defaultPrevented || isShortcut || pressesButton || isIn("input, select, textarea, [contenteditable]");
}
