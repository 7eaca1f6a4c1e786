// The card of one video, image or sound.

import { act } from "./actions.js";
import { element } from "./view.js";

export class Card {
  #picture = element("div", {}, element("progress", { ariaLabel: "Progress" }));
  #facts = element("p", { className: "quiet" });
  #adjustments = element("p", { className: "adjusted" });
  #buttons = element("div", { className: "buttons" });
  #prompt;
  #url = null;

  constructor(prompt) {
    this.#prompt = prompt;
    const parts = [this.#picture, element("b", {}, prompt), this.#facts, this.#adjustments, this.#buttons];
    this.node = element("li", { className: "card", tabIndex: -1 }, ...parts);
  }

  /** `adjustments` say how the result differs from what was asked. */
  describe(facts, adjustments = []) {
    this.#facts.textContent = facts.join(" · ");
    this.#adjustments.textContent = adjustments.map((each) => `${each}.`).join(" ");
  }

  /** Null hides it. */
  showProgress(percent) {
    const bar = this.#picture.querySelector("progress");
    if (bar) Object.assign(bar, { max: 100, value: percent ?? 0, hidden: percent === null });
  }

  showFile(file, name) {
    this.#url = URL.createObjectURL(file);
    const src = this.#url;
    const players = {
      video: () =>
        element("video", { src, controls: true, autoplay: true, muted: true, loop: true, playsInline: true }),
      audio: () => element("audio", { src, controls: true }),
      image: () => element("img", { src, alt: this.#prompt }),
    };
    this.#picture.replaceChildren(players[file.type.split("/")[0]]?.() ?? "");
    this.#buttons.prepend(element("a", { href: src, download: name }, "Download"));
  }

  /** A new button each time, so that a press that began on Cancel cannot end on Delete. */
  setButton(text, work) {
    const button = element("button", { type: "button" }, text);
    act(button, work);
    this.#keepFocus(this.#buttons.querySelector("button"), this.node);
    this.#buttons.querySelector("button")?.remove();
    this.#buttons.append(button);
  }

  remove() {
    this.#keepFocus(this.node, this.node.nextElementSibling ?? this.node.previousElementSibling);
    this.node.remove();
    if (this.#url) URL.revokeObjectURL(this.#url);
  }

  /** It goes to a card and not to a button, which a second Enter would press. */
  #keepFocus(leaving, next) {
    if (leaving?.contains(document.activeElement)) next?.focus();
  }
}
