// Score: texts classified, and the answers compared with a key.

import { readAnswerKey } from "../answer-key.js";
import { getJson, sayError } from "../api.js";
import { bar, spoken } from "../bars.js";
import { element, icon, say } from "../dom.js";
import { onChosen, onDropped } from "../files.js";
import { count, percent } from "../format.js";
import { answersToScore } from "../key-fields.js";
import { mountRun } from "../run.js";
import { mountSchemaEditor } from "../schema-editor.js";
import { fieldsOf } from "../schema.js";
import { isRight, scoreField } from "../scoring.js";
import { follow, keep, keepBoxes, recall } from "../store.js";

const KEY = "score key";

function verdict(field, { value, probability }, expected) {
  const right = isRight(value, expected);
  const [tone, ...words] =
    right === undefined ? ["", "not scored"]
    : right ? ["right", icon("check"), "right"]
    : ["wrong", icon("cross"), `key: ${spoken(expected)}`];
  return element(
    "div",
    { className: `answer ${tone}` },
    element("h4", {}, field),
    bar(spoken(value), probability, true),
    element("p", { className: "verdict" }, ...words),
  );
}

function sampleRow({ item, result }) {
  const verdicts = Object.entries(result.fields).map(([field, answer]) => verdict(field, answer, item.expected.get(field)));
  return element("li", { className: "sample" }, element("p", { dir: "auto" }, item.text), element("div", { className: "verdicts" }, ...verdicts));
}

function scoreTile(field, { rows, unscored }) {
  const { scored, right, commonest, probabilitySum } = scoreField(field, rows);
  const hint = (text) => text && element("p", { className: "hint" }, text);
  const content = scored
    ? [
        element("p", {}, element("strong", {}, percent(right / scored)), ` ${right} of ${scored} right`),
        hint(`Mean probability: ${percent(probabilitySum / scored)}`),
        hint(`Guessing the commonest: ${percent(commonest / scored)}`),
        hint(unscored.get(field)),
      ]
    : [hint(unscored.get(field) ?? "The key has no answers for this field.")];
  return element("li", {}, element("h3", {}, field), ...content);
}

export function mountScore(view) {
  const part = (selector) => view.querySelector(selector);
  const controls = part("form").elements;
  const keepTyped = keepBoxes("score boxes", part("form"));
  const editor = mountSchemaEditor(view, {}, describeKey);
  let [key] = recall(KEY);

  function currentFields() {
    try {
      return fieldsOf(editor.read());
    } catch {
      return []; // a half-written schema has no fields yet
    }
  }

  function describeKey() {
    if (!key) return;
    part(".key-name").textContent = `${key.name} · ${count(key.samples.length, "text")}`;
    part(".key-about").textContent = [key.about, ...key.changes].filter(Boolean).join(" ");
    say(part(".key-unscored"), [...answersToScore(key.samples, currentFields()).unscored.values()].join(" "));
  }

  /** The typed work that would be lost to a key with this schema. */
  function typedWorkLostTo(schema) {
    const draft = editor.draft();
    if (JSON.stringify(draft) === JSON.stringify(key?.draft ?? [])) return [];
    const [fields, kept] = [currentFields(), fieldsOf(schema).map((field) => JSON.stringify(field))];
    if (!fields.length) return draft.length ? ["the fields"] : [];
    return fields.filter((field) => !kept.includes(JSON.stringify(field))).map(([name]) => `the field "${name}"`);
  }

  async function load(getFile) {
    try {
      const file = await getFile();
      const { schema, ...read } = await readAnswerKey(file, currentFields());
      // Instructions that came with the last key don't fit this one; those that were typed stay.
      const typed = controls.instructions.value === key?.instructions ? "" : controls.instructions.value;
      const lost = typedWorkLostTo(schema);
      // Typed fields that this key keeps still count as typed when the next one comes.
      const hasTyped = typedWorkLostTo({}).length > lost.length;
      if (typed && (read.instructions ?? typed) !== typed) lost.push("the instructions");
      if (lost.length && !confirm(`${file.name} replaces ${lost.join(", ")} that you typed. Load it?`)) return;
      key = { ...read, name: file.name, id: Math.random() };
      controls.instructions.value = key.instructions ?? typed;
      editor.write(schema);
      if (!hasTyped) key.draft = editor.draft();
      keep(KEY, key);
      keepTyped();
      say(part(".key-error"));
      redraw();
    } catch (error) {
      sayError(part(".key-error"), error);
    }
  }

  const redraw = mountRun(view, {
    plan() {
      if (!key) throw new Error("Choose an answer key first.");
      const schema = editor.read();
      const { answers, unscored } = answersToScore(key.samples, fieldsOf(schema));
      const items = key.samples.map(({ text }, index) => ({ name: `Text ${index + 1} (${text.slice(0, 40)})`, text, expected: answers[index] }));
      return { noun: "text", items, unscored, keyId: key.id, keyName: key.name, request: { schema, instructions: controls.instructions.value } };
    },
    clear: () => part(".scores").replaceChildren(),
    show(rows, run) {
      for (const row of rows) part(".results").append(sampleRow(row));
      part(".scores").replaceChildren(...Object.keys(rows[0].result.fields).map((field) => scoreTile(field, run)));
    },
    explain: editor.explain,
    whyOutdated: ({ keyId, keyName }) => keyId !== key?.id && `That run was for the previous key, ${keyName}, so its score is hidden. You can still save it.`,
  });

  const loadSamples = () => load(async () => new File([JSON.stringify(await getJson("static/text_samples.json"))], "Samples"));
  const loadUpload = ([entry]) => entry?.file && load(() => entry.file);
  onChosen(controls.upload, controls.key, loadUpload);
  onDropped(view, loadUpload);
  controls.samples.addEventListener("click", loadSamples);
  follow(KEY, (other) => {
    key = other;
    describeKey();
    redraw();
  });
  if (key) describeKey();
  else loadSamples();
}
