// Fitting a form to a model, and the server's messages to a form.

// The server's other names for a form's fields.
const ALIASES = { input: "prompt", response_format: "output_format", width: "size", height: "size" };

const labelOf = (field) => field?.labels?.[0].firstChild.textContent.trim();
const fieldNamed = (form, name) => form?.elements.namedItem(ALIASES[name] ?? name ?? "");

/** The choice stays, if it is still among them. */
export function setOptions(select, values, texts = values) {
  if (JSON.stringify([...select.options].map(({ value }) => value)) === JSON.stringify(values)) return;
  const chosen = select.value;
  select.replaceChildren(...values.map((value, index) => new Option(texts[index], value, false, value === chosen)));
}

/** A field that is not used is neither shown nor sent. `placeholder` is the model's default. */
export function useField(field, isUsed, placeholder = "") {
  field.disabled = !isUsed;
  field.closest("label").hidden = !isUsed;
  field.placeholder = placeholder ?? "";
}

/** A message of the server's, with the form's labels in place of the API's names. */
export function inFormWords(message, form) {
  const relabel = (name) => labelOf(fieldNamed(form, name)) ?? name;
  const text = message.replace(/\b[a-z]+(_[a-z]+)+\b/g, relabel).replace("WIDTHxHEIGHT", "a width and a height");
  return text.replace(/^./, (first) => first.toUpperCase());
}

/** An error's message. The field at fault is marked, and gets the focus. */
export function explain(error, form) {
  const field = fieldNamed(form, error.field);
  if (!field) return inFormWords(error.message, form);
  field.setAttribute("aria-invalid", "true");
  if (field.type !== "file") field.focus();
  return inFormWords(`${labelOf(field)}: ${error.message.replace(`${error.field}: `, "")}`, form);
}
