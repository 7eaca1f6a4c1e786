// A server's address and the key for it.

import { ConnectionError, type Message, ServiceError } from "./types.js";

export type Key = string | (() => string | Promise<string>);

export class Endpoint {
  readonly url: URL;
  #key: Key | undefined;
  #WebSocket: typeof WebSocket;

  /** `host:port`, an http or ws address, and the socket's full address all name the same server. */
  constructor(address: string | URL, key: Key | undefined, socketClass = globalThis.WebSocket) {
    if (!socketClass) {
      throw new TypeError(
        "there is no WebSocket; use Node 22, `node --experimental-websocket`, or the option WebSocket",
      );
    }
    const text = String(address);
    this.url = new URL(text.includes("://") ? text.replace(/^ws/, "http") : `http://${text}`);
    this.url.pathname = this.url.pathname.replace(/(\/v1\/session)?\/*$/, "/");
    this.#key = key;
    this.#WebSocket = socketClass;
  }

  /** A page cannot set a socket's headers, so the key goes as a subprotocol. */
  async openSocket(): Promise<WebSocket> {
    const key = btoa(await this.#keyBytes())
      .replaceAll("+", "-")
      .replaceAll("/", "_")
      .replaceAll("=", "");
    const address = new URL("v1/session?protocol=1&keys=string", this.url).href.replace(/^http/, "ws");
    const socket = new this.#WebSocket(address, key ? ["worldsvc", `key.${key}`] : []);
    socket.binaryType = "arraybuffer";
    return socket;
  }

  async fetch(path: string, options: RequestInit = {}): Promise<Response> {
    const headers = new Headers(options.headers);
    const key = await this.#keyBytes();
    if (key) headers.set("Authorization", `Bearer ${key}`);
    const response = await fetch(new URL(path.replace(/^\//, ""), this.url), { ...options, headers }).catch((cause) => {
      throw options.signal?.aborted ? cause : new ConnectionError(`cannot reach ${this.url}`, { cause });
    });
    if (response.ok) return response;
    const body: Message | null = await response.json().catch(() => null); // A proxy may have written it.
    const { code = "unavailable", message = `the server answered with ${response.status}`, param } = body?.error ?? {};
    throw new ServiceError(code, message, param);
  }

  /** The key's UTF-8, with a character for each byte, as headers and `btoa` take it. */
  async #keyBytes(): Promise<string> {
    const key = typeof this.#key === "function" ? await this.#key() : this.#key;
    return String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  }
}
