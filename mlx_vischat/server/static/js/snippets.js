// Python and shell programs that repeat a call: `{url, body, keyed}`, with `paths` or `texts` if
// the call is made once for each. Every string is quoted, and the API key is never written out.

/** Stands in a body for the current path or text. */
export const EACH = Symbol("each");

/** Stands in a body for `prefix` and a file's content in base64. */
export class EncodedFile {
  constructor(path, prefix = "") {
    Object.assign(this, { path, prefix });
  }
}

const KEY_VARIABLE = "VISCHAT_API_KEY";
const LINE_WIDTH = 72;
// Characters that a terminal acts on, or that reorder the code on the screen.
const INVISIBLE = /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g;

const toJson = (value) =>
  JSON.stringify(value).replace(INVISIBLE, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

function toPython(value, indent = "") {
  if (value === EACH) return "item";
  if (value instanceof EncodedFile) return `${value.prefix && `${toJson(value.prefix)} + `}encode(${toPython(value.path)})`;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return toJson(value);
  const inner = `${indent}    `;
  const [open, close, parts] = Array.isArray(value)
    ? ["[", "]", value.map((entry) => toPython(entry, inner))]
    : ["{", "}", Object.entries(value).map(([key, entry]) => `${toJson(key)}: ${toPython(entry, inner)}`)];
  const line = parts.join(", ");
  if (indent.length + line.length <= LINE_WIDTH && !line.includes("\n")) return open + line + close;
  return `${open}\n${parts.map((part) => `${inner}${part},\n`).join("")}${indent}${close}`;
}

export function pythonSnippet({ url, body, keyed, paths, texts }) {
  const authorization = keyed ? `\nHEADERS["Authorization"] = "Bearer " + os.environ["${KEY_VARIABLE}"]` : "";
  const items = paths ?? texts;
  const work = items
    ? `ITEMS = ${toPython(items)}

for item in ITEMS:
    try:
        body = ${toPython(body, "        ")}
        print(json.dumps({"item": item, **post(body)["results"][0]}))
    except OSError as error:
        print(json.dumps({"item": item, "error": str(error)}))`
    : `body = ${toPython(body)}
print(post(body)["choices"][0]["message"]["content"])`;
  const encode = `
def encode(path):
    with open(path, "rb") as file:
        return base64.b64encode(file.read()).decode()

`;
  return `${texts ? "" : "import base64\n"}import json
${keyed ? "import os\n" : ""}import urllib.error
import urllib.request

URL = ${toJson(url)}
HEADERS = {"Content-Type": "application/json"}${authorization}

${texts ? "" : encode}
def post(body):
    request = urllib.request.Request(URL, json.dumps(body).encode(), HEADERS)
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise OSError(error.read().decode()) from None


${work}
`;
}

const toShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The body's JSON in pieces: strings to print, and `{command}` for what the shell fills in. */
function* jsonPieces(value) {
  if (value === EACH) {
    yield { command: `printf '%s' "$1"` };
  } else if (value instanceof EncodedFile) {
    yield toJson(value.prefix).slice(0, -1);
    yield { command: `base64 < ${value.path === EACH ? '"$2"' : toShell(value.path)} | tr -d '\\r\\n'` };
    yield '"';
  } else if (value === null || typeof value !== "object") {
    yield toJson(value);
  } else {
    const isList = Array.isArray(value);
    yield isList ? "[" : "{";
    for (const [index, [key, entry]] of Object.entries(value).entries()) {
      yield (index ? ", " : "") + (isList ? "" : `${toJson(key)}: `);
      yield* jsonPieces(entry);
    }
    yield isList ? "]" : "}";
  }
}

/** The body goes through a pipe, as a picture is too long for an argument. */
export function curlSnippet({ url, body, keyed, paths, texts }) {
  const commands = [];
  let json = "";
  for (const piece of [...jsonPieces(body), {}]) {
    if (typeof piece === "string") {
      json += piece;
    } else {
      commands.push(`printf '%s' ${toShell(json)}`, piece.command);
      json = "";
    }
  }
  const lines = [
    "{",
    ...commands.filter(Boolean).map((command) => `  ${command}`),
    `} | curl --silent --show-error --globoff ${toShell(url)} \\`,
    ...(keyed ? [`  --header "Authorization: Bearer $${KEY_VARIABLE}" \\`] : []),
    "  --header 'Content-Type: application/json' --data-binary @-",
  ];
  const items = paths ?? texts;
  if (!items) return `${lines.join("\n")}\necho\n`;
  const calls = items.map((item) => ["decide", toShell(toJson(item)), ...(paths ? [toShell(item)] : [])].join(" "));
  return `# Prints the server's reply with "item" added. $1 is the item as JSON${paths ? ", and $2 is its path" : ""}.
decide() {
  reply=$(${lines.join("\n  ")}) || reply='{"error": "no reply"}'
  printf '{"item": %s, %s\\n' "$1" "\${reply#?}"
}

${calls.join("\n")}
`;
}
