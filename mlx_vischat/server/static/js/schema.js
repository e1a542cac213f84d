// A schema as a list of `[name, spec]`, with each spec in one spelling.

export const TYPES = ["enum", "boolean", "integer", "number"];

export const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** A name that one object of the JSON has twice. JSON.parse would keep the last in silence. */
function repeatedName(json) {
  const open = [];
  for (const [token, string, colon] of json.matchAll(/("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}]/g)) {
    if (token === "{") open.push(new Set());
    if (token === "}") open.pop();
    if (!colon) continue;
    const name = JSON.parse(string);
    if (open.at(-1).has(name)) return name;
    open.at(-1).add(name);
  }
}

export function parseJson(text, what) {
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new Error(`${what} isn't valid JSON: ${error.message}`);
  }
  const repeated = repeatedName(text);
  if (repeated !== undefined) throw new Error(`${what} has the name "${repeated}" twice in one object. Rename or remove one.`);
  return value;
}

function resolved(spec, schema) {
  const { $ref, ...own } = isObject(spec) ? spec : {};
  const [, section, key] = String($ref).match(/^#\/(\$defs|definitions)\/(.*)$/) ?? [];
  return { ...schema[section]?.[key], ...own };
}

/** Each `[name, spec]` as it was written. Takes `{name: spec}` or a JSON Schema. */
export function specsOf(schema) {
  if (!isObject(schema)) throw new Error('The schema must be an object, such as {"outdoors": {"type": "boolean"}}.');
  const wrapped = isObject(schema.properties) && Object.values(schema.properties).every(isObject);
  return Object.entries(wrapped ? schema.properties : schema).map(([name, given]) => [name, resolved(given, schema)]);
}

/** Keys that the form doesn't show are kept. */
export function fieldsOf(schema) {
  return specsOf(schema).map(([name, { enum: listed, const: only, multipleOf, ...spec }]) => {
    const choices = listed ?? spec.choices ?? (only === undefined ? undefined : [only]);
    if (choices) Object.assign(spec, { type: "enum", choices });
    if (multipleOf) spec.step ??= multipleOf;
    if (!TYPES.includes(spec.type)) throw new Error(`The field "${name}" needs a type: ${TYPES.join(", ")}.`);
    if (spec.type === "enum" && !Array.isArray(spec.choices)) throw new Error(`The field "${name}" needs a list of choices.`);
    return [name, spec];
  });
}

/** Checks only what an object would lose. The server judges the rest. */
export function schemaOf(fields) {
  const names = fields.map(([name]) => name);
  if (names.includes("")) throw new Error(`Field ${names.indexOf("") + 1} has no name.`);
  const repeated = names.find((name, index) => names.indexOf(name) !== index);
  if (repeated) throw new Error(`Two fields are named "${repeated}". Rename one.`);
  return Object.fromEntries(fields);
}

/** A field with one allowed value always gets it, at 100%. */
export const hasOneValue = (spec) => (spec.choices ? spec.choices.length === 1 : spec.type !== "boolean" && spec.minimum === spec.maximum);
