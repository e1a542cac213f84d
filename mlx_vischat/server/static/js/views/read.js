// Read: each page of a document beside its Markdown and its flags.

import { postForEvents, sayError } from "../api.js";
import { download, element, say } from "../dom.js";
import { base64Length, onChosen, onDropped, readBase64 } from "../files.js";
import { accepting, sortOutFiles } from "../pictures.js";
import { fetchProps, modelChoice, requireVision } from "../server.js";
import { mountStoppable } from "../stoppable.js";
import { follow, forget, keep, keepBoxes, recall } from "../store.js";

const KINDS = ["document", "picture"];
const ABOUT = "read document";
const PAGES = "read pages";
const pageCount = (count) => `${count} ${count === 1 ? "page" : "pages"}`;

function pageCard({ number, preview, flags, markdown }) {
  // The Markdown starts with a paragraph for each flag, and those have a place of their own here.
  const text = markdown.trimEnd().split("\n\n").slice(flags.length).join("\n\n");
  return element(
    "li",
    { className: "card page" },
    element("img", { src: preview, alt: `Page ${number}`, loading: "lazy" }),
    element(
      "div",
      { className: "card-body" },
      element("h3", {}, `Page ${number}`),
      flags.length > 0 && element("ul", { className: "alert flags" }, ...flags.map((flag) => element("li", {}, flag))),
      text ? element("pre", { className: "code", dir: "auto" }, text) : element("p", { className: "hint" }, "No text"),
    ),
  );
}

export function mountRead(view) {
  const part = (selector) => view.querySelector(selector);
  const form = part("form");
  const { choose, file: input, pages: range, start } = form.elements;
  const perform = mountStoppable(view, start, part(".stop"));
  let chosen = null;
  let about = null;
  let pages = [];

  function showProgress() {
    part(".progress").hidden = !about && !view.classList.contains("busy");
    part(".empty").hidden = !part(".progress").hidden;
    const flagged = pages.filter(({ flags }) => flags.length).length;
    part(".status").textContent = about
      ? `${about.name} · ${pages.length} of ${pageCount(about.count)} · ${flagged} flagged`
      : "Reading…";
    Object.assign(part("progress"), { max: about?.count ?? 1, value: pages.length });
    for (const button of view.querySelectorAll(".saving button")) button.disabled = !about;
  }

  function addPage(page) {
    const place = pages.findLastIndex(({ number }) => number < page.number) + 1;
    pages.splice(place, 0, page);
    part(".results").insertBefore(pageCard(page), part(".results").children[place] ?? null);
  }

  function showKept() {
    [about = null] = recall(ABOUT);
    pages = [];
    part(".results").replaceChildren();
    if (about) recall(PAGES).forEach(addPage);
    showProgress();
  }

  function replaceKept(next) {
    forget(PAGES);
    if (next) keep(ABOUT, next);
    else forget(ABOUT);
    showKept();
  }

  function take(entries) {
    const { taken } = sortOutFiles(entries, KINDS);
    say(part(".error"), taken.length !== 1 && "Choose one PDF or picture. For a folder, use vischat read.");
    if (taken.length !== 1) return;
    [chosen] = taken;
    part(".file-name").textContent = chosen.name;
  }

  async function read(signal) {
    if (!chosen) throw new Error("Choose a PDF or a picture of a page.");
    const { name, file } = chosen;
    const props = await fetchProps(signal);
    requireVision(props);
    if (base64Length(file) > props.limits.body_bytes) throw new Error(`${name} is too large for this server. Use vischat read.`);
    const body = { file: await readBase64(file), pages: range.value.trim() || null, previews: true, ...modelChoice(props) };
    let next = null;
    for await (const { event, data } of postForEvents("v1/read", body, signal)) {
      if (event === "start") next = { name, count: data.count };
      if (event !== "page") continue;
      // The last document stays until this one has something to show.
      if (next) replaceKept(next);
      next = null;
      keep(PAGES, data, data.number);
      addPage(data);
      showProgress();
    }
  }

  const save = (ending, text, type) => download(about.name.replace(/(\.[^./]*)?$/, ending), text, type);

  input.accept = accepting(KINDS);
  onChosen(choose, input, take);
  onDropped(view, take);
  keepBoxes("read boxes", form);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await perform(async (signal) => {
      say(part(".error"), "");
      showProgress();
      await read(signal).catch((error) => signal.aborted || sayError(part(".error"), error));
    });
    showProgress();
  });
  part(".markdown").addEventListener("click", () => {
    const texts = pages.map(({ markdown }) => markdown).filter(Boolean);
    if (pages.length < about.count) texts.unshift(`> Only ${pages.length} of ${pageCount(about.count)} were read.\n`);
    save(".md", texts.join("\n"), "text/markdown");
  });
  part(".json").addEventListener("click", () => {
    const kept = pages.map(({ number, flags, elements }) => ({ number, flags, elements }));
    const result = { version: 1, source: about.name, complete: pages.length === about.count, pages: kept };
    save(".json", JSON.stringify(result, null, 2), "application/json");
  });
  part(".forget").addEventListener("click", () => confirm("Delete these pages from this browser?") && replaceKept(null));
  for (const name of [ABOUT, PAGES]) follow(name, showKept);
  showKept();
}
