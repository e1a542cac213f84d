// The chosen pictures, which Decide and Find share, and the control that chooses them.

import { element, fromTemplate } from "./dom.js";
import { onChosen, onDropped, withDistinctNames } from "./files.js";
import { count, size } from "./format.js";
import { accepting, sortOutFiles } from "./pictures.js";
import { thumbnail } from "./thumbnails.js";

const PREVIEWS = 6;
const inNameOrder = new Intl.Collator("en", { numeric: true }).compare;
const painters = [];
let chosen = { pictures: [], skipped: [] };

function choose(entries, kept = []) {
  const { taken, skipped } = sortOutFiles(entries, ["picture"]);
  // Cameras reuse names, so only a file of the same name, size and date is the same file.
  const identity = ({ name, file }) => JSON.stringify([name, file.size, file.lastModified]);
  const distinct = new Map([...kept, ...taken].map((picture) => [identity(picture), picture]));
  chosen = { pictures: [...distinct.values()].sort((a, b) => inNameOrder(a.name, b.name)), skipped };
  for (const paint of painters) paint();
}

const add = (entries) => choose(entries, chosen.pictures);

/** The chosen pictures as a run's items, each with `text`. */
export function chosenPictures(text) {
  if (!chosen.pictures.length) throw new Error("Choose some pictures first.");
  return withDistinctNames(chosen.pictures).map((picture) => {
    const { size: bytes, lastModified } = picture.file;
    return { ...picture, text, bytes, modified: new Date(lastModified).toISOString() };
  });
}

export function mountPicker(view) {
  const root = view.querySelector(".picker");
  root.append(fromTemplate("picker-template"));
  const part = (selector) => root.querySelector(selector);

  function paint() {
    const { pictures, skipped } = chosen;
    const bytes = pictures.reduce((sum, { file }) => sum + file.size, 0);
    part("[role=status]").textContent = pictures.length
      ? `${count(pictures.length, "picture")} · ${size(bytes)}`
      : "Drop pictures or a folder here";
    part(".strip").replaceChildren(...pictures.slice(0, PREVIEWS).map(thumbnail));
    part(".clear").hidden = !pictures.length;
    part(".skipped").hidden = !skipped.length;
    part(".skipped summary").textContent = `${count(skipped.length, "file")} skipped`;
    part(".skipped ul").replaceChildren();
    for (const line of skipped) part(".skipped ul").append(element("li", {}, line));
    root.dispatchEvent(new Event("input", { bubbles: true }));
  }

  part(".files").accept = accepting(["picture"]);
  onChosen(part(".choose-folder"), part(".folder"), choose);
  onChosen(part(".choose-files"), part(".files"), add);
  onDropped(view, add);
  part(".clear").addEventListener("click", () => {
    choose([]);
    part(".choose-folder").focus();
  });
  painters.push(paint);
  paint();
}
