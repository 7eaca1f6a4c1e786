// The view Play. Each event changes a few fields, and then `#sync` makes the stream and the page agree with them.

import { draw } from "../worldsvc.js";
import { act, report, requireConnection } from "./actions.js";
import { Clip } from "./clip.js";
import { setOptions, useField } from "./forms.js";
import { helpFor, padButtons } from "./pad.js";
import { Playback } from "./playback.js";
import { Saved } from "./store.js";
import { isTabletop, picture, scatter } from "./tabletop.js";
import { byId, setText } from "./view.js";
import { playableMode, Worlds } from "./worlds.js";

export class Play {
  #client;
  #worlds;
  #model = null;
  #start = null; // The picture that the next world begins with: a file, or a scene of the tabletop.
  #wantsToPlay = new Saved(sessionStorage, "playing", false);
  #isVisible = false;
  #playback = null;
  #clip = new Clip();
  #form = byId("play-form");

  constructor(client) {
    this.#client = client;
    this.#worlds = new Worlds(client, () => this.#sync());
    const online = (control, work) =>
      act(control, () => {
        requireConnection(client);
        return work();
      });
    act(byId("play-toggle"), () => (this.#isPlaying ? this.#setPlaying(false) : this.#resume()));
    act(byId("play-clip"), () => this.#saveClip());
    act(byId("play-model"), () => this.#enter(this.#models.find(({ name }) => name === byId("play-model").value)));
    act(byId("play-world"), () => this.#switchWorld(byId("play-world").value));
    act(this.#form.elements.image, () => this.#beginWithFile());
    online(this.#form, () => this.#steer());
    online(byId("play-new"), () => this.#newScene());
    online(byId("play-mark"), async () => this.#note(`Marked at chunk ${await this.#worlds.mark()}.`));
    online(byId("play-rewind"), () => this.#rewind());
    online(byId("play-fork"), () => this.#fork());
    online(byId("play-end"), () => this.#end());
  }

  get isOffered() {
    return this.#models.length > 0;
  }

  update(isVisible) {
    const models = this.#models;
    const names = models.map(({ name }) => name);
    this.#isVisible = isVisible;
    setOptions(byId("play-model"), names);
    byId("play-model").closest("label").hidden = models.length < 2;
    if (models.length && !names.includes(this.#model?.name)) {
      this.#enter(models.find(({ name }) => name === this.#worlds.lastModel) ?? models[0]).catch(report);
    }
    this.#sync();
  }

  closeSessions() {
    this.#setPlaying(false);
    return this.#worlds.endAll();
  }

  get #models() {
    return this.#client.models.filter(playableMode);
  }

  get #mode() {
    return this.#model.modes[playableMode(this.#model)];
  }

  /** The name of the start input that takes a picture, if there is one. */
  get #imageName() {
    return Object.keys(this.#mode.start).find((name) => this.#mode.start[name].kind === "image");
  }

  get #needsPicture() {
    return !this.#worlds.session && !this.#start && this.#mode.start[this.#imageName]?.required;
  }

  get #isPlaying() {
    return this.#wantsToPlay.value && this.#worlds.session !== null;
  }

  // What the visitor does.

  async #enter(model) {
    this.#model = model;
    this.#showModel();
    await this.#worlds.enter(model.name);
    this.#showWorld();
  }

  async #resume() {
    requireConnection(this.#client);
    await this.#worlds.settled();
    if (this.#worlds.session) this.#setPlaying(true);
    else await this.#begin(this.#start);
  }

  async #begin(start) {
    const { prompt, image } = this.#form.elements;
    if (!this.#worlds.session) this.#start = start; // It may have to wait for the prompt.
    this.#sync();
    if (!prompt.disabled && !prompt.reportValidity()) return;
    if (this.#needsPicture) return image.focus();
    const inputs = start ? { [this.#imageName]: start } : undefined;
    try {
      await this.#worlds.begin(this.#model, { inputs, prompt: prompt.disabled ? undefined : prompt.value });
    } catch (error) {
      if (error.field !== this.#imageName && error.code !== "too_large") throw error;
      if (start === this.#start) this.#start = this.#freshScene();
      this.#sync();
      throw new Error(`This picture cannot be used: ${error.message.split("; ").at(-1)}.`);
    }
    this.#start = start;
    this.#note("");
    this.#setPlaying(true);
  }

  async #beginWithFile() {
    const { image } = this.#form.elements;
    const [file] = image.files;
    image.value = ""; // So the same file can be chosen again.
    requireConnection(this.#client);
    if (file) await this.#begin(file);
  }

  /** Other models start over from the same picture, with other noise. A world that is gone is simply replaced. */
  async #newScene() {
    const hadWorld = this.#worlds.session !== null;
    const start = this.#freshScene() ?? this.#start;
    await this.#begin(start).catch((error) => {
      if (!hadWorld || this.#worlds.session) throw error;
      return this.#begin(start);
    });
  }

  #freshScene() {
    return isTabletop(this.#model) ? picture(scatter()) : null;
  }

  async #steer() {
    const prompt = this.#form.elements.prompt.value;
    await this.#worlds.settled();
    if (!this.#worlds.session) return this.#begin(this.#start);
    this.#note(`“${prompt}” applies from chunk ${await this.#worlds.setPrompt(prompt)}.`);
    this.#setPlaying(true);
  }

  async #rewind() {
    const chunk = await this.#worlds.rewind();
    this.#showWorld(`Back at chunk ${chunk}.`);
    this.#setPlaying(true);
  }

  async #fork() {
    await this.#worlds.fork();
    this.#showWorld("You are in a copy. The world that you left waits under World.");
    this.#setPlaying(true);
  }

  async #switchWorld(id) {
    await this.#worlds.enter(this.#model.name, id);
    this.#showWorld();
    this.#setPlaying(true);
  }

  async #end() {
    await this.#worlds.end();
    this.#setPlaying(false);
    await this.#enter(this.#model);
  }

  async #saveClip() {
    this.#note("Saving the clip…");
    await this.#clip.save(this.#model.fps).finally(() => this.#note(""));
  }

  #setPlaying(wanted) {
    this.#wantsToPlay.value = wanted;
    this.#sync();
    if (!wanted || !this.#isVisible) return;
    byId("play-view").focus(); // Else the keys would type into a field, and Space would press the button again.
    byId("play-pad").parentNode.scrollTo(0, 0);
  }

  // What follows from it.

  /** Only a world that is in view takes the device's time. */
  #sync() {
    if (!this.#model) return;
    const wanted = this.#isPlaying && this.#isVisible ? this.#worlds.session : null;
    if (wanted !== (this.#playback?.session ?? null)) {
      this.#playback?.stop();
      this.#playback = wanted && this.#startPlayback(wanted);
    }
    if (this.#client.state !== "connected") this.#playback?.suspend();
    this.#render();
  }

  #startPlayback(session) {
    const onframe = (frame) => {
      this.#clip.add(frame, session.model.fps);
      this.#renderState();
    };
    const onend = (error) => {
      if (error && this.#client.state !== "closed") report(this.#worlds.noteError(error, session.id));
      this.#setPlaying(false);
    };
    return new Playback(session, { onframe, onend });
  }

  #render() {
    const { session } = this.#worlds;
    const worlds = this.#worlds.of(this.#model.name).sort((a, b) => a.number - b.number);
    const ids = worlds.map(({ id }) => id);
    const names = worlds.map(({ number }) => `World ${number}`);
    setOptions(byId("play-world"), ids, names);
    if (!this.#worlds.isChanging) byId("play-world").value = session?.id;
    byId("play-worlds").hidden = !worlds.length;
    for (const name of ["mark", "rewind", "fork", "end"]) byId(`play-${name}`).disabled = !session;
    setText(byId("play-toggle"), this.#isPlaying ? "Pause" : "Play");
    this.#renderState();
  }

  #renderState() {
    byId("play-clip").disabled = this.#clip.isEmpty;
    setText(byId("play-state"), this.#state);
  }

  get #state() {
    const { prompt } = this.#form.elements;
    if (this.#client.state !== "connected") return "Reconnecting…";
    if (this.#isPlaying) return this.#playback?.hasDrawn ? "" : "Starting…";
    if (this.#worlds.session) return "Paused";
    if (this.#worlds.isChanging) return "Starting…";
    if (this.#needsPicture) return "Choose a start image to begin.";
    return !prompt.disabled && !prompt.value ? "Describe a scene to begin." : "Press Play to begin.";
  }

  #showModel() {
    const { inputs, outputs } = this.#mode;
    const { prompt, image } = this.#form.elements;
    const [height, width] = outputs.frames.shape;
    Object.assign(byId("play-view"), { width, height }); // That also clears it.
    byId("play").style.setProperty("--aspect", width / height);
    byId("play-model").value = this.#model.name;
    byId("play-prompt").hidden = !inputs.prompt;
    useField(prompt, inputs.prompt, inputs.prompt?.about);
    useField(image, this.#imageName);
    byId("play-pad").replaceChildren(...padButtons(inputs, () => this.#playback?.controls));
    setText(byId("play-help"), helpFor(this.#model, inputs));
    this.#start = this.#freshScene();
    this.#clip = new Clip();
  }

  #showWorld(note = "") {
    const { session } = this.#worlds;
    this.#note(note);
    if (session) this.#form.elements.prompt.value = session.prompt;
    else if (isTabletop(this.#model)) draw(byId("play-view"), this.#start);
  }

  #note(text) {
    setText(byId("play-note"), text);
  }
}
