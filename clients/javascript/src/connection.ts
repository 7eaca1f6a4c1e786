// One socket to /v1/session. If it is lost, it is opened again, and all that was not answered is sent again.

import { pack, unpack } from "./codec.js";
import type { Endpoint } from "./endpoint.js";
import { Heartbeat } from "./heartbeat.js";
import { ConnectionError, type Message, ServiceError } from "./types.js";

const HANDSHAKE_MS = 10_000;
const HELLO_MS = 30_000; // When reconnecting. The link may die while the server loads its models.
const LONGEST_PAUSE_MS = 1000;

export type State = "connected" | "reconnecting" | "closed";

/** Takes a session's messages that answer no request. */
export interface Inbox {
  receive(message: Message): void;
  /** There is a new socket. */
  resume(): void;
  fail(error: Error): void;
}

interface Unanswered {
  data: Uint8Array<ArrayBuffer>;
  resolve(reply: Message): void;
  reject(error: Error): void;
}

export class Connection {
  hello: Message = {};
  state: State = "reconnecting";
  /** Why it is closed. */
  error: Error | null = null;
  onchange = () => {};
  readonly inboxes = new Map<string, Inbox>();
  /** The ids in use. A session expires unless some connection has named it. */
  readonly sessions = new Set<string>();
  #endpoint: Endpoint;
  #reconnectMs: number;
  #socket: WebSocket | undefined;
  #heartbeat = new Heartbeat();
  #waiting = new Map<number, Unanswered>();
  #requests = 0;

  constructor(endpoint: Endpoint, reconnectFor: number) {
    this.#endpoint = endpoint;
    this.#reconnectMs = 1000 * reconnectFor;
  }

  async open(helloMs?: number): Promise<void> {
    const socket = await this.#endpoint.openSocket();
    this.#socket = socket;
    const greeting = await firstMessage(socket, helloMs);
    if (this.error) return this.#abandonSocket(); // The client was closed meanwhile.
    if (greeting?.type !== "hello") {
      this.#abandonSocket();
      throw greeting ? asError(greeting) : await this.#whyNoSocket();
    }
    this.hello = greeting;
    socket.onmessage = ({ data }) => this.#deliver(unpack(data));
    socket.onclose = () => this.#reconnect();
    this.#heartbeat.start(
      () => this.tell("ping"),
      () => this.#reconnect(),
    );
    this.state = "connected";
    this.#resend();
    this.onchange();
  }

  /** Its request token makes it safe to send again. */
  async request(type: string, fields: Message): Promise<Message> {
    if (this.error) throw this.error;
    const request = this.#requests++;
    const data = this.#encode({ type, request, ...fields, token: fields.token ?? randomToken() });
    const reply = new Promise<Message>((resolve, reject) => this.#waiting.set(request, { data, resolve, reject }));
    this.#write(data);
    return reply.finally(() => this.#waiting.delete(request));
  }

  /** A request whose reply is dropped. */
  tell(type: string, fields: Message = {}): void {
    this.send(type, { ...fields, request: this.#requests++ });
  }

  /** It is dropped if there is no socket. A refusal goes to the session's inbox. */
  send(type: string, fields: Message): void {
    this.#write(this.#encode({ type, ...fields }));
  }

  close(error: Error = new ConnectionError("the client is closed")): void {
    if (this.error) return;
    this.error = error;
    this.state = "closed";
    this.#abandonSocket();
    for (const { reject } of this.#waiting.values()) reject(error);
    for (const inbox of this.inboxes.values()) inbox.fail(error);
    this.onchange();
  }

  #encode(message: Message): Uint8Array<ArrayBuffer> {
    const data = pack(message);
    const limit = this.hello.limits.message_bytes;
    // The server would close the socket, and the message would be sent again for ever.
    if (data.length > limit)
      throw new ServiceError("too_large", `it has ${data.length} bytes, and the limit is ${limit}`);
    return data;
  }

  #write(data: Uint8Array<ArrayBuffer>): void {
    if (this.state === "connected") this.#socket?.send(data);
  }

  #resend(): void {
    for (const session of this.sessions) this.tell("attach", { session });
    for (const inbox of this.inboxes.values()) inbox.resume();
    for (const { data } of this.#waiting.values()) this.#write(data);
  }

  #deliver(message: Message): void {
    this.#heartbeat.hear();
    // The server is stopping, or the access token has expired. Either way the request goes to the next socket.
    if (message.code === "unavailable" || message.code === "unauthorized") return;
    if ("request" in message) {
      const unanswered = this.#waiting.get(message.request);
      if (message.type === "error") unanswered?.reject(asError(message));
      else unanswered?.resolve(message);
    } else if ("session" in message) {
      this.inboxes.get(message.session)?.receive(message);
    } else if (message.type === "error") {
      // The server could not read some request at all. Failing them all is better than one waiting for ever.
      for (const { reject } of this.#waiting.values()) reject(asError(message));
    }
  }

  async #reconnect(): Promise<void> {
    this.#abandonSocket();
    this.state = "reconnecting";
    this.onchange();
    const deadline = performance.now() + this.#reconnectMs;
    for (let pause = 50; this.state === "reconnecting"; pause = Math.min(2 * pause, LONGEST_PAUSE_MS)) {
      try {
        await this.open(Math.min(HELLO_MS, Math.max(deadline - performance.now(), LONGEST_PAUSE_MS)));
        return;
      } catch (error) {
        if (isRefusal(error) || performance.now() > deadline) return this.close(error as Error);
        await new Promise((resolve) => setTimeout(resolve, pause));
      }
    }
  }

  #abandonSocket(): void {
    this.#heartbeat.stop();
    if (!this.#socket) return;
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close(1000);
  }

  /** A browser does not tell why a socket failed, so the same key is tried over HTTP. */
  async #whyNoSocket(): Promise<Error> {
    const signal = AbortSignal.timeout(HANDSHAKE_MS);
    const answer = await this.#endpoint.fetch("v1/models", { signal }).catch((error) => error);
    const problem = `cannot connect to ${this.#endpoint.url}; a page on another site also needs --allow-origin`;
    return isRefusal(answer) ? answer : new ConnectionError(problem);
  }
}

export function asError({ code, message, field }: Message): ServiceError {
  return new ServiceError(code, message, field);
}

/** Trying again would not help. */
function isRefusal(error: unknown): error is ServiceError {
  return error instanceof ServiceError && ["unauthorized", "forbidden", "unsupported_version"].includes(error.code);
}

/** Null if the socket fails. A server that is loading says nothing for minutes, so by default hello has no limit. */
function firstMessage(socket: WebSocket, helloMs?: number): Promise<Message | null> {
  return new Promise((resolve) => {
    let timer = setTimeout(resolve, HANDSHAKE_MS, null);
    const finish = (message: Message | null) => {
      clearTimeout(timer);
      resolve(message);
    };
    socket.onopen = () => {
      clearTimeout(timer);
      if (helloMs) timer = setTimeout(resolve, helloMs, null);
    };
    socket.onmessage = ({ data }) => finish(unpack(data));
    socket.onclose = socket.onerror = () => finish(null);
  });
}

/** `crypto.randomUUID` is missing on pages that are served over plain HTTP. */
export function randomToken(): string {
  return Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");
}
