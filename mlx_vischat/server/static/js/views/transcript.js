// The conversation as it is shown.

import { element } from "../dom.js";
import { thumbnail } from "../thumbnails.js";

const NEAR_END_PIXELS = 60;

export function mountTranscript(view) {
  const scroller = view.querySelector(".transcript");
  const list = view.querySelector(".turns");

  // The end stays in view unless the reader scrolls up, even when an error or a picture takes room.
  let [following, lastTop] = [true, 0];
  function showEnd() {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }
  scroller.addEventListener("scroll", () => {
    const nearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
    following = nearEnd || (following && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  const resizes = new ResizeObserver(showEnd);
  for (const node of [scroller, list]) resizes.observe(node);

  function change(edit) {
    edit();
    view.querySelector(".empty").hidden = list.children.length > 0;
  }

  function addExchange({ text, attachments }) {
    const question = element(
      "li",
      { className: "turn user", ariaLabel: "You" },
      attachments.length && element("div", { className: "row" }, ...attachments.map(thumbnail)),
      text && element("p", { className: "text", dir: "auto" }, text),
    );
    const thoughts = element("p", { dir: "auto" });
    const reasoning = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"), thoughts);
    const words = element("p", { className: "text", dir: "auto" });
    const reply = element("li", { className: "turn assistant", ariaLabel: "Model", ariaLive: "polite", ariaBusy: true }, reasoning, words);
    change(() => list.append(question, reply));
    following = true;
    showEnd();
    const update = (turn) => change(() => {
      if (turn.text && !words.textContent) reasoning.open = false;
      reasoning.hidden = !turn.reasoning;
      thoughts.textContent = turn.reasoning;
      words.textContent = turn.text;
    });
    return {
      update,
      finish(turn) {
        update(turn);
        reply.ariaBusy = false;
        change(() => reply.append(element("p", { className: "hint" }, turn.note)));
      },
      remove: () => change(() => [question, reply].forEach((node) => node.remove())),
    };
  }

  return { addExchange, clear: () => change(() => list.replaceChildren()) };
}
