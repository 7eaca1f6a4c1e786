import type { Chunk, Frame } from "./types.js";
/** The canvas takes the frame's size. Give it another with CSS. */
export declare function draw(canvas: HTMLCanvasElement, frame: Frame): Promise<void>;
/** Plays chunks at an even pace, as soon after they come as it can. A slow model plays in slow motion. */
export declare class Screen {
    #private;
    /** Called with each frame's chunk, and its place in `chunk.frames`, once it is on the canvas. */
    ondraw: (chunk: Chunk, index: number) => void;
    constructor(canvas: HTMLCanvasElement, fps: number);
    show(chunk: Chunk): void;
    /** Drop the frames that are waiting. The picture stays. */
    clear(): void;
}
