import type { Chunk, Inputs, Message } from "./types.js";
export declare function pack(message: Message): Uint8Array<ArrayBuffer>;
export declare function unpack(data: ArrayBuffer): Message;
export declare function asChunk(message: Message): Chunk;
/** A `Blob` can only be read asynchronously, so that is done before packing. */
export declare function withFilesRead(inputs?: Inputs): Promise<Inputs>;
