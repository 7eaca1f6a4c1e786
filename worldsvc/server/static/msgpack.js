// The part of msgpack that the session protocol uses.

export class NdArray {
  constructor(dtype, shape, values) {
    Object.assign(this, { dtype, shape, values });
  }
}

const TYPED_ARRAYS = { "|u1": Uint8Array, "<f4": Float32Array };
const utf8 = { encode: (text) => new TextEncoder().encode(text), decode: (bytes) => new TextDecoder().decode(bytes) };

/** The message, as a list of byte strings. Every length takes its widest form, which is always valid. */
export function encode(value, parts = []) {
  const head = (marker, setter, size, number) => {
    const view = new DataView(new ArrayBuffer(1 + size));
    view.setUint8(0, marker);
    view[setter](1, number);
    parts.push(view.buffer);
  };
  const sized = (marker, length) => head(marker, "setUint32", 4, length);
  const map = (entries) => {
    sized(0xdf, entries.length);
    entries.flat().forEach((item) => encode(item, parts));
  };
  if (value === null || value === undefined) parts.push(Uint8Array.of(0xc0));
  else if (typeof value === "boolean") parts.push(Uint8Array.of(value ? 0xc3 : 0xc2));
  else if (Number.isSafeInteger(value)) head(0xd3, "setBigInt64", 8, BigInt(value));
  else if (typeof value === "number") head(0xcb, "setFloat64", 8, value);
  else if (typeof value === "string" || value instanceof Uint8Array) {
    const bytes = typeof value === "string" ? utf8.encode(value) : value;
    sized(typeof value === "string" ? 0xdb : 0xc6, bytes.length);
    parts.push(bytes);
  } else if (Array.isArray(value)) {
    sized(0xdd, value.length);
    value.forEach((item) => encode(item, parts));
  } else if (value instanceof NdArray) {
    const data = new Uint8Array(value.values.buffer, value.values.byteOffset, value.values.byteLength);
    map(Object.entries({ __ndarray__: true, dtype: value.dtype, shape: value.shape, data }));
  } else map(Object.entries(value));
  return parts;
}

export function decode(buffer) {
  const view = new DataView(buffer);
  let offset = 0;
  const number = (kind) => {
    const value = view[`get${kind}`](offset);
    offset += Number(kind.match(/\d+/)) / 8;
    return Number(value);
  };
  const bytes = (length) => new Uint8Array(buffer.slice(offset, (offset += length)));
  const text = (length) => utf8.decode(bytes(length));
  const list = (length) => Array.from({ length }, next);
  const map = (length) => {
    const name = (key) => (key instanceof Uint8Array ? utf8.decode(key) : key);
    const entries = Object.fromEntries(Array.from({ length }, () => [name(next()), next()]));
    if (!entries.__ndarray__) return entries;
    return new NdArray(entries.dtype, entries.shape, new TYPED_ARRAYS[entries.dtype](entries.data.buffer));
  };
  const LENGTHS = ["Uint8", "Uint16", "Uint32"];
  const NUMBERS = ["Float32", "Float64", ...LENGTHS, "BigUint64", "Int8", "Int16", "Int32", "BigInt64"];

  function next() {
    const marker = number("Uint8");
    if (marker < 0x80) return marker;
    if (marker < 0x90) return map(marker - 0x80);
    if (marker < 0xa0) return list(marker - 0x90);
    if (marker < 0xc0) return text(marker - 0xa0);
    if (marker >= 0xe0) return marker - 0x100;
    if (marker <= 0xc3) return marker === 0xc0 ? null : marker === 0xc3;
    if (marker <= 0xc6) return bytes(number(LENGTHS[marker - 0xc4]));
    if (marker >= 0xde) return map(number(LENGTHS[marker - 0xdd]));
    if (marker >= 0xdc) return list(number(LENGTHS[marker - 0xdb]));
    if (marker >= 0xd9) return text(number(LENGTHS[marker - 0xd9]));
    return number(NUMBERS[marker - 0xca]);
  }
  return next();
}
