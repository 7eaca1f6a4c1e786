// Playing: the server streams frames from the newest controls.

import { FrameRate, Meter, asMilliseconds, byId, paint, rows, showProblem, stack } from "./view.js";
import { SIZE, SPEED, clamp, findPusher, render, scatter } from "./world.js";

const KEYS = {
  ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
  KeyA: [-1, 0], KeyD: [1, 0], KeyW: [0, -1], KeyS: [0, 1],
};
const PACE = 0.6; // Full speed crosses the table in a second, which is too fast to aim.
const CHUNK = 4;
const MARK_EVERY = 8; // Chunks, so about a second.
const MARKS = 10;

export class Play {
  #keys = new Set();
  #pointer = null;
  #pusher = null;
  #frames = [];
  #inputs = 0;
  #marks = []; // Their names, oldest first.
  #sentAt = new Map();
  #meters = {
    rate: new FrameRate("play-rate"),
    latency: new Meter("play-latency", asMilliseconds),
    step: new Meter("play-step", asMilliseconds),
  };

  /** Runs until `signal` is aborted. */
  async start(connection, model, signal) {
    const image = this.#newScene();
    const { session } = await connection.request("open", { model: model.name, mode: "play", inputs: { image } });
    if (signal.aborted) return connection.send("close", { session });
    Object.assign(this, { connection, session });
    const timer = setInterval(() => this.#showFrame(), 1000 / model.fps);
    signal.addEventListener("abort", () => {
      clearInterval(timer);
      connection.listeners.delete(session);
      connection.send("close", { session });
    });
    let chunks = 0;
    connection.listeners.set(session, (message) => {
      if (message.type === "error") showProblem(message);
      if (message.type !== "chunk") return;
      connection.send("ack", { session, chunks: ++chunks }); // A browser answers pings even while the page is stuck.
      this.#take(message);
    });
    this.#listen(signal);
    connection.request("stream", { session, acknowledges: true }).catch(showProblem);
    this.#steer();
  }

  #listen(signal) {
    const canvas = byId("play-view");
    const on = (target, types, change) => {
      for (const type of types) target.addEventListener(type, (event) => change(event) && this.#steer(), { signal });
    };
    on(window, ["keydown", "keyup"], (event) => {
      if (!(event.code in KEYS) || event.target.matches?.("input") || (event.type === "keydown" && (event.ctrlKey || event.metaKey))) return false;
      event.preventDefault();
      this.#keys[event.type === "keydown" ? "add" : "delete"](event.code);
      return !event.repeat;
    });
    on(canvas, ["pointerdown", "pointermove"], (event) => {
      if (event.type === "pointerdown") canvas.setPointerCapture(event.pointerId);
      else if (!this.#pointer) return false;
      this.#pointer = [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
      return event.type === "pointerdown"; // While it is held, every chunk steers anew.
    });
    on(window, ["pointerup", "pointercancel", "blur"], (event) => {
      this.#pointer = null;
      if (event.type === "blur") this.#keys.clear();
      return true;
    });
    byId("play-rewind").addEventListener("click", () => this.#rewind().catch(showProblem), { signal });
    byId("play-reset").addEventListener("click", () => this.#reset().catch(showProblem), { signal });
  }

  #newScene() {
    const picture = render(scatter());
    this.#frames = [];
    this.#pusher = findPusher(picture);
    paint(byId("play-view"), picture);
    return stack([picture], SIZE);
  }

  async #reset() {
    await this.connection.request("reset", { session: this.session, inputs: { image: this.#newScene() } });
    this.#frames = [];
    this.#marks = [];
    this.#steer();
  }

  /** The newest mark may be only a moment old, so it is passed over. */
  async #rewind() {
    if (this.#marks.length > 1) this.#marks.pop();
    if (!this.#marks.length) return;
    await this.connection.request("rewind", { session: this.session, mark: this.#marks.at(-1) });
    this.#frames = [];
    this.#steer();
  }

  #mark() {
    const free = Array.from({ length: MARKS }, (_, slot) => `${slot}`).find((name) => !this.#marks.includes(name));
    const mark = free ?? this.#marks.shift();
    this.#marks.push(mark);
    this.connection.request("mark", { session: this.session, mark }).catch(showProblem);
  }

  #steer() {
    const held = (axis) => [...this.#keys].reduce((sum, key) => sum + KEYS[key][axis], 0);
    const towards = (axis) => (this.#pointer[axis] - this.#pusher[axis]) / (SPEED * CHUNK);
    const velocity = [0, 1].map((axis) => PACE * clamp((this.#pointer && this.#pusher ? towards : held)(axis), -1, 1));
    const input = this.#inputs++;
    this.#sentAt.set(input, performance.now());
    this.connection.send("input", { session: this.session, input, inputs: { actions: Array(CHUNK).fill(velocity) } });
  }

  #take(chunk) {
    const frames = rows(chunk.outputs.frames).map((pixels) => ({ pixels }));
    frames[0].sentAt = this.#sentAt.get(chunk.input);
    for (const input of this.#sentAt.keys()) if (input <= chunk.input) this.#sentAt.delete(input);
    this.#frames = [...this.#frames.slice(-2), ...frames]; // Showing old frames would only add delay.
    this.#meters.step.add(chunk.timing.total_ms);
    this.#pusher = findPusher(frames.at(-1).pixels);
    if (this.#pointer) this.#steer();
    if (chunk.index % MARK_EVERY === 0) this.#mark();
  }

  #showFrame() {
    const frame = this.#frames.shift();
    if (!frame) return;
    paint(byId("play-view"), frame.pixels);
    this.#meters.rate.tick();
    if (frame.sentAt) this.#meters.latency.add(performance.now() - frame.sentAt);
  }
}
