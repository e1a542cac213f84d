// Comparing answers with a key, whose cells were typed by people.

const TRUTHS = new Map([["true", true], ["yes", true], ["y", true], ["false", false], ["no", false], ["n", false]]);
const THOUSANDS = /^[-+]?[1-9]\d{0,2}(?:[,\s']\d{3})+(?:\.\d+)?$/;

export const folded = (value) => String(value).trim().normalize("NFC").toLowerCase();

/** What is compared of an answer: not its case, nor the marks between its thousands. */
export const answerText = (value) => (THOUSANDS.test(folded(value)) ? folded(value).replace(/[,\s']/g, "") : folded(value));

export const asTruth = (value) => TRUTHS.get(folded(value));

/** A comma that doesn't mark thousands is a decimal comma. */
export const asNumber = (value) => (/^[-+]?\d*[.,]?\d+$/.test(answerText(value)) ? Number(answerText(value).replace(",", ".")) : undefined);

/** Undefined where the key has no answer. */
export function isRight(value, expected) {
  if (expected === undefined) return undefined;
  if (typeof value === "boolean") return value === asTruth(expected) || Number(value) === asNumber(expected);
  if (typeof value === "number") return value === asNumber(expected);
  return answerText(value) === answerText(expected);
}

/** Whether a field can give this answer at all. */
export function allows({ type, choices, minimum, maximum, step = 1 }, answer) {
  if (type === "enum" || type === "boolean") return (choices ?? [true, false]).some((choice) => isRight(choice, answer));
  const steps = (asNumber(answer) - minimum) / step;
  return steps >= 0 && asNumber(answer) <= maximum && Math.abs(steps - Math.round(steps)) < 1e-6;
}

/** A field's score over `rows`, beside that of always giving the key's commonest answer. */
export function scoreField(field, rows) {
  const score = { scored: 0, right: 0, commonest: 0, probabilitySum: 0 };
  const uses = new Map();
  for (const { item, result } of rows) {
    if (!item.expected.has(field)) continue;
    const expected = item.expected.get(field);
    const answer = asTruth(expected) ?? asNumber(expected) ?? folded(expected);
    uses.set(answer, (uses.get(answer) ?? 0) + 1);
    score.scored += 1;
    score.right += isRight(result.fields[field].value, expected);
    score.commonest = Math.max(score.commonest, uses.get(answer));
    score.probabilitySum += result.fields[field].probability;
  }
  return score;
}
