// Decide: one schema, answered for every chosen picture.

import { answerBars, pictureCard } from "../bars.js";
import { chosenPictures, mountPicker } from "../picker.js";
import { mountRun } from "../run.js";
import { mountSchemaEditor } from "../schema-editor.js";
import { fieldsOf, hasOneValue } from "../schema.js";
import { keepBoxes } from "../store.js";

const EXAMPLE = {
  subject: { type: "enum", description: "What is in the picture?", choices: ["cat", "dog", "cup", "person", "car", "rocket"] },
  colour: { type: "enum", description: "What is the main colour?", choices: ["blue", "brown", "green", "orange", "white"] },
};

export function mountDecide(view) {
  const { instructions, context } = view.querySelector("form").elements;
  const editor = mountSchemaEditor(view, EXAMPLE);
  mountPicker(view);
  keepBoxes("decide boxes", view.querySelector("form"));
  mountRun(view, {
    plan() {
      const [items, schema] = [chosenPictures(context.value), editor.read()];
      const [lone] = editor.isForm() ? fieldsOf(schema).filter(([, spec]) => hasOneValue(spec)) : [];
      if (lone) throw new Error(`Field "${lone[0]}" allows only one answer, so there is nothing to decide. Give it at least two.`);
      return { noun: "picture", items, request: { schema, instructions: instructions.value } };
    },
    show(rows, { items }) {
      for (const { item, result } of rows) {
        const answers = Object.entries(result.fields).map(([name, answer]) => answerBars(name, answer));
        view.querySelector(".results").append(pictureCard(item, items, ...answers));
      }
    },
    explain: editor.explain,
  });
}
