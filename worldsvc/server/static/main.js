// The tabs, and staying connected. Only the visible tab holds a session.

import { api, setKey } from "./access.js";
import { Connection } from "./connection.js";
import { watchMemory } from "./memory.js";
import { Play } from "./play.js";
import { Task } from "./task.js";
import { Videos } from "./video.js";
import { byId, showProblem, sleep } from "./view.js";

const PANELS = { play: Play, task: Task, video: Videos };
let connection = null;
let chosen = "play";
let running = new AbortController();

function show(name) {
  chosen = name;
  running.abort();
  running = new AbortController();
  showProblem(null);
  for (const other of Object.keys(PANELS)) {
    byId(other).hidden = other !== name;
    byId(`${other}-tab`).setAttribute("aria-selected", other === name);
  }
  if (!connection) return;
  if (name === "video") return new Videos().start(connection.models, running.signal).catch(showProblem);
  const model = connection.models.find(({ family }) => family === "tabletop");
  if (model) return new PANELS[name]().start(connection, model, running.signal).catch(showProblem);
  byId(name).hidden = true;
  showProblem({ message: "This needs the built-in model. Add `tabletop` to the models that you serve." });
}

async function stayConnected() {
  for (; ; await sleep(1000)) {
    const needsKey = (await api("v1/models").catch(() => null))?.status === 401;
    byId("key-form").hidden = !needsKey;
    if (needsKey) continue;
    connection = await Connection.open().catch(() => null);
    if (!connection) continue;
    Object.assign(byId("status"), { className: "live", textContent: connection.models.map(({ name }) => name).join(", ") });
    show(chosen);
    await new Promise((resolve) => connection.addEventListener("close", resolve));
    connection = null;
    running.abort();
    Object.assign(byId("status"), { className: "", textContent: "Reconnecting…" });
  }
}

for (const name of Object.keys(PANELS)) byId(`${name}-tab`).addEventListener("click", () => show(name));
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
});
addEventListener("pagehide", () => running.abort());
show(chosen);
watchMemory();
stayConnected();
