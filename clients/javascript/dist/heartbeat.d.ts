/** Notices a link that has died without a word, for which TCP takes minutes. */
export declare class Heartbeat {
    #private;
    start(ping: () => void, giveUp: () => void): void;
    hear(): void;
    stop(): void;
}
