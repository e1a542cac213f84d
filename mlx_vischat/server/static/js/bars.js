// Probability bars, and the picture card that holds them.

import { element } from "./dom.js";
import { percent } from "./format.js";
import { thumbnail } from "./thumbnails.js";

const BARS_SHOWN = 3;

export function bar(label, probability, chosen) {
  const row = element(
    "div",
    { className: chosen ? "bar chosen" : "bar", title: `${label}: ${probability}` },
    element("span", { className: "name" }, label),
    element("span", { className: "share" }, percent(probability)),
  );
  row.style.setProperty("--share", `${probability * 100}%`);
  return row;
}

export const spoken = (value) => (typeof value === "boolean" ? (value ? "yes" : "no") : String(value));

/** The chosen value first, then the others by probability. */
export function answerBars(name, { value, probability, probabilities = {} }) {
  const typed = (key) => (typeof value === "string" ? key : JSON.parse(key));
  const others = Object.entries(probabilities)
    .filter(([key]) => typed(key) !== value)
    .sort((a, b) => b[1] - a[1])
    .map(([key, share]) => bar(spoken(typed(key)), share, false));
  const folded = others.length > BARS_SHOWN ? others.splice(BARS_SHOWN - 1) : [];
  return element(
    "div",
    { className: "answer" },
    element("h4", {}, name),
    bar(spoken(value), probability, true),
    ...others,
    folded.length && element("details", {}, element("summary", {}, `${folded.length} more`), ...folded),
  );
}

/** The folder that holds all the items is left out of the title. */
export function pictureCard(picture, items, ...content) {
  const [folder] = picture.name.match(/^[^/]*\//) ?? [""];
  // The items are in name order, so the first and the last speak for all.
  const isShared = [items[0], items.at(-1)].every(({ name }) => name.startsWith(folder));
  const title = element("h3", { className: "name", title: picture.name }, picture.name.slice(isShared ? folder.length : 0));
  return element("li", { className: "card" }, thumbnail(picture), element("div", { className: "card-body" }, title, ...content));
}
