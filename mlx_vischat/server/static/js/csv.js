// CSV as spreadsheets save and open it.

// What a spreadsheet would run as a formula, or read as a number, a date or a truth value.
// The same pattern as in text/spreadsheet.py.
const NOT_TEXT = /^'*(?:\s*[=+\-@＝＋－＠]|[\t\r]|(?:[\p{Nd}\s.,:/%$()-]+(?:e\+?\p{Nd}+)?|true|false)$)/iu;

function writeCell(value) {
  if (typeof value !== "string") return String(value ?? "");
  return `"${NOT_TEXT.test(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

/** The mark at the start tells Excel that this is UTF-8. */
export const writeCsv = (rows) => `\ufeff${rows.map((row) => `${row.map(writeCell).join(",")}\r\n`).join("")}`;

/** Excel writes UTF-8 with a mark, UTF-16 with a mark, or the Windows code page. */
export function decodeText(bytes) {
  if (bytes[0] === 0xff && bytes[1] === 0xfe) return new TextDecoder("utf-16le").decode(bytes);
  if (bytes[0] === 0xfe && bytes[1] === 0xff) return new TextDecoder("utf-16be").decode(bytes);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

function guessDelimiter(text) {
  const header = text.replace(/"[^"]*"/g, "x").match(/^.*\S.*$/m)?.[0] ?? "";
  const uses = (delimiter) => header.split(delimiter).length;
  return ["\t", ";", ","].reduce((best, delimiter) => (uses(delimiter) > uses(best) ? delimiter : best));
}

/** `{rows, delimiter}`: rows of trimmed cells, without the blank rows. */
export function readCsv(source) {
  let text = source.replace(/\r\n?/g, "\n");
  const declared = text.match(/^"?sep=([,;|\t])"?\n/i);
  if (declared) text = text.slice(declared[0].length);
  const delimiter = declared?.[1] ?? guessDelimiter(text);
  const cell = new RegExp(`(?: *"([^"]*(?:""[^"]*)*)" *|(?! *")([^${delimiter}\n]*))([${delimiter}\n]|$)`, "y");
  const rows = [[]];
  for (;;) {
    const match = cell.exec(text);
    if (!match) throw new Error(`row ${rows.length} has a quotation mark that isn't closed at the end of its cell. Save it again from the spreadsheet.`);
    const [, quoted, bare, end] = match;
    rows.at(-1).push((bare ?? quoted.replaceAll('""', '"')).trim());
    if (end === "") return { rows: rows.filter((row) => row.some(Boolean)), delimiter };
    if (end === "\n") rows.push([]);
  }
}
