// One stretch of play: a session's stream on the canvas, steered by the visitor, until it is stopped.

import { Controls, Screen } from "../worldsvc.js";
import { aimAtPointer, isTabletop } from "./tabletop.js";
import { asMilliseconds, byId, Meter } from "./view.js";

const LARGEST_RAW_PIXELS = 128 * 128;

export class Playback {
  session;
  /** Null until the stream has begun. */
  controls = null;
  hasDrawn = false;
  #listener;
  #screen;
  #stream = null;
  #isStopped = false;
  #lastDrawn = null;
  #meters = {
    rate: new Meter("play-rate", (interval) => (1000 / interval).toFixed(0)),
    latency: new Meter("play-latency", asMilliseconds, 1),
    step: new Meter("play-step", asMilliseconds),
    chunk: new Meter("play-chunk", String, 1),
  };

  /** `listener` has `onframe(frame)`, and `onend(error)` for an end that `stop` did not ask for. */
  constructor(session, listener) {
    this.session = session;
    this.#listener = listener;
    this.#screen = new Screen(byId("play-view"), session.model.fps);
    this.#screen.ondraw = (chunk, index) => this.#noteDrawn(chunk, index);
    const end = (error) => this.#isStopped || listener.onend(error);
    this.#play().then(end, end);
  }

  stop() {
    this.#isStopped = true;
    this.#stream?.stop().catch(() => {}); // If the session is gone, its next use will say so.
    this.suspend();
  }

  /** No frames are coming, so the meters would be stale. */
  suspend() {
    this.#screen.clear();
    this.#lastDrawn = null;
    for (const meter of Object.values(this.#meters)) meter.clear();
  }

  async #play() {
    const canvas = byId("play-view");
    const [height, width] = this.session.mode.outputs.frames.shape;
    const format = height * width > LARGEST_RAW_PIXELS ? "jpeg" : "raw";
    this.#stream = await this.session.stream({ format, partial: true });
    if (this.#isStopped) return this.#stream.stop();
    this.controls = new Controls(this.#stream, canvas);
    if (isTabletop(this.session.model)) aimAtPointer(this.#stream, this.controls, canvas);
    for await (const chunk of this.#stream) {
      this.#screen.show(chunk);
      if (!chunk.partial) this.#meters.step.add(chunk.timing.total_ms);
    }
  }

  #noteDrawn(chunk, index) {
    if (this.#isStopped) return;
    const now = performance.now();
    const pressedAt = index === 0 && this.controls.pressedAt(chunk);
    if (pressedAt) this.#meters.latency.add(now - pressedAt);
    if (this.#lastDrawn !== null) this.#meters.rate.add(now - this.#lastDrawn);
    this.#meters.chunk.add(chunk.index);
    this.#lastDrawn = now;
    this.hasDrawn = true;
    this.#listener.onframe(chunk.frames[index]);
  }
}
