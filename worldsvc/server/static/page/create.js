// The view Images and audio. Each request waits for its result, which the browser then keeps.

import { act, report, requireConnection } from "./actions.js";
import { inFormWords, setOptions, useField } from "./forms.js";
import { Card } from "./results.js";
import { savedResults } from "./store.js";
import { byId } from "./view.js";

const SAMPLING = ["num_inference_steps", "guidance_scale", "true_cfg_scale", "negative_prompt", "layers"];
const AUDIO_NAMES = { prompt: "input", output_format: "response_format" };

const creates = ({ image, audio }) => image || audio;
const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

export class Create {
  #client;
  #form = byId("create-form");
  #list = byId("create-results");

  constructor(client) {
    this.#client = client;
    this.#form.elements.model.addEventListener("change", () => this.#fitForm());
    act(this.#form, () => this.#submit());
    if (this.isOffered) this.#showSaved().catch(report);
  }

  get isOffered() {
    return this.#client.models.some(creates);
  }

  update() {
    const names = this.#client.models.filter(creates).map(({ name }) => name);
    setOptions(this.#form.elements.model, names);
    if (names.length) this.#fitForm();
  }

  get #model() {
    return this.#client.models.find(({ name }) => name === this.#form.elements.model.value);
  }

  #fitForm() {
    const fields = this.#form.elements;
    const { image, audio } = this.#model;
    const { sampling } = image ?? audio;
    const isPlain = image && !("layers" in sampling);
    for (const name of SAMPLING) useField(fields[name], name in sampling, sampling[name]);
    useField(fields.size, isPlain, image?.size.join("x"));
    useField(fields.n, isPlain, 1);
    useField(fields.audio_length, audio, audio?.max_seconds);
    useField(fields.image, image?.max_images);
    Object.assign(fields.image, { required: !image?.generates, multiple: image?.max_images > 1 });
    fields.prompt.required = !("layers" in sampling);
    const imageFormats = isPlain ? ["png", "jpeg", "webp"] : ["png", "webp"];
    setOptions(fields.output_format, audio ? ["wav", "flac", "mp3"] : imageFormats);
  }

  async #showSaved() {
    const results = await savedResults.of(this.#client.owner);
    this.#list.append(...results.toReversed().map((result) => this.#card(result).node));
  }

  /** It does not wait for the result, so that the next can be asked for meanwhile. */
  #submit() {
    requireConnection(this.#client);
    const fields = new FormData(this.#form);
    const request = new AbortController();
    const waiting = new Card(fields.get("prompt"));
    waiting.describe([this.#model.name, "in progress"]);
    waiting.setButton("Cancel", () => request.abort());
    this.#list.prepend(waiting.node);
    this.#make(this.#model, fields, request.signal)
      .then((results) => this.#keep(results, waiting))
      .catch((error) => request.signal.aborted || report(error, this.#form))
      .finally(() => waiting.remove());
  }

  async #make({ name, audio }, fields, signal) {
    const prompt = fields.get("prompt");
    const format = fields.get("output_format");
    const body = new FormData();
    for (const [field, value] of fields) body.append((audio && AUDIO_NAMES[field]) || field, value);
    const imageRoute = fields.get("image")?.size ? "images/edits" : "images/generations";
    const response = await this.#client.fetch(`v1/${audio ? "audio/generate" : imageRoute}`, {
      method: "POST",
      body,
      signal,
    });
    const asFile = ({ b64_json }) => new Blob([fromBase64(b64_json)], { type: `image/${format}` });
    const files = audio ? [await response.blob()] : (await response.json()).data.map(asFile);
    const seed = response.headers.get("x-seed");
    const facts = [name, `seed ${seed}`, `${Number(response.headers.get("x-inference-time-s")).toFixed(1)} s`];
    const adjustments = JSON.parse(response.headers.get("x-adjustments")).map((each) => inFormWords(each, this.#form));
    const shared = { owner: this.#client.owner, prompt, facts, adjustments };
    return files.map((file, index) => ({ ...shared, file, name: `worldsvc-${seed}-${index + 1}.${format}` }));
  }

  /** A result that the browser has no room for is still shown. */
  async #keep(results, waiting) {
    const unsaved = () => report(new Error("The browser cannot keep this result. Download it before you reload."));
    for (const result of results.toReversed()) {
      const id = await savedResults.add(result).catch(unsaved);
      waiting.node.after(this.#card({ ...result, id }).node);
    }
  }

  #card({ id, prompt, facts, adjustments, file, name }) {
    const card = new Card(prompt);
    card.describe(facts, adjustments);
    card.showFile(file, name);
    card.setButton("Delete", async () => {
      if (id !== undefined) await savedResults.delete(id);
      card.remove();
    });
    return card;
  }
}
