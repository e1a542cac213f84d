// A run as CSV, as JSON, and as the call that repeats it.

import { writeCsv } from "./csv.js";
import { download } from "./dom.js";
import { EACH, EncodedFile } from "./snippets.js";
import { specsOf } from "./schema.js";
import { isRight } from "./scoring.js";

const FORMAT_VERSION = 1;

export const downloadJson = (name, content) => download(`${name}.json`, `${JSON.stringify(content, null, 2)}\n`, "application/json");

/** What a run asked, by field. The form may have changed since. */
export const questionsOf = ({ request }) =>
  new Map(specsOf(request.schema).map(([field, { description }]) => [field, description]).filter(([, question]) => question));

/** What tells files of one name apart, as a browser doesn't reveal their folders. */
const extraColumns = (items) => (items.some((item) => item.originalName) ? ["bytes", "modified"] : []);

export function saveJson(name, { model, request, noun, items, rows, failures }) {
  const extra = extraColumns(items);
  const describe = (item) =>
    noun === "picture"
      ? { file: item.name, ...Object.fromEntries(extra.map((key) => [key, item[key]])), text: item.text }
      : { text: item.text, expected: Object.fromEntries(item.expected) };
  const results = [
    ...rows.map(({ item, result }) => ({ ...describe(item), decision: result.decision, fields: result.fields })),
    ...failures.map(({ item, error }) => ({ ...describe(item), error })),
  ];
  downloadJson(name, { version: FORMAT_VERSION, model, ...request, complete: results.length === items.length, results });
}

/** Each column is `[title, cell(answer, item)]`. */
function columnsOf(field, { value }, keyed) {
  const columns = [[field, (answer) => answer.value]];
  if (typeof value === "boolean") {
    columns.push([`${field} probability of true`, ({ value, probability }) => (value ? probability : 1 - probability)]);
  } else {
    columns.push([`${field} probability`, (answer) => answer.probability]);
  }
  if (keyed) {
    columns.push(
      [`${field} expected`, (_, item) => item.expected.get(field)],
      [`${field} right`, (answer, item) => isRight(answer.value, item.expected.get(field))],
    );
  }
  return columns.map(([title, cell]) => ({ title, cell: ({ item, result }) => result && cell(result.fields[field], item) }));
}

export function saveCsv(name, run) {
  const { noun, items, rows, failures } = run;
  const pictures = noun === "picture";
  const columns = [
    { title: pictures ? "file" : "text", cell: ({ item }) => (pictures ? item.name : item.text) },
    ...extraColumns(items).map((title) => ({ title, cell: ({ item }) => item[title] })),
    ...Object.entries(rows[0]?.result.fields ?? {}).flatMap(([field, answer]) => columnsOf(field, answer, !pictures)),
    { title: "error", cell: ({ error }) => error },
    ...[...questionsOf(run)].map(([field, question]) => ({ title: `${field} question`, cell: () => question })),
  ];
  const table = [...rows, ...failures].map((row) => columns.map(({ cell }) => cell(row)));
  download(`${name}.csv`, writeCsv([columns.map(({ title }) => title), ...table]), "text/csv");
}

/** One request an item, which fits the server's limits whatever the number of items. */
export function decisionCall({ request, noun, items }) {
  const route = "v1/decision";
  if (noun === "text") {
    return { route, body: { ...request, contexts: [EACH] }, texts: items.map(({ text }) => text) };
  }
  const body = { ...request, contexts: [items[0].text], images: [new EncodedFile(EACH)] };
  return { route, body, paths: items.map(({ name }) => name) };
}
