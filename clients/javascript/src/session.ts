import { asChunk, withFilesRead } from "./codec.js";
import { type Connection, randomToken } from "./connection.js";
import { Stream, type StreamOptions } from "./stream.js";
import { type Chunk, type Format, type Inputs, type Message, type Mode, type Model, ServiceError } from "./types.js";

// The server takes a `stream` with the same request token for the same one, sent again.
const STREAM_TOKEN = "javascript";

export interface StepOptions {
  /** It stays in force for later steps. */
  prompt?: string;
  /** The chunk has only these. */
  outputs?: string[];
  format?: Format;
}

/** A session lives on the server until it is closed, whatever becomes of this object or its client. */
export class Session {
  readonly id: string;
  readonly model: Model;
  readonly mode: Mode;
  prompt = "";
  /** How often it has been reset or rewound. */
  epoch = 0;
  /** By name, the index of the chunk that follows each. */
  marks: Record<string, number> = {};
  #connection: Connection;
  #handle: (status: Message) => Session;
  #nextStep = 0;
  #turn: Promise<unknown> = Promise.resolve();
  #stream: Stream | undefined;

  /** @internal */
  constructor(connection: Connection, status: Message, handle: (status: Message) => Session) {
    this.#connection = connection;
    this.#handle = handle;
    this.id = status.session;
    this.model = status.description ?? connection.hello.models.find(({ name }: Model) => name === status.model);
    this.mode = this.model.modes[status.mode];
  }

  /** One chunk from one input. */
  step(inputs: Inputs = {}, options: StepOptions = {}): Promise<Chunk> {
    return this.#inTurn(async () => {
      const fields = { ...options, inputs: await withFilesRead(inputs) };
      const step = () => this.#request("step", { ...fields, step: this.#nextStep });
      const chunk = await step().catch(async (error) => {
        if (error.code !== "step_out_of_order") throw error;
        this.update(await this.#request("attach")); // Another client has stepped the session.
        return step();
      });
      this.#nextStep = chunk.index + 1;
      this.prompt = chunk.prompt;
      return asChunk(chunk);
    });
  }

  /**
   * Let the server step the session from the newest pushed inputs.
   * This takes the place of any JavaScript client's stream of the session, so that a reloaded page goes on at once.
   */
  stream({ fps, requireRealtime, format, partial }: StreamOptions = {}): Promise<Stream> {
    return this.#subscribe(
      "stream",
      { fps, format, partial, announce_inputs: true, token: STREAM_TOKEN },
      requireRealtime,
    );
  }

  /** Receive the chunks of anyone's steps. */
  watch({ format, partial }: Pick<StreamOptions, "format" | "partial"> = {}): Promise<Stream> {
    return this.#subscribe("watch", { format, partial });
  }

  /** Gives the index of the first chunk that it applies to. */
  async setPrompt(prompt: string): Promise<number> {
    return (await this.#change("prompt", { prompt })).next_step;
  }

  /** Start over, without the marks. What is not given stays as it was. If it is refused, nothing has changed. */
  async reset(options: { prompt?: string; seed?: number; inputs?: Inputs } = {}): Promise<void> {
    await this.#change("reset", options);
  }

  /** Remember the present, and give the mark's name. Using a name again moves that mark. */
  async mark(name: string = randomToken()): Promise<string> {
    await this.#change("mark", { mark: name });
    return name;
  }

  async unmark(name: string): Promise<void> {
    await this.#change("unmark", { mark: name });
  }

  async rewind(name: string): Promise<void> {
    await this.#change("rewind", { mark: name });
  }

  /**
   * A copy, which shares this session's memory until either steps. A `temporary` one ends with the socket.
   * `token` is as for `open`.
   */
  async fork({ seed, ...options }: { seed?: number; temporary?: boolean; token?: string } = {}): Promise<Session> {
    const fields = { ...options, count: 1, seeds: seed === undefined ? undefined : [seed] };
    const { sessions } = await this.#inTurn(() => this.#request("fork", fields));
    return this.#handle(sessions[0]);
  }

  /** End the session and free its memory. Closing it twice does nothing. */
  async close(): Promise<void> {
    this.#stream?.end();
    this.#connection.sessions.delete(this.id);
    await this.#inTurn(() => this.#request("close")).catch((error) => {
      if (!(error instanceof ServiceError && error.code === "unknown_session")) throw error;
    });
  }

  /** @internal */
  update(status: Message): void {
    const hasRestarted = status.epoch !== this.epoch;
    this.prompt = status.prompt;
    this.epoch = status.epoch;
    this.marks = status.marks;
    this.#nextStep = status.next_step;
    if (hasRestarted) this.#stream?.noteRestart();
  }

  /** @internal */
  stopStream(stream: Stream): Promise<void> {
    return this.#inTurn(async () => {
      if (stream === this.#stream) await this.#stop(); // Else a newer one has taken its place.
    });
  }

  async #stop(): Promise<void> {
    this.#stream?.end();
    this.#stream = undefined;
    this.update(await this.#request("stop"));
  }

  #subscribe(type: "stream" | "watch", fields: Message, requireRealtime?: boolean): Promise<Stream> {
    return this.#inTurn(async () => {
      const subscription = { ...fields, type, session: this.id, acknowledges: true };
      if (this.#stream) await this.#stop();
      const stream = new Stream(this.#connection, this, subscription);
      this.#stream = stream;
      try {
        // After a lost socket it goes on even if it no longer fits, so only this first request requires real time.
        this.update(await this.#request(type, { ...subscription, require_realtime: requireRealtime }));
      } catch (error) {
        stream.end();
        throw error;
      }
      stream.noteStarted();
      return stream;
    });
  }

  #change(type: string, { inputs, ...fields }: Message): Promise<Message> {
    return this.#inTurn(async () => {
      const status = await this.#request(type, { ...fields, inputs: inputs && (await withFilesRead(inputs)) });
      this.update(status);
      return status;
    });
  }

  #request(type: string, fields: Message = {}): Promise<Message> {
    return this.#connection.request(type, { ...fields, session: this.id });
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#turn.then(work);
    this.#turn = result.catch(() => {});
    return result;
  }
}
