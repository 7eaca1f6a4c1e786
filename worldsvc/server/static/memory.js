// Live memory and time, from /stats.

import { api } from "./access.js";
import { byId, element, sleep } from "./view.js";

const PALETTE = ["#7c9cff", "#3ecf8e", "#f0b24a", "#e8749b", "#54c7dd", "#b08cf2", "#c7cf5a", "#e88a5c"];
const MOST_SESSIONS = 50;
const colours = new Map();

const total = (byName) => Object.values(byName).reduce((a, b) => a + b, 0);
const percent = (share) => `${Math.round(100 * share)}%`;

function formatBytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A name keeps its colour wherever it appears. */
function swatch(name, grow) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size % PALETTE.length]);
  const node = element("i", "");
  node.style.background = colours.get(name);
  if (grow) node.style.flexGrow = grow;
  return node;
}

function breakdown(tag, title, note, parts) {
  const entries = Object.entries(parts).sort(([, a], [, b]) => b - a);
  const line = ([name, bytes]) => element("li", "", swatch(name), name, element("span", "", formatBytes(bytes)));
  return element(
    tag,
    "",
    element("div", "row", element("b", "", title), element("span", "", formatBytes(total(parts)))),
    element("p", "quiet", note),
    element("div", "bar", ...entries.map(([name, bytes]) => swatch(name, bytes))),
    element("ul", "legend", ...entries.map(line)),
  );
}

function showDevice([name, { weights, session_state, workspace, budget, resident, reserved, committed_time, wanted_time }]) {
  const process = resident ?? reserved;
  const notes = [`sessions may take ${formatBytes(budget)}`];
  if (process) notes.push(`the worker holds ${formatBytes(process)}`);
  if (committed_time !== undefined) notes.push(`${percent(committed_time)} of its time is committed`);
  if (wanted_time > committed_time) notes.push(`${percent(wanted_time)} is wanted`);
  return breakdown("div", name, notes.join("; "), { weights, "session state": session_state, workspace });
}

function showWorker({ id, ranks, alive, draining, queued }) {
  const state = alive ? (draining ? "draining" : `${queued} steps queued`) : "down, so its figures are stale";
  return element("li", "quiet", [`worker ${id}`, ...ranks.map(({ device }) => device), state].join(" · "));
}

function showSession({ id, worker, model, mode, tier, steps, items, shared_nbytes, realtime, wanted_time, late_chunks }) {
  const notes = [model, mode, `worker ${worker ?? "none"}`, tier, `step ${steps}`, `${formatBytes(total(shared_nbytes))} shared`];
  if (wanted_time) notes.push(realtime ? "in real time" : "not in real time");
  if (wanted_time || late_chunks) notes.push(`${late_chunks} late chunks`);
  return breakdown("li", id, notes.join(" · "), items);
}

export async function watchMemory() {
  for (; ; await sleep(1000)) {
    const response = document.hidden ? null : await api("stats").catch(() => null);
    if ([401, 403].includes(response?.status)) byId("memory-total").textContent = "needs the admin key";
    if (!response?.ok) continue;
    const stats = await response.json();
    const largest = stats.sessions.toSorted((a, b) => total(b.nbytes) - total(a.nbytes)).slice(0, MOST_SESSIONS);
    byId("memory-total").textContent = `${formatBytes(stats.total_nbytes)} in sessions`;
    byId("session-count").textContent =
      largest.length < stats.sessions.length ? `the largest ${largest.length} of ${stats.sessions.length}` : largest.length;
    byId("devices").replaceChildren(...Object.entries(stats.devices).map(showDevice));
    byId("workers").replaceChildren(...stats.workers.map(showWorker));
    byId("sessions").replaceChildren(...largest.map(showSession));
  }
}
