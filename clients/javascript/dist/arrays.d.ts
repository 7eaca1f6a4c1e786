declare const VIEWS: {
    "|u1": Uint8ArrayConstructor;
    "|i1": Int8ArrayConstructor;
    "<u2": Uint16ArrayConstructor;
    "<i2": Int16ArrayConstructor;
    "<u4": Uint32ArrayConstructor;
    "<i4": Int32ArrayConstructor;
    "<u8": BigUint64ArrayConstructor;
    "<i8": BigInt64ArrayConstructor;
    "<f4": Float32ArrayConstructor;
    "<f8": Float64ArrayConstructor;
};
export type TypedArray = InstanceType<(typeof VIEWS)[keyof typeof VIEWS]> | Uint8ClampedArray;
/** Numbers with a shape, in row-major order. */
export declare class NdArray {
    data: TypedArray;
    shape: number[];
    /** As NumPy writes it. For one that has no typed array, `data` holds the bytes. */
    dtype: string;
    constructor(data: TypedArray, shape?: number[], dtype?: string);
    /** Views along the first axis, such as a clip's frames. */
    rows(): NdArray[];
}
/** The bytes are copied, because within a message they may not be aligned. */
export declare function fromBytes(bytes: Uint8Array, shape: number[], dtype: string): NdArray;
export {};
