// The key, if the server wants one. It is kept for this tab only.

const key = () => sessionStorage.getItem("key");
const bytes = () => String.fromCharCode(...new TextEncoder().encode(key()));

export const setKey = (text) => sessionStorage.setItem("key", text.trim());

export const api = (path, options) => fetch(path, { ...options, headers: key() ? { Authorization: `Bearer ${bytes()}` } : {} });

/** A page cannot set a socket's headers, so the key goes as a subprotocol. */
export function subprotocols() {
  return key() ? ["worldsvc", `key.${btoa(bytes()).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`] : [];
}
