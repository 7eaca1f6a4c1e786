const VIEWS = {
  "|u1": Uint8Array,
  "|i1": Int8Array,
  "<u2": Uint16Array,
  "<i2": Int16Array,
  "<u4": Uint32Array,
  "<i4": Int32Array,
  "<u8": BigUint64Array,
  "<i8": BigInt64Array,
  "<f4": Float32Array,
  "<f8": Float64Array,
};

export type TypedArray = InstanceType<(typeof VIEWS)[keyof typeof VIEWS]> | Uint8ClampedArray;

/** Numbers with a shape, in row-major order. */
export class NdArray {
  data: TypedArray;
  shape: number[];
  /** As NumPy writes it. For one that has no typed array, `data` holds the bytes. */
  dtype: string;

  constructor(data: TypedArray, shape: number[] = [data.length], dtype?: string) {
    this.data = data;
    this.shape = shape;
    this.dtype = dtype ?? Object.entries(VIEWS).find(([, view]) => data instanceof view)?.[0] ?? "|u1";
  }

  /** Views along the first axis, such as a clip's frames. */
  rows(): NdArray[] {
    const [count, ...shape] = this.shape;
    const size = this.data.length / count;
    const row = (index: number) => this.data.subarray(index * size, (index + 1) * size);
    return Array.from({ length: count }, (_, index) => new NdArray(row(index), shape, this.dtype));
  }
}

/** The bytes are copied, because within a message they may not be aligned. */
export function fromBytes(bytes: Uint8Array, shape: number[], dtype: string): NdArray {
  const view = VIEWS[dtype as keyof typeof VIEWS] ?? Uint8Array;
  return new NdArray(new view(new Uint8Array(bytes).buffer), shape, dtype);
}
