export type Key = string | (() => string | Promise<string>);
export declare class Endpoint {
    #private;
    readonly url: URL;
    /** `host:port`, an http or ws address, and the socket's full address all name the same server. */
    constructor(address: string | URL, key: Key | undefined, socketClass?: {
        new (url: string | URL, protocols?: string | string[]): WebSocket;
        prototype: WebSocket;
        readonly CONNECTING: 0;
        readonly OPEN: 1;
        readonly CLOSING: 2;
        readonly CLOSED: 3;
    });
    /** A page cannot set a socket's headers, so the key goes as a subprotocol. */
    openSocket(): Promise<WebSocket>;
    fetch(path: string, options?: RequestInit): Promise<Response>;
}
