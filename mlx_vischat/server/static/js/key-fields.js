// The fields that go with an answer key, and which of its answers they can be scored on.

import { count } from "./format.js";
import { hasOneValue } from "./schema.js";
import { allows, answerText, asNumber, asTruth, folded } from "./scoring.js";

const MOST_VALUES = 255;
const MOST_LISTED = 6;
// A column is of one type if this share of its answers are. The rest are taken for typos.
const TYPE_SHARE = 0.75;

const listed = (texts) => texts.slice(0, MOST_LISTED).join(", ") + (texts.length > MOST_LISTED ? ", …" : "");

function inferSpec(field, values) {
  const areMost = (some) => some.length >= TYPE_SHARE * values.length;
  if (areMost(values.filter((value) => asTruth(value) !== undefined))) return { type: "boolean" };
  const numbers = values.map(asNumber).filter((number) => number !== undefined).sort((a, b) => a - b);
  if (areMost(numbers) && numbers.every(Number.isInteger) && numbers.at(-1) - numbers[0] < MOST_VALUES) {
    return { type: "integer", minimum: numbers[0], maximum: numbers.at(-1) };
  }
  // Reversed, so that a value keeps the spelling of its first use.
  const choices = [...new Map(values.toReversed().map((value) => [answerText(value), String(value).trim()])).values()];
  if (choices.length > MOST_VALUES) throw new Error(`"${field}" has ${choices.length} different answers, and a field takes ${MOST_VALUES}. Remove that column.`);
  return { type: "enum", choices: choices.sort() };
}

const valuesOf = ({ type, choices, minimum, maximum }) => (choices ? listed(choices) : type === "boolean" ? "yes or no" : `${minimum} to ${maximum}`);

/**
 * `{schema, changes}`: a field for each of the key's columns, and a sentence for each difference
 * from the `current` fields. One of those is kept if it allows at least half of its column's answers.
 */
export function schemaFor(samples, current) {
  const columns = [...new Set(samples.flatMap(({ expected }) => [...expected.keys()]))];
  const changes = [];
  const fields = columns.map((name) => {
    const values = samples.map(({ expected }) => expected.get(name)).filter((value) => value !== undefined);
    const [, old] = current.find(([other]) => folded(other) === folded(name)) ?? [];
    if (old && 2 * values.filter((value) => allows(old, value)).length >= values.length) return [name, old];
    const spec = inferSpec(name, values);
    changes.push(`The field "${name}" was ${old ? "replaced by one " : ""}made from the key's answers: ${valuesOf(spec)}.`);
    return [name, old?.description ? { ...spec, description: old.description } : spec];
  });
  const dropped = current.filter(([name]) => !columns.some((column) => folded(column) === folded(name)));
  if (dropped.length) changes.push(`Removed, as the key has no such column: ${listed(dropped.map(([name]) => `"${name}"`))}.`);
  return { schema: Object.fromEntries(fields), changes };
}

/**
 * `{answers, unscored}`: for each sample a Map of the answers that count, by field, and a Map from
 * a field to the reason why some or all of its answers don't.
 */
export function answersToScore(samples, fields) {
  const answers = samples.map(() => new Map());
  const unscored = new Map();
  for (const [name, spec] of fields) {
    const misfits = [];
    for (const [index, { expected }] of samples.entries()) {
      const answer = expected.get(name) ?? [...expected].find(([column]) => folded(column) === folded(name))?.[1];
      if (answer === undefined || hasOneValue(spec)) continue;
      if (allows(spec, answer)) answers[index].set(name, answer);
      else misfits.push(`"${answer}" (text ${index + 1})`);
    }
    if (hasOneValue(spec)) unscored.set(name, `"${name}" allows only one answer, so it can't be wrong and isn't scored. Add the other answers to the field.`);
    if (misfits.length) unscored.set(name, `"${name}" doesn't allow ${count(misfits.length, "answer")} of the key, left out of the score: ${listed(misfits)}. Correct the key or the field.`);
  }
  return { answers, unscored };
}
