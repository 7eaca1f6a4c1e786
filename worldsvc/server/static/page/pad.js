// A button for each key that a model reads, for touch screens and as a legend.

import { isTabletop } from "./tabletop.js";
import { element } from "./view.js";

const ARROWS = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→" };

const controlsOf = (inputs) => Object.values(inputs).flatMap((field) => field.controls);
const keyLabel = (code) => ARROWS[code] ?? code.replace(/^(Key|Digit)/, "");

/** `current` gives the `Controls` of the world that is playing, if one is. */
export function padButtons(inputs, current) {
  return controlsOf(inputs).flatMap(({ name, keys, opposite_keys }) => {
    const words = name.replaceAll("_", " ");
    const sides = opposite_keys.length
      ? [
          [opposite_keys, `${words} −`],
          [keys, `${words} +`],
        ]
      : [[keys, words]];
    return sides.filter(([codes]) => codes.length).map(([codes, text]) => padButton(codes, text, current));
  });
}

function padButton(codes, text, current) {
  const button = element("button", { type: "button" }, element("kbd", {}, codes.map(keyLabel).join(" ")), ` ${text}`);
  const press = () => current()?.press(codes[0]);
  const release = () => current()?.release(codes[0]);
  button.addEventListener("pointerdown", (event) => {
    event.preventDefault();
    press();
  });
  for (const type of ["pointerup", "pointerleave", "pointercancel"]) button.addEventListener(type, release);
  button.addEventListener("contextmenu", (event) => event.preventDefault()); // A long touch holds the key.
  button.addEventListener("click", (event) => {
    if (event.detail) return; // A pointer's click was handled on pointerdown.
    press();
    release();
  });
  return button;
}

export function helpFor(model, inputs) {
  if (isTabletop(model))
    return "Steer with the keys, or press on the picture. The model draws every frame after the first.";
  const looks = controlsOf(inputs).some(({ pointer }) => pointer);
  return looks ? "Drag to look around, or double-click to use the mouse until Esc." : "";
}
