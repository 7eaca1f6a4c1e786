// msgpack with arrays, in OpenPI's encoding.

import { decode, encode } from "@msgpack/msgpack";
import { fromBytes, NdArray, type TypedArray } from "./arrays.js";
import type { Chunk, Inputs, Message } from "./types.js";

export function pack(message: Message): Uint8Array<ArrayBuffer> {
  return encode(toWire(message), { ignoreUndefined: true });
}

export function unpack(data: ArrayBuffer): Message {
  return fromWire(decode(data));
}

export function asChunk(message: Message): Chunk {
  const { frames = [] } = message.outputs;
  return { ...message, frames: frames instanceof NdArray ? frames.rows() : frames } as Chunk;
}

/** A `Blob` can only be read asynchronously, so that is done before packing. */
export async function withFilesRead(inputs: Inputs = {}): Promise<Inputs> {
  const read = async ([name, value]: [string, unknown]) => [
    name,
    value instanceof Blob ? await value.arrayBuffer() : value,
  ];
  return Object.fromEntries(await Promise.all(Object.entries(inputs).map(read)));
}

function toWire(value: any): unknown {
  if (value === null || typeof value !== "object" || value instanceof Uint8Array) return value;
  if (value instanceof ArrayBuffer) return new Uint8Array(value);
  if (value instanceof NdArray) return { __ndarray__: true, data: value.data, dtype: value.dtype, shape: value.shape };
  if (ArrayBuffer.isView(value)) return toWire(new NdArray(value as TypedArray));
  if (Array.isArray(value)) return value.map(toWire);
  if (globalThis.ImageData && value instanceof ImageData) {
    return toWire(new NdArray(value.data, [value.height, value.width, 4]));
  }
  if (value instanceof Blob) throw new TypeError("this call takes no Blob; give it `await blob.arrayBuffer()`");
  return mapValues(value, toWire);
}

function fromWire(value: any): any {
  if (value === null || typeof value !== "object" || value instanceof Uint8Array) return value;
  if (Array.isArray(value)) return value.map(fromWire);
  if (value.__ndarray__) return fromBytes(value.data, value.shape, value.dtype);
  return value.__npgeneric__ ? value.data : mapValues(value, fromWire);
}

function mapValues(map: object, change: (value: unknown) => unknown): object {
  return Object.fromEntries(Object.entries(map).map(([key, value]) => [key, change(value)]));
}
