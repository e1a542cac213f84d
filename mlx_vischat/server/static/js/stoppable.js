// A view's start and Stop buttons, around one piece of work at a time.

/**
 * Returns `perform(work)`, which runs `work(signal)` unless some is under way. Stop aborts the
 * signal, and so does Escape while the view is shown.
 */
export function mountStoppable(view, start, stop) {
  let stopper = null;

  function setBusy(busy) {
    if (!busy && document.activeElement === stop) start.focus();
    // Unlike `disabled`, this leaves the keyboard's focus where it is.
    start.ariaDisabled = busy;
    stop.hidden = !busy;
    view.classList.toggle("busy", busy);
  }

  // On a phone the view scrolls as work starts, which can bring Stop under a double tap.
  stop.addEventListener("click", ({ detail }) => detail < 2 && stopper?.abort());
  addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing && !view.hidden && !document.querySelector("dialog[open]")) stopper?.abort();
  });

  return async (work) => {
    if (stopper) return;
    stopper = new AbortController();
    setBusy(true);
    try {
      await work(stopper.signal);
    } finally {
      stopper = null;
      setBusy(false);
    }
  };
}
