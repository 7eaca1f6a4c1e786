// What the page knows of the built-in model beyond its description: it can draw its scenes, and find its pusher.

import { clamp, findPusher, render, SIZE, SPEED } from "../world.js";
import { NdArray } from "../worldsvc.js";

export { scatter } from "../world.js";

const FRAMES_A_CHUNK = 4;

export const isTabletop = ({ family }) => family === "tabletop";
export const picture = (scene) => new NdArray(render(scene), [SIZE, SIZE, 3]);

/** While the picture is pressed, the pusher heads for that place. */
export function aimAtPointer(stream, controls, canvas) {
  let target = null;
  let pusher = null;
  const steer = () => {
    const towards = (axis) => clamp((target[axis] - pusher[axis]) / (SPEED * FRAMES_A_CHUNK), -1, 1);
    controls.setAxes(target && pusher ? { x: towards(0), y: towards(1) } : {});
  };
  const aim = (event) => {
    target = [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
  };
  const on = (source, type, listener) => source.addEventListener(type, listener, { signal: stream.signal });
  on(canvas, "pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    aim(event);
    steer();
  });
  on(canvas, "pointermove", (event) => target && aim(event));
  on(canvas, "lostpointercapture", () => {
    target = null;
    steer();
  });
  on(stream, "chunk", ({ detail: { frames } }) => {
    if (frames.length) pusher = findPusher(frames.at(-1).data);
    if (target) steer();
  });
}
