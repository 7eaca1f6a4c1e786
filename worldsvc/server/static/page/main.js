// Connecting, and the tabs. Each view is made once, and `update` tells it of every change outside it.

import { ConnectionError } from "../worldsvc.js";
import { Account } from "./account.js";
import { ignoreSecondClicks } from "./actions.js";
import { Create } from "./create.js";
import { Memory } from "./memory.js";
import { Play } from "./play.js";
import { Task } from "./task.js";
import { Videos } from "./videos.js";
import { byId, showProblem, sleep } from "./view.js";

const VIEWS = { play: Play, task: Task, video: Videos, create: Create, memory: Memory };
const STATUS = { connected: "Connected", reconnecting: "Reconnecting…", closed: "Not signed in" };

const views = new Map();
const account = new Account(() => Promise.allSettled([...views.values()].map((view) => view.closeSessions?.())));
const tabOf = (name) => byId(`${name}-tab`);

function showStatus(state) {
  byId("status").textContent = STATUS[state];
  byId("status").classList.toggle("live", state === "connected");
}

function render(client) {
  showStatus(client.state);
  account.render();
  if (client.state === "closed") account.askForKey(client.error);
  const offered = [...views.keys()].filter((name) => client.state !== "closed" && views.get(name).isOffered);
  const chosen = offered.find((name) => location.hash === `#${name}`) ?? offered[0];
  for (const [name, view] of views) {
    Object.assign(tabOf(name), { hidden: !offered.includes(name), tabIndex: name === chosen ? 0 : -1 });
    tabOf(name).setAttribute("aria-selected", name === chosen);
    byId(name).hidden = name !== chosen;
    view.update(name === chosen && !document.hidden);
  }
}

function listenToTabs(client) {
  const choose = (name) => {
    history.replaceState(null, "", `#${name}`);
    showProblem("");
    render(client);
  };
  for (const name of views.keys()) {
    tabOf(name).addEventListener("click", () => {
      choose(name);
      if (name === "play") byId("play-view").focus(); // On the tab, the arrow keys would change it again.
    });
    tabOf(name).addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      const shown = [...views.keys()].filter((each) => !tabOf(each).hidden);
      const next = shown.at((shown.indexOf(name) + step) % shown.length);
      choose(next);
      tabOf(next).focus();
    });
  }
}

/** Null if the server refuses. */
async function firstConnection() {
  for (; ; await sleep(1000)) {
    try {
      return await account.connect();
    } catch (error) {
      if (error instanceof ConnectionError) continue;
      showStatus("closed");
      account.askForKey(error);
      return null;
    }
  }
}

ignoreSecondClicks();
byId("problem-dismiss").addEventListener("click", () => showProblem(""));
const client = await firstConnection();
byId("waiting").hidden = true;
if (client) {
  for (const [name, View] of Object.entries(VIEWS)) views.set(name, new View(client));
  listenToTabs(client);
  client.addEventListener("statechange", () => render(client));
  document.addEventListener("visibilitychange", () => render(client));
  addEventListener("hashchange", () => render(client));
  render(client);
}
