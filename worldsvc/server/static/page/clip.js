// The last seconds that were shown, as a video file.

import { draw } from "../worldsvc.js";
import { element, sleep } from "./view.js";

const SECONDS = 5;
const TYPES = { mp4: "video/mp4;codecs=avc1", webm: "video/webm" };

export class Clip {
  #frames = [];

  get isEmpty() {
    return !this.#frames.length;
  }

  add(frame, fps) {
    this.#frames = [...this.#frames, frame].slice(-Math.ceil(SECONDS * fps));
  }

  /** A browser records only in real time. So the frames are played again, on a canvas of their own. */
  async save(fps) {
    const frames = this.#frames;
    const canvas = element("canvas", {});
    await draw(canvas, frames[0]);
    const [ending, mimeType] = Object.entries(TYPES).find(([, type]) => MediaRecorder.isTypeSupported(type));
    const recorder = new MediaRecorder(canvas.captureStream(), { mimeType, videoBitsPerSecond: 8e6 });
    const recorded = new Promise((resolve) => recorder.addEventListener("dataavailable", ({ data }) => resolve(data)));
    recorder.start();
    const started = performance.now();
    for (const [index, frame] of frames.entries()) {
      await draw(canvas, frame);
      await sleep(started + (1000 * (index + 1)) / fps - performance.now());
    }
    recorder.stop();
    const href = URL.createObjectURL(await recorded);
    element("a", { href, download: `worldsvc-clip.${ending}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}
