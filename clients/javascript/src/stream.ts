import { asChunk } from "./codec.js";
import { asError, type Connection } from "./connection.js";
import type { Session } from "./session.js";
import type { Chunk, Format, Inputs, Message } from "./types.js";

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
export class Stream extends EventTarget {
  readonly session: Session;
  #connection: Connection;
  #subscription: Message;
  #ended = new AbortController();
  #error: Error | undefined;
  #hasStarted = false;
  #backlog: { chunk: Chunk; ack: number | null }[] = [];
  #wake = () => {};
  #received = 0; // Whole chunks, on this socket.
  #inputs = 0;
  #heldInput: Message | undefined;

  /** @internal */
  constructor(connection: Connection, session: Session, subscription: Message) {
    super();
    this.session = session;
    this.#connection = connection;
    this.#subscription = subscription;
    connection.inboxes.set(session.id, {
      receive: (message) => this.#receive(message),
      resume: () => this.#resume(),
      fail: (error) => this.end(error),
    });
  }

  /** It is aborted when the stream ends. */
  get signal(): AbortSignal {
    return this.#ended.signal;
  }

  /** Offer an input without waiting for its chunk. Gives its number, which a chunk's `input` refers to. */
  push(inputs: Inputs): number {
    const message = { session: this.session.id, input: this.#inputs++, inputs };
    if (!this.signal.aborted) this.#connection.send("input", message);
    const hasCameras = Object.values(this.session.mode.inputs).some(({ kind }) => kind === "frames");
    if (!hasCameras) this.#heldInput = message; // Frames must not enter the history twice.
    return message.input;
  }

  /** The session stays open, and takes steps again. */
  async stop(): Promise<void> {
    this.#backlog = [];
    if (this.end()) await this.session.stopStream(this);
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Chunk, void> {
    try {
      while (this.#backlog.length || !this.signal.aborted) {
        const next = this.#backlog.shift();
        if (!next) {
          await new Promise<void>((resolve) => {
            this.#wake = resolve;
          });
          continue;
        }
        // The server sends only a few chunks ahead of these, so a slow reader gets fresh ones and no queue grows.
        if (next.ack && !this.signal.aborted)
          this.#connection.send("ack", { session: this.session.id, chunks: next.ack });
        if (next.chunk.epoch >= this.session.epoch) yield next.chunk;
      }
      if (this.#error) throw this.#error;
    } finally {
      await this.stop();
    }
  }

  /** @internal It does not tell the server. Says whether the stream was still going. */
  end(error?: Error): boolean {
    if (this.signal.aborted) return false;
    this.#error = error;
    this.#connection.inboxes.delete(this.session.id);
    this.#ended.abort();
    this.#wake();
    return true;
  }

  /** @internal */
  noteStarted(): void {
    this.#hasStarted = true;
  }

  /** @internal */
  noteRestart(): void {
    this.#heldInput = undefined;
    this.dispatchEvent(new Event("restart"));
  }

  #receive(message: Message): void {
    if (message.type === "chunk") {
      const chunk = asChunk(message);
      this.#backlog.push({ chunk, ack: chunk.partial ? null : ++this.#received });
      this.#wake();
      this.dispatchEvent(new CustomEvent("chunk", { detail: chunk }));
    } else if (message.type === "taken") {
      this.dispatchEvent(new CustomEvent("taken", { detail: message.input }));
    } else if (message.type === "error") {
      this.#stopByItself(asError(message));
    } else if (this.#hasStarted && this.#subscription.type === "stream" && message.streaming === false) {
      this.#stopByItself(); // Another client has taken it over, and then stopped it.
    }
  }

  #stopByItself(error?: Error): void {
    this.end(error);
    this.session.stopStream(this).catch(() => {}); // The session may be gone, which the error says.
  }

  #resume(): void {
    this.#received = 0;
    for (const entry of this.#backlog) entry.ack = null;
    if (!this.#hasStarted) return; // Its first request is still unanswered, and is sent again as it is.
    this.#connection.send(this.#subscription.type, this.#subscription);
    if (this.#heldInput) this.#connection.send("input", this.#heldInput);
  }
}
