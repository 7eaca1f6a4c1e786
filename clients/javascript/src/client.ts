import { withFilesRead } from "./codec.js";
import { Connection } from "./connection.js";
import { Endpoint } from "./endpoint.js";
import { Session } from "./session.js";
import type { Inputs, Message, Model } from "./types.js";

export interface ClientOptions {
  /** An API key or a token. A function is asked before each connection and each `fetch`, so it can renew a token. */
  key?: string | (() => string | Promise<string>);
  /** For how many seconds a lost socket is tried again. The default is 120. */
  reconnectFor?: number;
  /** For a runtime that has none, such as Node 20. The package `ws` has one. */
  WebSocket?: new (
    address: string,
    protocols: string[],
  ) => unknown;
}

export interface OpenOptions {
  model?: string;
  mode?: string;
  prompt?: string;
  seed?: number;
  /** The mode's start inputs, such as `image`. */
  inputs?: Inputs;
  /** Any random text. Opening again with the same gives the same session, even if the first reply never came. */
  token?: string;
}

/** Calls and streams go on across a lost socket. It sends the event `statechange`. */
export class Client extends EventTarget {
  #endpoint: Endpoint;
  #connection: Connection;
  #handles = new Map<string, Session>();

  private constructor(address: string | URL, options: ClientOptions) {
    super();
    this.#endpoint = new Endpoint(address, options.key, options.WebSocket as typeof WebSocket | undefined);
    this.#connection = new Connection(this.#endpoint, options.reconnectFor ?? 120);
    this.#connection.onchange = () => this.dispatchEvent(new Event("statechange"));
  }

  /** It waits while the server loads its models. */
  static async connect(address: string | URL = "ws://127.0.0.1:8000", options: ClientOptions = {}): Promise<Client> {
    const client = new Client(address, options);
    await client.#connection.open();
    return client;
  }

  get state(): "connected" | "reconnecting" | "closed" {
    return this.#connection.state;
  }

  /** Why it is closed. */
  get error(): Error | null {
    return this.#connection.error;
  }

  get models(): Model[] {
    return this.#connection.hello.models;
  }

  /** The key's id, as in `/stats`. It is empty on a server without keys, and null for a token. */
  get owner(): string | null {
    return this.#connection.hello.owner;
  }

  /** With a token: the ids of the sessions that it could use when it connected, oldest first. */
  get tokenSessions(): string[] {
    return this.#connection.hello.sessions;
  }

  get isAdmin(): boolean {
    return this.#connection.hello.admin;
  }

  async open({ inputs, ...fields }: OpenOptions = {}): Promise<Session> {
    return this.#handle(await this.#connection.request("open", { ...fields, inputs: await withFilesRead(inputs) }));
  }

  /** Continue a session that is already open. */
  async attach(id: string): Promise<Session> {
    return this.#handle(await this.#connection.request("attach", { session: id }));
  }

  /** A REST call with the key, such as `fetch("v1/models")`. A refusal throws `ServiceError`. */
  fetch(path: string, options?: RequestInit): Promise<Response> {
    return this.#endpoint.fetch(path, options);
  }

  /** Disconnect. Sessions stay open on the server. */
  close(): void {
    this.#connection.close();
  }

  /** One for each session, so that its calls keep their order. */
  #handle(status: Message): Session {
    const inUse = this.#connection.sessions;
    for (const id of this.#handles.keys()) if (!inUse.has(id)) this.#handles.delete(id);
    inUse.add(status.session);
    const known = this.#handles.get(status.session);
    const session = known ?? new Session(this.#connection, status, (fork) => this.#handle(fork));
    session.update(status);
    this.#handles.set(session.id, session);
    return session;
  }
}
