// Answer keys: `{samples: [{text, expected: Map}], schema, changes, instructions, about}`, from
// JSON or CSV. `changes` says how the schema differs from the fields that the page had.

import { decodeText, readCsv } from "./csv.js";
import { schemaFor } from "./key-fields.js";
import { fieldsOf, isObject, parseJson } from "./schema.js";
import { folded } from "./scoring.js";

const NEWEST_VERSION = 1;
const TEXT_COLUMNS = ["text", "context", "input", "message", "content", "sentence", "review"];
const NOT_FIELDS = ["", "id", "#", "note", "notes"];
const DECIMAL_COMMA_THOUSANDS = /^[-+]?[1-9]\d{0,2}(?:(?:[.\s]\d{3})+(?:,\d+)?|,\d{3})$/;

const isBlank = (value) => value === null || value === undefined || String(value).trim() === "";

function samplesFromTable(header, rows) {
  const titles = header.map(folded);
  const textColumn = TEXT_COLUMNS.map((title) => titles.indexOf(title)).find((column) => column >= 0);
  if (textColumn === undefined) throw new Error(`no column is named "text". The first row has: ${header.join(", ").slice(0, 200)}`);
  const repeated = header.find((title, column) => title && titles.indexOf(folded(title)) !== column);
  if (repeated) throw new Error(`two columns are named "${repeated}". Rename one.`);
  return rows.map((row) => {
    const text = row[textColumn];
    if (row.slice(header.length).some(Boolean)) {
      throw new Error(`the row that starts "${row[0].slice(0, 40)}" has more cells than the first row. Put its text in quotation marks.`);
    }
    const cells = header.map((title, column) => [title, row[column]]);
    return { text, cells: cells.filter(([title], column) => column !== textColumn && !NOT_FIELDS.includes(folded(title))) };
  });
}

const isHeader = (cells) => cells.length > 1 && cells.some((cell) => TEXT_COLUMNS.includes(folded(cell)));

function keyFromCsv(text) {
  const { rows: [header = [], ...rows], delimiter } = readCsv(text, isHeader);
  const samples = samplesFromTable(header, rows);
  // Spreadsheets save with semicolons where the decimal mark is a comma, and 1.000 is a thousand.
  for (const cell of delimiter === ";" ? samples.flatMap(({ cells }) => cells) : []) {
    if (DECIMAL_COMMA_THOUSANDS.test(cell[1])) cell[1] = cell[1].replace(/[.\s]/g, "").replace(",", ".");
  }
  return { samples };
}

function keyFromJson(content) {
  const key = Array.isArray(content) ? { samples: content } : content;
  if (key.version > NEWEST_VERSION) throw new Error(`version ${key.version} is newer than this page reads. Upgrade mlx-vischat.`);
  if (!Array.isArray(key.samples) || !key.samples.every(isObject)) {
    throw new Error('"samples" must be a list such as [{"text": "…", "expected": {"topic": "billing"}}].');
  }
  const samples = key.samples.map((sample) => {
    if (isObject(sample.expected)) return { text: sample.text, cells: Object.entries(sample.expected) };
    return samplesFromTable(Object.keys(sample), [Object.values(sample)])[0];
  });
  return { ...key, samples };
}

function parseKey(text, currentFields) {
  if (text.includes("\0")) throw new Error("this isn't a text file. Save the sheet as CSV.");
  const key = /^\s*[[{]/.test(text) ? keyFromJson(parseJson(text, "this")) : keyFromCsv(text);
  const samples = key.samples.map(({ text, cells }, index) => {
    if (isBlank(text)) throw new Error(`sample ${index + 1} has no text. Fill it in or remove it.`);
    return { text: String(text), expected: new Map(cells.filter(([, value]) => !isBlank(value))) };
  });
  if (!samples.some(({ expected }) => expected.size)) throw new Error("it holds no answers. Give each text an answer in another column.");
  const { schema, changes } = key.schema ? { schema: key.schema, changes: [] } : schemaFor(samples, currentFields);
  fieldsOf(schema); // throws before the page drops the key that it has
  return { samples, schema, changes, instructions: key.instructions, about: key.about };
}

export async function readAnswerKey(file, currentFields) {
  try {
    return parseKey(decodeText(new Uint8Array(await file.arrayBuffer())), currentFields);
  } catch (error) {
    throw new Error(`${file.name}: ${error.message}`);
  }
}
