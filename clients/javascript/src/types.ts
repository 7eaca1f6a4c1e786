// What crosses the socket. Fields have the protocol's own names; see docs/protocol.md.

import type { NdArray } from "./arrays.js";

export type Message = Record<string, any>;
export type Format = "raw" | "jpeg";

/** Numbers, lists, an `NdArray`, an `ImageData`, or the bytes of an image file. All but `push` take a `Blob` too. */
export type Inputs = Record<string, unknown>;

/** Raw RGB of shape [H, W, 3], or a JPEG file. */
export type Frame = NdArray | Uint8Array;

export interface Control {
  name: string;
  keys: string[];
  opposite_keys: string[];
  pointer: "up" | "right" | null;
  scale: number;
}

export interface Field {
  kind: "frames" | "image" | "array" | "keys" | "pose" | "text" | "flag" | "integer";
  shape: number[];
  required: boolean;
  about: string;
  controls: Control[];
  one_hot: boolean;
  max_tokens: number | null;
}

export interface Mode {
  start: Record<string, Field>;
  inputs: Record<string, Field>;
  outputs: Record<string, Field>;
}

export interface Model {
  name: string;
  family: string;
  fps: number;
  modes: Record<string, Mode>;
}

export interface Chunk {
  /** Counts from 0 after each reset. */
  index: number;
  epoch: number;
  prompt: string;
  /** The step's number, or in a stream that of the newest input that it reflects. */
  input: number | null;
  frames: Frame[];
  outputs: Record<string, any>;
  /** Milliseconds, by stage. */
  timing: Record<string, number>;
  /** In a `partial` stream: how many of the chunk's frames came before these, and whether more follow. */
  offset: number;
  partial: boolean;
  realtime: boolean;
  dropped_inputs: number;
  skipped_chunks?: number;
}

/** The server has refused a request, or it has failed. `field` names the input at fault, if there is one. */
export class ServiceError extends Error {
  override name = "ServiceError";
  code: string;
  field: string | null;

  constructor(code: string, message: string, field: string | null = null) {
    super(message);
    this.code = code;
    this.field = field;
  }
}

/** The server cannot be reached. Its sessions are still there. */
export class ConnectionError extends Error {
  override name = "ConnectionError";
}
