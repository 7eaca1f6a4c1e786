// What the browser keeps across reloads. Each key has its own, under its owner id.

const PREFIX = `worldsvc ${location.pathname} `;

/** One value in `localStorage`, which the browser's tabs share, or in `sessionStorage`, which is one tab's. */
export class Saved {
  #storage;
  #name;
  #initial;

  constructor(storage, name, initial = null) {
    this.#storage = storage;
    this.#name = PREFIX + name;
    this.#initial = initial;
  }

  get value() {
    return JSON.parse(this.#storage.getItem(this.#name)) ?? this.#initial;
  }

  set value(value) {
    this.#storage.setItem(this.#name, JSON.stringify(value));
  }
}

export const randomText = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function inResults(work) {
  const opening = indexedDB.open(`${PREFIX}results`);
  opening.onupgradeneeded = () => opening.result.createObjectStore("results", { keyPath: "id", autoIncrement: true });
  const database = await settled(opening);
  try {
    const transaction = database.transaction("results", "readwrite");
    const request = work(transaction.objectStore("results"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  } finally {
    database.close();
  }
}

/** Images and sounds, which the server does not keep. */
export const savedResults = {
  of: async (owner) => (await inResults((store) => store.getAll())).filter((result) => result.owner === owner),
  add: (result) => inResults((store) => store.add(result)),
  delete: (id) => inResults((store) => store.delete(id)),
};

/** This tab's values, and all of one owner's. Another tab may be signed in with another key. */
export async function forget(owner) {
  for (const name of Object.keys(sessionStorage)) if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
  if (owner === undefined) return;
  localStorage.removeItem(`${PREFIX}worlds of ${owner}`);
  for (const { id } of await savedResults.of(owner)) await savedResults.delete(id);
}
