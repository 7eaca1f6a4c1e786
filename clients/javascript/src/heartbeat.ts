const BEAT_MS = 2000;
const FIRST_PATIENCE = 4; // Beats.
const MOST_PATIENCE = 32;

/** Notices a link that has died without a word, for which TCP takes minutes. */
export class Heartbeat {
  #silentBeats = 0;
  #patience = FIRST_PATIENCE;
  #timer: ReturnType<typeof setInterval> | undefined;

  start(ping: () => void, giveUp: () => void): void {
    let beats = 0;
    this.hear();
    this.#timer = setInterval(() => {
      if (++beats === 2 * MOST_PATIENCE) this.#patience = FIRST_PATIENCE; // This link has proved sound.
      this.#silentBeats += 1;
      if (this.#silentBeats === 2) ping();
      if (this.#silentBeats <= this.#patience) return;
      this.#patience = Math.min(2 * this.#patience, MOST_PATIENCE); // It may only be a large message on a slow link.
      giveUp();
    }, BEAT_MS);
  }

  hear(): void {
    this.#silentBeats = 0;
  }

  stop(): void {
    clearInterval(this.#timer);
  }
}
