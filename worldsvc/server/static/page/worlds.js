// The visitor's worlds, each of which is a session. The browser keeps their ids, so they outlive the page.
// Only the visitor ends a world. Changes run one after another, and one that is refused changes nothing.

import { randomText, Saved } from "./store.js";

const MARK = "page";
const GONE = ["unknown_session", "session_expired", "session_lost", "session_damaged"];

/** The name of a mode that gives video, and needs nothing but a start image, text and described controls. */
export function playableMode({ modes }) {
  const fits = ({ start, inputs, outputs }) =>
    outputs.frames?.required &&
    Object.values(start).every(({ kind, required }) => kind === "image" || !required) &&
    Object.values(inputs).every(({ controls, required }) => controls.length || !required);
  return Object.keys(modes).find((name) => fits(modes[name]));
}

export class Worlds {
  /** The current world's session, or null. */
  session = null;
  #client;
  #onchange;
  #saved; // A list of {id, model, number}, with the one that was used last at its end.
  #unanswered; // The `open` or `fork` that is under way. After a reload, sending it again finds its session.
  #changes = Promise.resolve();
  #pending = 0;

  constructor(client, onchange) {
    this.#client = client;
    this.#onchange = onchange;
    this.#saved = new Saved(localStorage, `worlds of ${client.owner}`, []);
    this.#unanswered = new Saved(sessionStorage, `new world of ${client.owner}`);
    if (this.#unanswered.value) this.#change(() => this.#make(this.#unanswered.value)).catch(() => {});
    // A session that no connection has named would expire.
    for (const { id } of this.#saved.value) client.attach(id).catch(() => {});
  }

  /** Waits until it is known whether there is a current world. */
  async settled() {
    await this.#changes;
  }

  get isChanging() {
    return this.#pending > 0;
  }

  get lastModel() {
    return this.#unanswered.value?.model ?? this.#saved.value.at(-1)?.model;
  }

  of(modelName) {
    return this.#saved.value.filter(({ model }) => model === modelName);
  }

  /** Go to a model's world: this one, or else its last, if it has any. */
  enter(modelName, id) {
    return this.#change(async () => {
      const wanted = id ?? this.of(modelName).at(-1)?.id;
      this.session = null;
      if (wanted) this.#use(await this.#client.attach(wanted).catch((error) => this.#rethrow(error, wanted)));
    });
  }

  /** The current world starts over. So a new scene takes no second session's memory, and leaves none behind. */
  begin(model, { inputs, prompt }) {
    const start = { inputs, prompt, seed: Math.floor(Math.random() * 2 ** 31) };
    return this.#change(async () => {
      if (this.session) await this.session.reset(start);
      else await this.#make({ model: model.name, mode: playableMode(model), ...start });
    });
  }

  setPrompt(prompt) {
    return this.#changeCurrent((session) => session.setPrompt(prompt));
  }

  /** Gives the chunk that follows the mark. There is only one, because each may keep gigabytes. */
  mark() {
    return this.#changeCurrent(async (session) => {
      await session.mark(MARK);
      return session.marks[MARK];
    });
  }

  /** Gives the chunk that it goes on from. */
  rewind() {
    return this.#changeCurrent(async (session) => {
      await (MARK in session.marks ? session.rewind(MARK) : session.reset());
      return session.marks[MARK] ?? 0;
    });
  }

  fork() {
    return this.#changeCurrent((session) => this.#make({ parent: session.id }));
  }

  end() {
    return this.#changeCurrent(async (session) => {
      await session.close();
      this.#forget(session.id);
    });
  }

  async endAll() {
    await this.settled();
    await Promise.allSettled(this.#saved.value.map(async ({ id }) => (await this.#client.attach(id)).close()));
  }

  /** The error to show. If it means that the world is gone, the world is forgotten, and so a new one can begin. */
  noteError(error, id) {
    if (!GONE.includes(error.code) && error.code !== "model_mismatch") return error;
    // The server keeps a record of a lost session until it is closed. One made with other weights may work again.
    if (id === this.session?.id && GONE.includes(error.code)) this.session.close().catch(() => {});
    this.#forget(id);
    return new Error(`This world has ended: ${error.message}.`);
  }

  async #make({ inputs, parent, token = randomText(), ...fields }) {
    this.#unanswered.value = { parent, token, ...fields };
    try {
      const making = parent
        ? (await this.#client.attach(parent)).fork({ token })
        : this.#client.open({ inputs, token, ...fields });
      this.#use(await making);
    } finally {
      this.#unanswered.value = null;
    }
  }

  #rethrow(error, id) {
    throw this.noteError(error, id);
  }

  #use(session) {
    const worlds = this.#saved.value;
    const number = 1 + Math.max(0, ...this.of(session.model.name).map((world) => world.number));
    const world = worlds.find(({ id }) => id === session.id) ?? { id: session.id, model: session.model.name, number };
    this.#saved.value = [...worlds.filter((other) => other !== world), world];
    this.session = session;
  }

  #forget(id) {
    this.#saved.value = this.#saved.value.filter((world) => world.id !== id);
    if (this.session?.id === id) this.session = null;
  }

  #changeCurrent(work) {
    return this.#change(() => {
      if (!this.session) throw new Error("There is no world yet. Press Play.");
      return work(this.session);
    });
  }

  #change(work) {
    this.#pending += 1;
    const result = this.#changes.then(async () => {
      this.#onchange();
      try {
        return await work();
      } catch (error) {
        throw this.noteError(error, this.session?.id);
      } finally {
        this.#pending -= 1;
        this.#onchange();
      }
    });
    this.#changes = result.catch(() => {});
    return result;
  }
}
