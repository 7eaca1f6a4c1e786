export { NdArray } from "./arrays.js";
export { Client, type ClientOptions, type OpenOptions } from "./client.js";
export { Controls } from "./controls.js";
export { draw, Screen } from "./screen.js";
export { Session, type StepOptions } from "./session.js";
export { Stream, type StreamOptions } from "./stream.js";
export { type Chunk, ConnectionError, type Control, type Field, type Frame, type Inputs, type Mode, type Model, ServiceError, } from "./types.js";
