// Giving a task: the model's policy drives the simulator in this page, in lock-step.

import { FrameRate, Meter, asMilliseconds, byId, paint, rows, showProblem, sleep, stack } from "./view.js";
import { COLOURS, SIZE, advance, render, scatter, touches } from "./world.js";

const MOST_STEPS = 15;
const FRAME_MS = 60; // Slower than the world's own pace, so that the eye can compare the two pictures.

export class Task {
  #scene;
  #run = 0; // Counting on ends the run in progress.
  #rate = new FrameRate("task-rate");
  #latency = new Meter("task-latency", asMilliseconds);

  async start(connection, model, signal) {
    const { session } = await connection.request("open", { model: model.name, mode: "policy" });
    if (signal.aborted) return connection.send("close", { session });
    Object.assign(this, { connection, session });
    signal.addEventListener("abort", () => {
      this.#run++;
      connection.send("close", { session });
    });
    const submit = (event) => {
      event.preventDefault();
      this.#carryOut(byId("task-prompt").value).catch(showProblem);
    };
    byId("task-form").addEventListener("submit", submit, { signal });
    byId("task-reset").addEventListener("click", () => this.#newScene(), { signal });
    this.#newScene();
  }

  #newScene() {
    this.#run++;
    this.#scene = scatter();
    for (const id of ["task-truth", "task-prediction"]) paint(byId(id), render(this.#scene));
    byId("task-outcome").textContent = "Name the red, the green or the blue disc.";
  }

  async #carryOut(prompt) {
    const { connection, session } = this;
    const run = ++this.#run;
    const named = COLOURS.findIndex((colour) => new RegExp(`\\b${colour}\\b`, "i").test(prompt));
    const say = (text) => (byId("task-outcome").textContent = `“${prompt}”: ${text}`);
    showProblem(null);
    if (named < 0) return say("that names no disc. Try red, green or blue.");
    say("working…");
    await connection.request("reset", { session, prompt });
    let seen = [render(this.#scene)];
    for (let step = 0; step < MOST_STEPS && run === this.#run; step++) {
      const inputs = { image: stack(seen, SIZE), state: this.#scene[0], return_frames: true };
      const asked = performance.now();
      const { outputs } = await connection.request("step", { session, step, inputs });
      this.#latency.add(performance.now() - asked);
      seen = [];
      for (const [index, action] of rows(outputs.actions).entries()) {
        if (run !== this.#run) return;
        this.#scene = advance(this.#scene, action);
        seen.push(render(this.#scene));
        paint(byId("task-truth"), seen.at(-1));
        paint(byId("task-prediction"), rows(outputs.frames)[index]);
        this.#rate.tick();
        if (touches(this.#scene, named)) return say(`reached the ${COLOURS[named]} disc.`);
        await sleep(FRAME_MS);
      }
    }
    if (run === this.#run) say("out of time.");
  }
}
