// Steering a stream by keyboard and mouse, from the controls that its model describes.

import type { Stream } from "./stream.js";
import type { Chunk, Control, Field } from "./types.js";

const FULL_TURN_PIXELS = 120; // Moving the mouse this far between two chunks turns as fast as a key does.

/** `input` is the number of the first input that held it. */
type Press = { code: string; at: number; input: number };
type Position = { up: number; right: number };

/** It listens until the stream ends. However briefly a key is down, it stays down until a step has taken it. */
export class Controls {
  #stream: Stream;
  #fields: [string, Field][];
  #held = new Set<string>();
  #unusedPresses: Press[] = [];
  #unshownPresses: Press[] = [];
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
    stream.addEventListener("taken", (event) => this.#noteUsed((event as CustomEvent<number | null>).detail ?? -1));
    stream.addEventListener("chunk", (event) => this.#noteShown((event as CustomEvent<Chunk>).detail));
    stream.addEventListener("restart", () => this.#push());
    this.#listenToKeys(controls.flatMap((control) => [...control.keys, ...control.opposite_keys]));
    if (controls.some(({ pointer }) => pointer)) this.#listenToMouse(canvas);
    this.#push();
  }

  /** For buttons on a screen. `code` is a `KeyboardEvent.code`. */
  press(code: string): void {
    if (this.#held.has(code)) return;
    this.#held.add(code);
    const press = { code, at: performance.now(), input: Infinity };
    this.#unusedPresses.push(press);
    this.#unshownPresses.push(press);
    this.#push();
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

  #push(): void {
    if (!this.#fields.length) return;
    const waiting = this.#waitingPresses();
    const pressed = this.#unusedPresses.filter((press) => !waiting.includes(press));
    const held = [...this.#held].filter((code) => !waiting.some((press) => press.code === code));
    const down = new Set([...held, ...pressed.map(({ code }) => code)]);
    const inputs = Object.fromEntries(this.#fields.map(([name, field]) => [name, this.#read(field, down)]));
    const input = this.#stream.push(inputs);
    for (const press of pressed) press.input = Math.min(press.input, input);
    if (this.#mouse !== this.#usedMouse) this.#sentMouse.set(input, this.#mouse);
  }

  /** The newest press waits for the next step if it would cancel an earlier one. Older such presses are dropped. */
  #waitingPresses(): Press[] {
    const unused = this.#unusedPresses;
    const isUnsent = (press: Press) => press.input === Infinity;
    const cancels = (press: Press) => unused.some((other) => !isUnsent(other) && this.#exclude(other.code, press.code));
    const waiting = unused.filter((press) => isUnsent(press) && cancels(press));
    const isKept = (press: Press) => !waiting.slice(0, -1).includes(press);
    this.#unusedPresses = unused.filter(isKept);
    this.#unshownPresses = this.#unshownPresses.filter(isKept);
    return waiting.slice(-1);
  }

  /** Whether two keys cannot both count in one step. */
  #exclude(one: string, other: string): boolean {
    const areOpposite = ({ keys, opposite_keys }: Control) =>
      (keys.includes(one) && opposite_keys.includes(other)) || (keys.includes(other) && opposite_keys.includes(one));
    return this.#fields.some(([, { controls, one_hot }]) => {
      const [first, second] = [one, other].map((code) => controls.find(({ keys }) => keys.includes(code)));
      return controls.some(areOpposite) || (one_hot && first && second && first !== second);
    });
  }

  #read({ controls, one_hot, shape }: Field, down: Set<string>): unknown {
    const values = controls.map((control) => this.#value(control, down));
    const row = one_hot ? values.map((_, index) => Number(index === values.indexOf(1))) : values;
    return shape.slice(0, -1).reduceRight<unknown>((inner, length) => Array(length).fill(inner), row);
  }

  #value({ name, keys, opposite_keys, pointer, scale }: Control, down: Set<string>): number {
    const isDown = (code: string) => down.has(code);
    const byKeys = Number(keys.some(isDown)) - Number(opposite_keys.some(isDown));
    const byMouse = pointer ? (this.#mouse[pointer] - this.#usedMouse[pointer]) / FULL_TURN_PIXELS : 0;
    return scale * Math.max(-1, Math.min(1, byKeys + byMouse + (this.#axes[name] ?? 0)));
  }

  /** The server would go on with the same input, so it gets one without what has been used. */
  #noteUsed(used: number): void {
    const hasUsedPress = this.#unusedPresses.some(({ input }) => input <= used);
    const mouse = this.#sentMouse.get(used);
    this.#unusedPresses = this.#unusedPresses.filter(({ input }) => input > used);
    this.#usedMouse = mouse ?? this.#usedMouse;
    for (const input of this.#sentMouse.keys()) if (input <= used) this.#sentMouse.delete(input);
    if (hasUsedPress || mouse) this.#push();
  }

  #noteShown(chunk: Chunk): void {
    const used = chunk.input ?? -1;
    const first = this.#unshownPresses.find(({ input }) => input <= used);
    if (first) this.#pressTimes.set(chunk, first.at);
    this.#unshownPresses = this.#unshownPresses.filter(({ input }) => input > used);
    this.#noteUsed(used); // A slow reader gets no `taken`.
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
