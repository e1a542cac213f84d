// A view's batch run: progress, results, failures and exports.

import { sayError } from "./api.js";
import { decideAll } from "./batch.js";
import { showCode } from "./code-dialog.js";
import { element, fromTemplate, say } from "./dom.js";
import { decisionCall, questionsOf, saveCsv, saveJson } from "./exports.js";
import { count, duration } from "./format.js";
import { keptRun } from "./kept-run.js";
import { fetchProps, modelChoice, requireVision } from "./server.js";
import { mountStoppable } from "./stoppable.js";

const withModel = (run) => ({ ...run, request: { ...run.request, ...run.modelChoice } });

/**
 * Runs a view's job, and shows the last run that gave a result. Returns a function that redraws it.
 *
 * - `plan()` gives the job, `{request, items, noun}`, or throws what the user must fix.
 * - `show(rows, run)` draws new rows, each `{item, result}`.
 * - `clear()` undoes what `show` drew outside the results list.
 * - `order` sorts the exported rows.
 * - `explain(message)` rewords an error for the view's boxes.
 * - `whyOutdated(run)` gives a reason to hide the results, if there is one. They can still be saved.
 */
export function mountRun(view, { plan, show, clear, order, explain = String, whyOutdated }) {
  const root = view.querySelector(".run");
  root.append(fromTemplate("run-template"));
  const part = (selector) => root.querySelector(selector);
  const form = view.querySelector("form");
  const perform = mountStoppable(view, form.elements.start, part(".stop"));
  const kept = keptRun(view.dataset.view);
  let shown = kept.recall();
  let running = null;

  function report() {
    const run = running ?? shown;
    view.querySelector(".empty").hidden = Boolean(run);
    part(".progress").hidden = !run;
    part(".failures").hidden = !run?.failures.length;
    if (!run) return;
    const { state, items, noun, rows, failures } = run;
    part(".status").textContent = `${state} · ${rows.length} of ${count(items.length, noun)}`;
    Object.assign(part("progress"), { max: items.length, value: rows.length + failures.length });
    say(part(".outdated"), shown && (whyOutdated?.(shown) || (run !== shown && "The last run's results stay until new ones arrive.")));
    for (const button of root.querySelectorAll(".csv, .json, .snippet")) button.disabled = !shown;
    part(".forget").hidden = Boolean(running);
    part(".failures summary").textContent = `${count(failures.length, noun)} left out`;
  }

  function draw(rows) {
    if (rows.length && !whyOutdated?.(shown)) show(rows, shown);
  }

  function listFailures(failures, list = part(".failures ul")) {
    for (const { item, error } of failures) list.append(element("li", {}, element("b", {}, item.name), `: ${error}`));
  }

  function relistFailures() {
    part(".failures ul").replaceChildren();
    listFailures((running ?? shown)?.failures ?? []);
    report();
  }

  function redraw() {
    clear?.();
    view.querySelector(".results").replaceChildren();
    const questions = shown && !whyOutdated?.(shown) ? [...questionsOf(shown)] : [];
    const line = ([field, question]) => element("li", { dir: "auto" }, questions.length > 1 && `${field}: `, question);
    part(".questions").replaceChildren(...questions.map(line));
    draw(shown?.rows ?? []);
    relistFailures();
  }

  function replaceShown(run) {
    shown = run;
    kept.replace(run);
    redraw();
  }

  function setState(state) {
    running.state = state;
    report();
  }

  const listeners = {
    onResult(item, result) {
      if (shown !== running) replaceShown(running);
      const row = { item, result };
      running.rows.push(row);
      kept.add(row);
      draw([row]);
      setState("Running");
    },
    onFailure(item, error) {
      running.failures.push({ item, error });
      if (shown === running) kept.add({ item, error });
      listFailures([{ item, error }]);
      setState("Running");
    },
    onBusy: () => setState("Waiting for a busy server"),
  };

  async function execute(run, signal) {
    view.querySelector(".output").scrollIntoView();
    const props = await fetchProps(signal);
    if (run.noun === "picture") requireVision(props);
    run.model = props.model;
    run.modelChoice = modelChoice(props);
    const started = performance.now();
    await decideAll(withModel(run), props.limits, signal, listeners);
    run.state = `Done in ${duration(performance.now() - started)}`;
    if (!shown) replaceShown(run);
    if (shown !== run) throw new Error(`No ${run.noun} gave a result. ${run.failures[0].item.name}: ${run.failures[0].error}`);
  }

  async function attempt(signal) {
    say(part("p.alert"));
    try {
      running = { ...plan(), state: "Running", rows: [], failures: [] };
      relistFailures();
      await execute(running, signal);
    } catch (error) {
      if (running) running.state = signal.aborted ? "Stopped" : "Failed";
      if (!signal.aborted) sayError(part("p.alert"), { message: explain(error.message), until: error.until });
      part("p.alert").scrollIntoView({ block: "center" });
    }
    if (running && shown === running) kept.finish(running);
    running = null;
    relistFailures();
  }

  // An error was about the form as it stood.
  form.addEventListener("input", () => say(part("p.alert")));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    perform(attempt);
  });

  const name = `vischat-${view.dataset.view}`;
  const inOrder = () => ({ ...shown, rows: order ? shown.rows.toSorted(order) : shown.rows });
  part(".csv").addEventListener("click", () => saveCsv(name, inOrder()));
  part(".json").addEventListener("click", () => saveJson(name, inOrder()));
  part(".snippet").addEventListener("click", () => showCode(name, decisionCall(withModel(shown)), shown.items));
  part(".forget").addEventListener("click", () => confirm("Delete these results from this browser?") && replaceShown(null));
  redraw();
  return redraw;
}
