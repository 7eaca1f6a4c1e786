import { Session } from "./session.js";
import type { Inputs, Model } from "./types.js";
export interface ClientOptions {
    /** An API key or a token. A function is asked before each connection and each `fetch`, so it can renew a token. */
    key?: string | (() => string | Promise<string>);
    /** For how many seconds a lost socket is tried again. The default is 120. */
    reconnectFor?: number;
    /** For a runtime that has none, such as Node 20. The package `ws` has one. */
    WebSocket?: new (address: string, protocols: string[]) => unknown;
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
export declare class Client extends EventTarget {
    #private;
    private constructor();
    /** It waits while the server loads its models. */
    static connect(address?: string | URL, options?: ClientOptions): Promise<Client>;
    get state(): "connected" | "reconnecting" | "closed";
    /** Why it is closed. */
    get error(): Error | null;
    get models(): Model[];
    /** The key's id, as in `/stats`. It is empty on a server without keys, and null for a token. */
    get owner(): string | null;
    /** With a token: the ids of the sessions that it could use when it connected, oldest first. */
    get tokenSessions(): string[];
    get isAdmin(): boolean;
    open({ inputs, ...fields }?: OpenOptions): Promise<Session>;
    /** Continue a session that is already open. */
    attach(id: string): Promise<Session>;
    /** A REST call with the key, such as `fetch("v1/models")`. A refusal throws `ServiceError`. */
    fetch(path: string, options?: RequestInit): Promise<Response>;
    /** Disconnect. Sessions stay open on the server. */
    close(): void;
}
