// Find: the chosen pictures, ranked by the probability that they show something.

import { bar, pictureCard } from "../bars.js";
import { chosenPictures, mountPicker } from "../picker.js";
import { mountRun } from "../run.js";
import { keepBoxes } from "../store.js";

const matchOf = ({ result }) => result.fields.match.probabilities.true;

export function mountFind(view) {
  const { subject } = view.querySelector("form").elements;
  const ranking = view.querySelector(".results");
  let ranked = [];
  mountPicker(view);
  keepBoxes("find boxes", view.querySelector("form"));
  mountRun(view, {
    plan() {
      const items = chosenPictures("");
      const sought = subject.value.replace(/[\s?]+$/, "").trim();
      if (!sought) throw new Error("Say what to look for, such as “a cup of coffee”.");
      const match = { type: "boolean", description: `Does the picture show ${sought}?` };
      return { noun: "picture", items, request: { schema: { match } } };
    },
    clear: () => (ranked = []),
    show(rows, { items }) {
      for (const row of rows) {
        const place = ranked.findLastIndex((match) => match >= matchOf(row)) + 1;
        ranked.splice(place, 0, matchOf(row));
        ranking.insertBefore(pictureCard(row.item, items, bar("yes", matchOf(row), true)), ranking.children[place] ?? null);
      }
    },
    explain: (message) => message.replace(/^schema\.match[\w.]*/, "What to look for"),
    order: (a, b) => matchOf(b) - matchOf(a),
  });
}
