import type { Stream } from "./stream.js";
import type { Chunk } from "./types.js";
/** It listens until the stream ends. However briefly a key is down, it stays down until a step has taken it. */
export declare class Controls {
    #private;
    /** Dragging on the canvas looks around, and a double click there takes the mouse, as a game would. */
    constructor(stream: Stream, canvas: HTMLCanvasElement);
    /** For buttons on a screen. `code` is a `KeyboardEvent.code`. */
    press(code: string): void;
    release(code: string): void;
    /** For a stick: by a control's name, how far it is pushed, from -1 to 1. Those left out are 0. */
    setAxes(axes: Record<string, number>): void;
    /** If this chunk is the first to show a key, when that key went down, as `performance.now()` counts. */
    pressedAt(chunk: Chunk): number | undefined;
}
