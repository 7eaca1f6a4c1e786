// A client of /v1/session.

import { subprotocols } from "./access.js";
import { decode, encode } from "./msgpack.js";

export class Connection extends EventTarget {
  #socket;
  #waiting = new Map();
  #requests = 0;
  /** By session: who takes the chunks and errors that answer no request. */
  listeners = new Map();

  /** Resolves once the server has said hello. */
  static open() {
    const connection = new Connection();
    const socket = new WebSocket(new URL("v1/session", location.href).href.replace(/^http/, "ws"), subprotocols());
    socket.binaryType = "arraybuffer";
    connection.#socket = socket;
    return new Promise((resolve, reject) => {
      socket.onmessage = ({ data }) => {
        const message = decode(data);
        if (message.type === "hello") resolve(Object.assign(connection, { models: message.models }));
        else connection.#deliver(message);
      };
      socket.onclose = () => {
        const error = new Error("The connection to the server was lost.");
        [{ reject }, ...connection.#waiting.values()].forEach((waiter) => waiter.reject(error));
        connection.dispatchEvent(new Event("close"));
      };
    });
  }

  send(type, fields) {
    if (this.#socket.readyState !== WebSocket.OPEN) return false;
    const parts = encode({ type, ...fields }).map((part) => new Uint8Array(part));
    const message = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
    parts.reduce((offset, part) => (message.set(part, offset), offset + part.length), 0);
    this.#socket.send(message);
    return true;
  }

  request(type, fields) {
    const request = this.#requests++;
    return new Promise((resolve, reject) => {
      if (this.send(type, { ...fields, request })) this.#waiting.set(request, { resolve, reject });
      else reject(new Error("There is no connection to the server."));
    });
  }

  #deliver(message) {
    const waiter = this.#waiting.get(message.request);
    this.#waiting.delete(message.request);
    if (!waiter) this.listeners.get(message.session)?.(message);
    else if (message.type === "error") waiter.reject(new Error(message.message));
    else waiter.resolve(message);
  }
}
