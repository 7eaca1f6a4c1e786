import type { Endpoint } from "./endpoint.js";
import { type Message, ServiceError } from "./types.js";
export type State = "connected" | "reconnecting" | "closed";
/** Takes a session's messages that answer no request. */
export interface Inbox {
    receive(message: Message): void;
    /** There is a new socket. */
    resume(): void;
    fail(error: Error): void;
}
export declare class Connection {
    #private;
    hello: Message;
    state: State;
    /** Why it is closed. */
    error: Error | null;
    onchange: () => void;
    readonly inboxes: Map<string, Inbox>;
    /** The ids in use. A session expires unless some connection has named it. */
    readonly sessions: Set<string>;
    constructor(endpoint: Endpoint, reconnectFor: number);
    open(helloMs?: number): Promise<void>;
    /** Its request token makes it safe to send again. */
    request(type: string, fields: Message): Promise<Message>;
    /** A request whose reply is dropped. */
    tell(type: string, fields?: Message): void;
    /** It is dropped if there is no socket. A refusal goes to the session's inbox. */
    send(type: string, fields: Message): void;
    close(error?: Error): void;
}
export declare function asError({ code, message, field }: Message): ServiceError;
/** `crypto.randomUUID` is missing on pages that are served over plain HTTP. */
export declare function randomToken(): string;
