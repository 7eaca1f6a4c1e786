// Every button and form acts through `act`. So none acts twice for a double click, and none fails without a word.

import { ConnectionError } from "../worldsvc.js";
import { explain } from "./forms.js";
import { showProblem, sleep } from "./view.js";

const SHORTEST_BUSY_MS = 400;
const DISCONNECTED = "There is no connection to the server. Try again when it is back.";

/** Shows an error, in the words of the form that it is about. */
export function report(error, form) {
  showProblem(error instanceof ConnectionError ? DISCONNECTED : explain(error, form));
}

export function requireConnection(client) {
  if (client.state !== "connected") throw new ConnectionError(DISCONNECTED);
}

/** `control` is a button, a form, or a field whose change acts. It is busy until `work` has ended. */
export function act(control, work) {
  const type = { BUTTON: "click", FORM: "submit" }[control.tagName] ?? "change";
  const form = type === "submit" ? control : control.form;
  const button = type === "submit" ? control.querySelector("[type=submit]") : control;
  control.addEventListener(type, async (event) => {
    event.preventDefault();
    if (button.getAttribute("aria-disabled")) return;
    // Unlike `disabled`, this keeps the focus. A field stays free, because a choice that is ignored would still show.
    if (type !== "change") button.setAttribute("aria-disabled", "true");
    const shortest = sleep(SHORTEST_BUSY_MS);
    showProblem("");
    for (const field of form?.elements ?? []) field.removeAttribute("aria-invalid");
    try {
      await work();
    } catch (error) {
      report(error, form);
    }
    await shortest;
    button.removeAttribute("aria-disabled");
  });
}

/** After the first click has deleted a result, the second would hit the next result's button. */
export function ignoreSecondClicks() {
  const onClick = (event) => {
    if (event.detail < 2 || !event.target.closest("button:not([role=tab], th *), a")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", onClick, { capture: true });
}
