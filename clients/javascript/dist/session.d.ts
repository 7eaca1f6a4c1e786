import { Stream, type StreamOptions } from "./stream.js";
import { type Chunk, type Format, type Inputs, type Mode, type Model } from "./types.js";
export interface StepOptions {
    /** It stays in force for later steps. */
    prompt?: string;
    /** The chunk has only these. */
    outputs?: string[];
    format?: Format;
}
/** A session lives on the server until it is closed, whatever becomes of this object or its client. */
export declare class Session {
    #private;
    readonly id: string;
    readonly model: Model;
    readonly mode: Mode;
    prompt: string;
    /** How often it has been reset or rewound. */
    epoch: number;
    /** By name, the index of the chunk that follows each. */
    marks: Record<string, number>;
    /** One chunk from one input. */
    step(inputs?: Inputs, options?: StepOptions): Promise<Chunk>;
    /**
     * Let the server step the session from the newest pushed inputs.
     * This takes the place of any JavaScript client's stream of the session, so that a reloaded page goes on at once.
     */
    stream({ fps, requireRealtime, format, partial }?: StreamOptions): Promise<Stream>;
    /** Receive the chunks of anyone's steps. */
    watch({ format, partial }?: Pick<StreamOptions, "format" | "partial">): Promise<Stream>;
    /** Gives the index of the first chunk that it applies to. */
    setPrompt(prompt: string): Promise<number>;
    /** Start over, without the marks. What is not given stays as it was. If it is refused, nothing has changed. */
    reset(options?: {
        prompt?: string;
        seed?: number;
        inputs?: Inputs;
    }): Promise<void>;
    /** Remember the present, and give the mark's name. Using a name again moves that mark. */
    mark(name?: string): Promise<string>;
    unmark(name: string): Promise<void>;
    rewind(name: string): Promise<void>;
    /**
     * A copy, which shares this session's memory until either steps. A `temporary` one ends with the socket.
     * `token` is as for `open`.
     */
    fork({ seed, ...options }?: {
        seed?: number;
        temporary?: boolean;
        token?: string;
    }): Promise<Session>;
    /** End the session and free its memory. Closing it twice does nothing. */
    close(): Promise<void>;
}
