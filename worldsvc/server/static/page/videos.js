// The view Make a video. The server keeps the jobs, and the page only mirrors its list.

import { act, requireConnection } from "./actions.js";
import { inFormWords, setOptions, useField } from "./forms.js";
import { Card } from "./results.js";
import { arrange, byId, setText, sleep } from "./view.js";

const PAGE = 12;
const LONGEST_PAGE = 1000; // The server's.
const POLL_MS = 500;
const PATIENCE_MS = 10_000;

const isFinished = ({ status }) => status === "completed" || status === "failed";

export class Videos {
  #client;
  #form = byId("video-form");
  #entries = new Map(); // By the job's id: {card, status, wasFinished, wantsFile}.
  #wanted = PAGE;
  #refreshes = 0;
  #isVisible = false;

  constructor(client) {
    this.#client = client;
    this.#form.elements.model.addEventListener("change", () => this.#fitForm());
    act(this.#form, () => this.#submit());
    act(byId("video-more"), () => {
      this.#wanted += PAGE;
      return this.#refresh();
    });
    this.#poll();
  }

  get isOffered() {
    return this.#client.models.some(({ video }) => video);
  }

  update(isVisible) {
    const names = this.#client.models.filter(({ video }) => video).map(({ name }) => name);
    this.#isVisible = isVisible;
    setOptions(this.#form.elements.model, names);
    if (names.length) this.#fitForm();
  }

  #fitForm() {
    const fields = this.#form.elements;
    const { modes, video } = this.#client.models.find(({ name }) => name === fields.model.value);
    const keys = Object.values(Object.values(modes)[0]?.inputs ?? {}).find(({ kind }) => kind === "keys");
    useField(fields.prompt, video.reads_prompt);
    useField(fields.size, true, video.size.join("x"));
    useField(fields.num_frames, true, video.frames);
    useField(fields.controls, "controls" in video.sampling, keys?.controls.map(({ name }) => name).join(", "));
    useField(fields.input_reference, video.image !== "unsupported");
    fields.input_reference.required = video.image === "required";
    for (const name of ["num_inference_steps", "guidance_scale"]) {
      useField(fields[name], name in video.sampling, video.sampling[name]);
    }
  }

  async #submit() {
    requireConnection(this.#client);
    await this.#client.fetch("v1/videos", { method: "POST", body: new FormData(this.#form) });
    await this.#refresh();
  }

  async #poll() {
    for (; ; await sleep(POLL_MS)) if (this.#isVisible) await this.#refresh();
  }

  /** It never throws: a failure is shown, and the next poll tries again. */
  async #refresh() {
    const number = ++this.#refreshes;
    try {
      const { jobs, hasMore } = await this.#list();
      if (number !== this.#refreshes) return; // A later one knows better.
      this.#show(jobs);
      byId("video-more").hidden = !hasMore;
      setText(byId("video-note"), jobs.length ? "" : "Your videos will appear here.");
    } catch (error) {
      setText(byId("video-note"), `This list may be out of date, and is being asked for again: ${error.message}`);
    }
  }

  async #list() {
    const jobs = [];
    let hasMore = true;
    while (hasMore && jobs.length < this.#wanted) {
      const limit = Math.min(this.#wanted - jobs.length, LONGEST_PAGE);
      const page = await this.#get(`?limit=${limit}${jobs.length ? `&after=${jobs.at(-1).id}` : ""}`);
      jobs.push(...page.data);
      hasMore = page.has_more;
    }
    return { jobs, hasMore };
  }

  async #get(path) {
    return (await this.#client.fetch(`v1/videos${path}`, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
  }

  #show(jobs) {
    const ids = new Set(jobs.map(({ id }) => id));
    for (const [id, { card }] of this.#entries) if (!ids.has(id) && this.#entries.delete(id)) card.remove();
    const nodes = jobs.map((job) => this.#updateEntry(job).card.node);
    arrange(byId("video-jobs"), nodes);
  }

  #updateEntry(job) {
    const entry = this.#entries.get(job.id) ?? { card: new Card(job.prompt), wantsFile: true };
    const { card } = entry;
    this.#entries.set(job.id, entry);
    if (entry.status !== job.status) {
      const outcome = job.error?.message ?? (job.performance ? `${job.inference_time_s.toFixed(1)} s` : job.status);
      const facts = [
        job.model,
        job.size,
        `${job.num_frames} frames`,
        `seed ${job.seed}`,
        outcome.replace("in_", "in "),
      ];
      const adjustments = job.adjustments.map((each) => inFormWords(each, this.#form));
      card.describe(facts, adjustments);
    }
    if (entry.wasFinished !== isFinished(job)) {
      if (isFinished(job)) card.setButton("Delete", () => this.#delete(job.id));
      else card.setButton("Cancel", () => this.#cancel(job.id));
    }
    card.showProgress(job.status === "failed" ? null : job.progress);
    if (job.status === "completed" && entry.wantsFile) this.#loadFile(job.id, entry);
    return Object.assign(entry, { status: job.status, wasFinished: isFinished(job) });
  }

  /** A video element cannot send a key, so the file is fetched for it. */
  async #loadFile(id, entry) {
    entry.wantsFile = false;
    try {
      const file = await (await this.#client.fetch(`v1/videos/${id}/content`)).blob();
      if (this.#entries.has(id)) entry.card.showFile(file, `${id}.${file.type === "video/mp4" ? "mp4" : "npy"}`);
    } catch (error) {
      entry.wantsFile = error.code !== "unknown_video";
    }
  }

  /** The card may be out of date. */
  async #cancel(id) {
    const response = await this.#client.fetch(`v1/videos/${id}?keep_completed=true`, { method: "DELETE" });
    const { deleted } = await response.json();
    await this.#refresh();
    if (!deleted) throw new Error("The video was finished already, so it has been kept.");
  }

  async #delete(id) {
    await this.#client.fetch(`v1/videos/${id}`, { method: "DELETE" });
    await this.#refresh();
  }
}
