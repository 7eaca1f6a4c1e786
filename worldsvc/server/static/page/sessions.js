// The admin's table of sessions. Its rows are kept and changed in place, so focus, selections and open details last.

import { act } from "./actions.js";
import { breakdown, formatBytes, total } from "./bytes.js";
import { arrange, byId, element, setText } from "./view.js";

// For each column, the value that it sorts by, and how that is written.
const COLUMNS = {
  Session: [({ id }) => id],
  Memory: [({ nbytes }) => total(nbytes), formatBytes],
  Disk: [({ disk_nbytes }) => disk_nbytes ?? 0, formatBytes],
  Owner: [({ owner }) => owner || "no key"],
  Model: [({ model, mode }) => `${model} · ${mode}`],
  Where: [({ tier }) => tier],
  Steps: [({ steps }) => steps],
};

export class SessionTable {
  #close;
  #sessions = [];
  #rows = new Map(); // By owner and id.
  #sortedBy = "Memory";
  #isDescending = true;

  constructor(close) {
    this.#close = close;
    const heading = (name) => {
      const button = element("button", { type: "button", className: "plain" }, name);
      button.addEventListener("click", () => this.#sortBy(name));
      return element("th", { scope: "col" }, button);
    };
    byId("session-columns").append(...Object.keys(COLUMNS).map(heading), element("th", { ariaLabel: "Actions" }));
  }

  /** Under the pointer or the focus, rows keep their order, so that Close stays beside the session that was meant. */
  show(sessions, mayReorder = !byId("sessions").matches(":hover, :focus-within")) {
    const body = byId("sessions");
    const [valueFor] = COLUMNS[this.#sortedBy];
    const compare = (a, b) => (valueFor(a) > valueFor(b)) - (valueFor(a) < valueFor(b));
    const sorted = sessions.toSorted((a, b) => (this.#isDescending ? compare(b, a) : compare(a, b)));
    this.#sessions = sessions;
    this.#rows = new Map(sorted.map((session) => this.#updatedRow(session)));
    const rows = new Set(this.#rows.values());
    const staying = mayReorder ? [] : [...body.children].filter((row) => rows.has(row));
    arrange(body, [...new Set([...staying, ...rows])]);
    const direction = this.#isDescending ? "descending" : "ascending";
    for (const cell of byId("session-columns").children) {
      cell.ariaSort = cell.textContent === this.#sortedBy ? direction : null;
    }
  }

  #sortBy(name) {
    this.#isDescending = name !== this.#sortedBy || !this.#isDescending;
    this.#sortedBy = name;
    this.show(this.#sessions, true);
  }

  #updatedRow(session) {
    const key = `${session.owner}/${session.id}`;
    const row = this.#rows.get(key) ?? this.#newRow(session);
    Object.values(COLUMNS).forEach(([valueFor, format = String], index) => {
      if (index) setText(row.cells[index], format(valueFor(session)));
    });
    const details = row.querySelector("details");
    details.ontoggle = () => details.open && details.lastChild.replaceChildren(...describe(session));
    details.ontoggle();
    return [key, row];
  }

  #newRow(session) {
    const details = element("details", {}, element("summary", {}, session.id), element("div", {}));
    const button = element("button", { type: "button", ariaLabel: `Close ${session.id}` }, "Close");
    act(button, () => this.#close(session));
    const cells = Object.keys(COLUMNS).map(() => element("td", {}));
    cells[0].append(details);
    return element("tr", {}, ...cells, element("td", {}, button));
  }
}

function describe({ worker, items, shared_nbytes, realtime, wanted_time, late_chunks, error }) {
  const notes = [`worker ${worker ?? "none"}`, `${formatBytes(total(shared_nbytes))} shared`];
  if (wanted_time) notes.push(realtime ? "in real time" : "not in real time");
  if (wanted_time || late_chunks) notes.push(`${late_chunks} late chunks`);
  return [element("p", { className: "quiet" }, error ?? notes.join(" · ")), ...breakdown(items)];
}
