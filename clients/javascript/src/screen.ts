// Drawing frames on a canvas.

import { NdArray } from "./arrays.js";
import type { Chunk, Frame } from "./types.js";

const MOST_CHUNKS_QUEUED = 2;

/** The canvas takes the frame's size. Give it another with CSS. */
export async function draw(canvas: HTMLCanvasElement, frame: Frame): Promise<void> {
  const picture =
    frame instanceof NdArray ? asImageData(frame) : await createImageBitmap(new Blob([frame as BlobPart]));
  if (canvas.width !== picture.width) canvas.width = picture.width;
  if (canvas.height !== picture.height) canvas.height = picture.height;
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  if (picture instanceof ImageData) return context.putImageData(picture, 0, 0);
  context.drawImage(picture, 0, 0);
  picture.close();
}

/** Plays chunks at an even pace, as soon after they come as it can. A slow model plays in slow motion. */
export class Screen {
  /** Called with each frame's chunk, and its place in `chunk.frames`, once it is on the canvas. */
  ondraw: (chunk: Chunk, index: number) => void = () => {};
  #canvas: HTMLCanvasElement;
  #modelInterval: number;
  #arrivalIntervals = [0, 0]; // Milliseconds a frame, by the last two chunks.
  #lastArrival: number | undefined;
  #queue: { chunk: Chunk; index: number }[] = [];
  #isPlaying = false;

  constructor(canvas: HTMLCanvasElement, fps: number) {
    this.#canvas = canvas;
    this.#modelInterval = 1000 / fps;
  }

  show(chunk: Chunk): void {
    if (!chunk.partial) this.#noteArrival(chunk.offset + chunk.frames.length);
    const isFresh = (queued: Chunk) => queued.epoch === chunk.epoch && queued.index > chunk.index - MOST_CHUNKS_QUEUED;
    this.#queue = this.#queue.filter((entry) => isFresh(entry.chunk));
    this.#queue.push(...chunk.frames.map((_, index) => ({ chunk, index })));
    if (!this.#isPlaying) this.#play();
  }

  /** Drop the frames that are waiting. The picture stays. */
  clear(): void {
    this.#queue = [];
  }

  #noteArrival(frames: number): void {
    const now = performance.now();
    this.#arrivalIntervals = [this.#arrivalIntervals[1], (now - (this.#lastArrival ?? now)) / Math.max(frames, 1)];
    this.#lastArrival = now;
  }

  /** One long gap between chunks is a pause. Only two in a row mean that the model is slow. */
  get #interval(): number {
    return Math.max(this.#modelInterval, Math.min(...this.#arrivalIntervals));
  }

  async #play(): Promise<void> {
    this.#isPlaying = true;
    let due = performance.now();
    try {
      for (let next = this.#queue.shift(); next; next = this.#queue.shift()) {
        await draw(this.#canvas, next.chunk.frames[next.index]);
        this.ondraw(next.chunk, next.index);
        // Frames that keep a newer chunk waiting only add delay, so they go at twice the pace.
        const isBehind = this.#queue.some(({ chunk }) => chunk.index !== next?.chunk.index);
        due = Math.max(due + this.#interval / (isBehind ? 2 : 1), performance.now());
        await new Promise((resolve) => setTimeout(resolve, due - performance.now()));
      }
    } finally {
      this.#isPlaying = false;
    }
  }
}

function asImageData({ data, shape: [height, width] }: NdArray): ImageData {
  const image = new ImageData(width, height);
  const rgba = image.data.fill(255);
  for (let index = 0; index < data.length; index++) rgba[index + Math.floor(index / 3)] = data[index] as number;
  return image;
}
