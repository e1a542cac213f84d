// Editing a schema, as a form or as JSON.

import { fromTemplate, say } from "./dom.js";
import { fieldsOf, parseJson, schemaOf } from "./schema.js";
import { follow, keep, recall } from "./store.js";

const KEYS_BY_TYPE = {
  enum: ["choices"],
  boolean: [],
  integer: ["minimum", "maximum"],
  number: ["minimum", "maximum", "step"],
};
const BOX_LABELS = { choices: "Choices", description: "Question", minimum: "From", maximum: "To", step: "Step" };
const readers = new WeakMap();

/** One choice a line, or all on one line with commas or semicolons. */
function choicesIn(text) {
  const split = (separator) => text.split(separator).map((choice) => choice.trim()).filter(Boolean);
  return split("\n").length > 1 ? split("\n") : split(/[,;，、]/);
}

const fitsTheForm = ([, { choices }]) => !choices || JSON.stringify(choicesIn(choices.join("\n"))) === JSON.stringify(choices);

function fieldRow([name, spec], onRemove) {
  const { type, description = "", choices = [], minimum = 0, maximum = 10, step, ...unshown } = spec;
  if (type === "integer" && step !== undefined) unshown.step = step;
  const row = fromTemplate("field-template").firstElementChild;
  const input = (key) => row.querySelector(`[data-key=${key}]`);
  const values = { name, type, description, choices: choices.join("\n"), minimum, maximum, step: step ?? 0.5 };
  for (const key in values) input(key).value = Number.isNaN(values[key]) ? "" : values[key];

  function showInputsOfType() {
    for (const group of row.querySelectorAll("[data-types]")) {
      group.hidden = !group.dataset.types.split(" ").includes(input("type").value);
    }
  }

  readers.set(row, () => {
    const edited = { type: input("type").value };
    if (input("description").value.trim()) edited.description = input("description").value.trim();
    for (const key of KEYS_BY_TYPE[edited.type]) edited[key] = key === "choices" ? choicesIn(input(key).value) : input(key).valueAsNumber;
    return [input("name").value.trim(), edited.type === type ? { ...edited, ...unshown } : edited];
  });
  input("type").addEventListener("change", showInputsOfType);
  row.querySelector("button").addEventListener("click", () => onRemove(row));
  showInputsOfType();
  return row;
}

/** A refusal such as "schema.size.minimum is missing", in the words of the form. */
function inFormWords(message, names) {
  const [name] = names.filter((one) => message.startsWith(`schema.${one}`)).sort((a, b) => b.length - a.length);
  if (name === undefined) return message.replace(/^schema has/, "The form has");
  const rest = message
    .slice(`schema.${name}`.length)
    .replace(/^\.(\w+)(?:\[\d+\])?/, (_, key) => `: ${BOX_LABELS[key] ?? key}`)
    .replace(/\b(?:its|the) (maximum|step)\b/, (_, key) => BOX_LABELS[key]);
  return `Field "${name}"${rest}`;
}

/**
 * Returns `{read, write, draft, explain, isForm}`. `read()` gives the schema, or throws what the user must
 * fix. `explain(message)` rewords the server's refusal of it. `onChange()` follows each edit.
 */
export function mountSchemaEditor(view, initial, onChange) {
  const root = view.querySelector(".schema");
  root.append(fromTemplate("schema-template"));
  const part = (selector) => root.querySelector(selector);
  const list = part(".fields");
  const json = part(".json-mode");
  const keptAs = `${view.dataset.view} schema`;
  const isForm = () => json.hidden;
  const formFields = () => [...list.children].map((row) => readers.get(row)());
  const draft = () => (isForm() ? formFields() : json.value);
  const read = () => (isForm() ? schemaOf(formFields()) : parseJson(json.value, "The schema"));

  /** A draft, which may be half written, is the form's list of fields or the JSON's text. */
  function showDraft(shown) {
    const asJson = typeof shown === "string";
    if (asJson) json.value = shown;
    else list.replaceChildren(...shown.map((field) => fieldRow(field, remove)));
    json.hidden = !asJson;
    part(".form-mode").hidden = asJson;
    part(".as-json").ariaPressed = asJson;
    part(".as-form").ariaPressed = !asJson;
    say(part(".alert"));
  }

  function changed() {
    keep(keptAs, draft());
    say(part(".alert"));
    onChange?.();
  }

  function remove(row) {
    row.remove();
    part(".add").focus();
    root.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function write(schema, asJson = !isForm()) {
    showDraft(asJson || !fieldsOf(schema).every(fitsTheForm) ? JSON.stringify(schema, null, 2) : fieldsOf(schema));
    changed();
  }

  function switchMode(asJson) {
    try {
      const [unfit] = asJson ? [] : fieldsOf(read()).filter((field) => !fitsTheForm(field));
      if (unfit) throw new Error(`The form would change the choices of "${unfit[0]}". Go on editing as JSON.`);
      write(read(), asJson);
    } catch (error) {
      say(part(".alert"), error.message);
    }
  }

  root.addEventListener("input", changed);
  part(".as-json").addEventListener("click", () => switchMode(true));
  part(".as-form").addEventListener("click", () => switchMode(false));
  part(".add").addEventListener("click", () => {
    list.appendChild(fieldRow(["", { type: "enum" }], remove)).querySelector("input").focus();
  });
  showDraft(recall(keptAs)[0] ?? fieldsOf(initial));
  follow(keptAs, (other) => {
    showDraft(other);
    onChange?.();
  });
  const explain = (message) => (isForm() ? inFormWords(message, formFields().map(([name]) => name)) : message);
  return { read, write, draft, explain, isForm };
}
