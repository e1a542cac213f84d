// CSV as spreadsheets save and open it.

// What a spreadsheet would run as a formula, or read as a number, a date or a truth value.
// The same pattern as in text/files.py.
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

function guessDelimiter(line) {
  const uses = (delimiter) => line.replace(/"[^"]*"/g, "x").split(delimiter).length;
  return ["\t", ";", ","].reduce((best, delimiter) => (uses(delimiter) > uses(best) ? delimiter : best));
}

/**
 * `{rows, delimiter}`: rows of trimmed cells, without the blank rows. They start at the first line
 * whose filled cells satisfy `isHeader`, as a sheet may have a title or notes above its table.
 */
export function readCsv(source, isHeader) {
  const lines = source.split(/\r\n?|\n/);
  const declared = lines[0].match(/^"?sep=([,;|\t])"?$/i)?.[1];
  if (declared) lines.shift();
  const delimiterOf = (line) => declared ?? guessDelimiter(line);
  const cellsOf = (line) => line.split(delimiterOf(line)).map((cell) => cell.replaceAll('"', "").trim()).filter(Boolean);
  const header = lines.findIndex((line) => isHeader(cellsOf(line)));
  const above = header >= 0 ? header : Math.max(0, lines.findIndex((line) => line.trim()));
  const [text, delimiter] = [lines.slice(above).join("\n"), delimiterOf(lines[above] ?? "")];
  const cell = new RegExp(`(?: *"([^"]*(?:""[^"]*)*)" *|(?! *")([^${delimiter}\n]*))([${delimiter}\n]|$)`, "y");
  const rows = [[]];
  for (;;) {
    const match = cell.exec(text);
    if (!match) throw new Error(`row ${above + rows.length} has a quotation mark that isn't closed at the end of its cell. Save it again from the spreadsheet.`);
    const [, quoted, bare, end] = match;
    rows.at(-1).push((bare ?? quoted.replaceAll('""', '"')).trim());
    if (end === "") return { rows: rows.filter((row) => row.some(Boolean)), delimiter };
    if (end === "\n") rows.push([]);
  }
}
