// The dialog that shows a call as Python or curl.

import { apiKey } from "./api-key.js";
import { routeUrl } from "./api.js";
import { download } from "./dom.js";
import { curlSnippet, pythonSnippet } from "./snippets.js";

const LANGUAGES = {
  python: { write: pythonSnippet, extension: "py" },
  curl: { write: curlSnippet, extension: "sh" },
};
const dialog = document.getElementById("code-dialog");
const buttons = dialog.querySelector("form").elements;
const code = dialog.querySelector("pre");
const status = dialog.querySelector("[role=status]");
let language = "python";
let shown = null;

function paint() {
  code.textContent = LANGUAGES[language].write(shown.call);
  status.textContent = "";
  for (const name in LANGUAGES) buttons[name].ariaPressed = name === language;
}

for (const name in LANGUAGES) {
  buttons[name].addEventListener("click", () => {
    language = name;
    paint();
  });
}
buttons.save.addEventListener("click", () => {
  download(`${shown.name}.${LANGUAGES[language].extension}`, code.textContent, "text/plain");
});
buttons.copy.addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText(code.textContent);
    status.textContent = "Copied.";
  } catch {
    // Browsers have no clipboard for a page that came over plain HTTP from another machine.
    getSelection().selectAllChildren(code);
    status.textContent = "Selected. Press Ctrl+C or ⌘C.";
  }
});

/** `files` are the call's items or attachments. */
export function showCode(name, { route, ...call }, files) {
  const keyed = Boolean(apiKey());
  shown = { name, call: { ...call, url: routeUrl(route), keyed } };
  dialog.querySelector("p.hint").textContent = [
    !call.texts && "A browser doesn't reveal full paths, so run this in the folder that holds the files or folder you chose.",
    ...files.filter((file) => file.originalName).map((file) => `"${file.name}" is another file named "${file.originalName}": correct its path in the code.`),
    keyed && "Set VISCHAT_API_KEY to your key first.",
  ].filter(Boolean).join(" ");
  paint();
  dialog.showModal();
}
