// The key. Each change of it loads the page afresh, so nothing that one key has shown is left for another.

import { Client } from "../worldsvc.js";
import { act } from "./actions.js";
import { forget, Saved } from "./store.js";
import { byId, sleep } from "./view.js";

const LONGEST_GOODBYE_MS = 3000;
const savedKey = new Saved(sessionStorage, "key", "");
const connect = (key) => Client.connect(new URL(".", location.href), { key, reconnectFor: Infinity });

export class Account {
  #client = null;

  /** `closeSessions` is called before signing out. */
  constructor(closeSessions) {
    act(byId("key-form"), () => this.#signIn(byId("key").value.trim()));
    act(byId("admin-key"), () => this.#toggleAdminForm());
    act(byId("sign-out"), () => this.#signOut(closeSessions));
    byId("sign-out").hidden = !savedKey.value;
  }

  /** It throws the server's refusal, if it has one. */
  async connect() {
    this.#client = await connect(savedKey.value);
    return this.#client;
  }

  render() {
    byId("admin-key").hidden = this.#client.isAdmin || this.#client.state === "closed";
  }

  /** The server has refused the connection. */
  askForKey({ code, message }) {
    const needed = savedKey.value ? "The server no longer knows your key." : "This server needs a key.";
    this.#showForm(code === "unauthorized" ? needed : `The server refuses this page: ${message}.`);
  }

  #toggleAdminForm() {
    if (byId("key-form").hidden) this.#showForm("The admin key shows every session's memory.");
    else byId("key-form").hidden = true;
  }

  #showForm(reason) {
    byId("key-form").hidden = false;
    byId("key-reason").textContent = reason;
    byId("key").focus();
    byId("key").select();
  }

  async #signIn(key) {
    let client;
    try {
      client = await connect(key);
    } catch (error) {
      if (error.code !== "unauthorized") throw error;
      return this.#showForm("The server does not know this key.");
    }
    client.close();
    const wantsAdmin = this.#client !== null && this.#client.state !== "closed";
    if (wantsAdmin && !client.isAdmin) return this.#showForm("That is not the admin key.");
    savedKey.value = key;
    if (wantsAdmin) location.hash = "memory";
    location.reload();
  }

  /** Sessions that cannot be closed in time will expire. */
  async #signOut(closeSessions) {
    await Promise.race([closeSessions(), sleep(LONGEST_GOODBYE_MS)]);
    await forget(this.#client?.owner);
    location.reload();
  }
}
