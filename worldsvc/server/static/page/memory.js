// The admin's view Memory, from /stats.

import { breakdown, formatBytes, total } from "./bytes.js";
import { SessionTable } from "./sessions.js";
import { byId, element, setText, sleep } from "./view.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;

const percent = (share) => `${Math.round(100 * share)}%`;

export class Memory {
  #client;
  #table = new SessionTable((session) => this.#close(session));
  #isVisible = false;

  constructor(client) {
    this.#client = client;
    this.#poll();
  }

  get isOffered() {
    return this.#client.isAdmin;
  }

  update(isVisible) {
    const hasAppeared = isVisible && !this.#isVisible;
    this.#isVisible = isVisible;
    if (this.#client.state !== "connected") this.#showStale();
    else if (hasAppeared) this.#refresh();
  }

  async #poll() {
    for (; ; await sleep(POLL_MS)) if (this.#isVisible) await this.#refresh();
  }

  async #refresh() {
    let stats;
    try {
      stats = await (await this.#client.fetch("stats", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    } catch {
      return this.#showStale();
    }
    byId("memory").classList.remove("stale");
    setText(byId("memory-total"), `${formatBytes(stats.total_nbytes)} in sessions`);
    setText(byId("session-count"), stats.sessions.length);
    byId("devices").replaceChildren(...Object.entries(stats.devices).map(showDevice), showDisk(stats.disk));
    byId("workers").replaceChildren(...stats.workers.map(showWorker));
    this.#table.show(stats.sessions);
  }

  #showStale() {
    byId("memory").classList.add("stale");
    setText(byId("memory-total"), "out of date: the server does not answer");
  }

  async #close({ id, owner }) {
    if (!confirm(`Close the session ${id}? Its owner will lose it.`)) return;
    await this.#client.fetch(`v1/sessions/${encodeURIComponent(id)}?owner=${owner}`, { method: "DELETE" });
    await this.#refresh();
  }
}

function showPlace(name, notes, parts) {
  const title = element("div", { className: "row" }, element("b", {}, name), formatBytes(total(parts)));
  return element("div", {}, title, element("p", { className: "quiet" }, notes.join("; ")), ...breakdown(parts));
}

function showDevice([name, device]) {
  const { weights, session_state, workspace, budget, committed_time, wanted_time } = device;
  const process = device.resident ?? device.reserved;
  const notes = [`sessions may take ${formatBytes(budget)}`];
  if (process) notes.push(`the worker holds ${formatBytes(process)}`);
  if (committed_time !== undefined) notes.push(`${percent(committed_time)} of its time is committed`);
  if (wanted_time > committed_time) notes.push(`${percent(wanted_time)} is wanted`);
  return showPlace(name, notes, { weights, "session state": session_state, workspace });
}

function showDisk({ budget = 0, session_state = 0 }) {
  return showPlace("disk", [`sessions may take ${formatBytes(budget)}`], { "session state": session_state });
}

function showWorker({ id, ranks, alive, draining, queued }) {
  const work = draining ? "draining" : `${queued} steps queued`;
  const parts = [`worker ${id}`, ...ranks.map(({ device }) => device), alive ? work : "down, so its figures are stale"];
  return element("li", { className: "quiet" }, parts.join(" · "));
}
