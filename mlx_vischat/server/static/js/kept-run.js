// A view's last run as it is kept across a reload: with small previews, and without the files.

import { forget, keep, recall } from "./store.js";
import { previewOf } from "./thumbnails.js";

const withoutFile = ({ file, ...item }) => item;

export function keptRun(view) {
  const [JOB, OUTCOMES] = [`${view} job`, `${view} outcomes`];
  // Tabs share the store, so each outcome says which run it is from.
  let runId = null;
  let outcomes = 0;

  function keepJob({ rows, failures, items, ...job }, state) {
    keep(JOB, { ...job, state, runId, items: items.map(withoutFile) });
  }

  async function add({ item, ...outcome }) {
    const [record, index] = [{ ...outcome, runId, item: withoutFile(item) }, outcomes++];
    keep(OUTCOMES, record, index);
    if (!item.file || !outcome.result) return;
    record.item.preview = await previewOf(item.file);
    if (record.runId === runId) keep(OUTCOMES, record, index);
  }

  return {
    /** Keeps a row or a failure of the run. */
    add,
    /** Drops the kept run for `run`, which has no rows yet, or for none. */
    replace(run) {
      [runId, outcomes] = [Math.random(), 0];
      forget(OUTCOMES);
      if (!run) return forget(JOB);
      keepJob(run, "Interrupted");
      run.failures.forEach(add);
    },
    finish: (run) => keepJob(run, run.state),
    recall() {
      const [job] = recall(JOB);
      if (!job) return null;
      const own = recall(OUTCOMES).filter((outcome) => outcome.runId === job.runId);
      return { ...job, rows: own.filter(({ result }) => result), failures: own.filter(({ result }) => !result) };
    },
  };
}
