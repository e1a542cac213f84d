// The chats that this browser keeps, and the list that switches between them.

import { element } from "../dom.js";
import { follow, forget, keep, recall, recallByIndex } from "../store.js";

// A reply is kept apart while it streams, so that the attachments aren't written for each token.
const [TURNS, OPEN_REPLY, LAST_SHOWN] = ["chat turns", "chat open reply", "chat last shown"];
const TITLE_LENGTH = 80;

const titleOf = ([{ text, attachments }]) => (text || attachments[0].name).slice(0, TITLE_LENGTH);

/** `show(turns, openReply)` draws a chat. Its last turn has no reply if it was interrupted. */
export function mountKeptChats(view, show) {
  const bar = view.querySelector(".chats");
  const [list, remove] = bar.children;
  let id = null;
  let waiting = false;
  // Another tab is writing to this chat, so this tab's next message starts a copy of it.
  let taken = false;

  function paint() {
    const chats = [...recallByIndex(TURNS)].filter(([, turns]) => turns.length).sort(([a], [b]) => b - a);
    const options = chats.map(([value, turns]) => element("option", { value, selected: value === id }, titleOf(turns)));
    const isKept = chats.some(([other]) => other === id);
    list.replaceChildren(...(isKept ? options : [element("option", { hidden: true }, "Earlier chats"), ...options]));
    bar.hidden = !chats.length;
    list.disabled = waiting;
    remove.disabled = waiting || !isKept;
  }

  function open(chosen = Date.now()) {
    [id, taken] = [chosen, false];
    keep(LAST_SHOWN, id);
    show(recallByIndex(TURNS).get(id) ?? [], recallByIndex(OPEN_REPLY).get(id));
    paint();
  }

  follow(TURNS, (turns = [], changed) => {
    if (changed === id) {
      taken = waiting || turns.length % 2 === 1;
      if (!taken) show(turns);
    }
    paint();
  });
  list.addEventListener("change", () => open(Number(list.value)));
  remove.addEventListener("click", () => {
    if (!confirm("Delete this chat from this browser?")) return;
    forget(TURNS, id);
    open();
  });

  return {
    restore: () => open(recall(LAST_SHOWN)[0] ?? 0),
    startNew: () => open(),
    keepReply: (reply) => taken || keep(OPEN_REPLY, reply, id),
    keepTurns(turns) {
      if (taken) [id, taken] = [Date.now(), false];
      waiting = turns.length % 2 === 1;
      keep(LAST_SHOWN, id);
      keep(TURNS, turns, id);
      forget(OPEN_REPLY, id);
      paint();
    },
  };
}
