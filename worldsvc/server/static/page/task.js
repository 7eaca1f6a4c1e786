// The view Give a task: the model's policy drives the simulator in this page, in lock-step.

import { advance, COLOURS, scatter, touches } from "../world.js";
import { draw } from "../worldsvc.js";
import { act, report, requireConnection } from "./actions.js";
import { randomText, Saved } from "./store.js";
import { isTabletop, picture } from "./tabletop.js";
import { asMilliseconds, byId, Meter, setText, sleep } from "./view.js";

const MOST_STEPS = 15;
const FRAME_MS = 60; // Slower than the world's own pace, so that the eye can compare the two pictures.

/** As the model's tokenizer splits a text: into words, and runs of punctuation. */
const tokensOf = (text) => text.toLowerCase().match(/[\p{L}\p{M}\p{N}_]+|[^\p{L}\p{M}\p{N}_\s]+/gu) ?? [];
const inWords = (colours) => `the ${new Intl.ListFormat("en").format(colours)} disc${colours.length > 1 ? "s" : ""}`;

export class Task {
  #client;
  #scene;
  #run = new AbortController();
  #running = Promise.resolve();
  #opening = new Saved(sessionStorage, "task"); // The run's `open`. Sending it again finds its session, after a reload too.
  #latency = new Meter("task-latency", asMilliseconds);
  #form = byId("task-form");

  constructor(client) {
    this.#client = client;
    act(this.#form, () => this.#submit(this.#form.elements.prompt.value));
    act(byId("task-new"), () => this.#newScene());
    this.#newScene();
    this.#running = this.#closeSession();
  }

  get isOffered() {
    return this.#client.models.some(isTabletop);
  }

  update() {
    if (this.#client.state !== "connected") this.#latency.clear();
  }

  closeSessions() {
    this.#run.abort();
    return this.#running;
  }

  #newScene() {
    this.#run.abort();
    this.#scene = scatter();
    for (const id of ["task-truth", "task-prediction"]) draw(byId(id), picture(this.#scene));
    setText(byId("task-outcome"), "Name the red, the green or the blue disc.");
  }

  #submit(prompt) {
    requireConnection(this.#client);
    const model = this.#client.models.find(isTabletop);
    const most = model.modes.policy.inputs.prompt.max_tokens;
    const count = tokensOf(prompt).length;
    if (count > most)
      throw new Error(`The model reads only ${most} words and punctuation marks, and this task has ${count}.`);
    this.#run.abort();
    this.#run = new AbortController();
    const { signal } = this.#run;
    const say = (text) => signal.aborted || setText(byId("task-outcome"), `“${prompt}”: ${text}`);
    const fail = (error) => {
      say("it failed.");
      report(error, this.#form);
    };
    say("working…");
    this.#running = this.#running
      .then(() => this.#carryOut(model, prompt, signal))
      .then(say, fail)
      .then(() => this.#closeSession());
  }

  /** The outcome. The page cannot know which of the named discs is meant, so it tells which one the model reaches. */
  async #carryOut(model, prompt, signal) {
    const touched = () => COLOURS.filter((_, index) => touches(this.#scene, index));
    const named = COLOURS.filter((colour) => tokensOf(prompt).includes(colour));
    const goals = (named.length ? named : COLOURS).filter((colour) => !touched().includes(colour));
    if (!goals.length) return `it is at ${inWords(touched())} already.`;
    this.#opening.value = { model: model.name, mode: "policy", prompt, token: randomText() };
    const session = await this.#client.open(this.#opening.value);
    for await (const _ of this.#moves(session, signal)) {
      const reached = touched().filter((colour) => goals.includes(colour));
      if (reached.length) return `reached ${inWords(reached)}.`;
    }
    return touched().length ? `out of time, at ${inWords(touched())}.` : "out of time.";
  }

  /** It yields after each action. */
  async *#moves(session, signal) {
    let seen = [picture(this.#scene)];
    for (let step = 0; step < MOST_STEPS; step++) {
      const asked = performance.now();
      const chunk = await session.step({ image: seen, state: this.#scene[0], return_frames: true });
      this.#latency.add(performance.now() - asked);
      seen = [];
      for (const [index, action] of chunk.outputs.actions.rows().entries()) {
        if (signal.aborted) return;
        this.#scene = advance(this.#scene, action.data);
        seen.push(picture(this.#scene));
        draw(byId("task-truth"), seen.at(-1));
        draw(byId("task-prediction"), chunk.frames[index]);
        yield;
        await sleep(FRAME_MS);
      }
    }
  }

  async #closeSession() {
    if (!this.#opening.value) return;
    const session = await this.#client.open(this.#opening.value).catch(() => null);
    await session?.close().catch(() => {});
    this.#opening.value = null;
  }
}
