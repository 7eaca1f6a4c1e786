import type { Session } from "./session.js";
import type { Chunk, Format, Inputs } from "./types.js";
export interface StreamOptions {
    /** The default is the model's own rate. With 0, it runs as fast as it can. */
    fps?: number;
    /** Be refused, and not run slower, if the device has no time for that rate. */
    requireRealtime?: boolean;
    format?: Format;
    /** Each chunk comes in parts, as its frames are decoded. */
    partial?: boolean;
}
/**
 * Chunks as they come, for `for await`. Leaving that loop stops the stream. So does an error, which the loop throws.
 *
 * Its events are `taken`, when a step begins, with its input's number as `detail`; `chunk`, as soon as one arrives, with
 * the chunk; and `restart`, after a reset or a rewind, when the server has forgotten the held controls.
 */
export declare class Stream extends EventTarget {
    #private;
    readonly session: Session;
    /** It is aborted when the stream ends. */
    get signal(): AbortSignal;
    /** Offer an input without waiting for its chunk. Gives its number, which a chunk's `input` refers to. */
    push(inputs: Inputs): number;
    /** The session stays open, and takes steps again. */
    stop(): Promise<void>;
    [Symbol.asyncIterator](): AsyncGenerator<Chunk, void>;
}
