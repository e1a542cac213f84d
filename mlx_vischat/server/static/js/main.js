import { onDropped } from "./files.js";
import { mountConnection } from "./server.js";
import { mountChat } from "./views/chat.js";
import { mountDecide } from "./views/decide.js";
import { mountFind } from "./views/find.js";
import { mountRead } from "./views/read.js";
import { mountScore } from "./views/score.js";

const MOUNTS = { chat: mountChat, read: mountRead, decide: mountDecide, find: mountFind, score: mountScore };
const views = [...document.querySelectorAll("[data-view]")];

function showView() {
  const shown = views.find((view) => `#${view.dataset.view}` === location.hash) ?? views[0];
  for (const view of views) view.hidden = view !== shown;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${shown.dataset.view}` ? "page" : null;
  }
  document.title = `${shown.ariaLabel} · vischat`;
}

addEventListener("hashchange", showView);
// A file dropped on the header would otherwise replace the page, and its results with it.
onDropped(document.querySelector("header"), () => {});
showView();
for (const view of views) MOUNTS[view.dataset.view](view);
mountConnection();
