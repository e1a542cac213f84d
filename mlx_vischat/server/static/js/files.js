// Taking files from inputs and drops. Each becomes `{name, file}`, named by its path as chosen.

// The path gives only the folders, as Chromium turns a backslash in a file's name into a slash.
const named = (file) => ({ name: file.webkitRelativePath.slice(0, -file.name.length) + file.name, file });

export function onChosen(button, input, take) {
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const entries = [...input.files].map(named);
    input.value = ""; // or choosing the same file again would go unnoticed
    take(entries);
  });
}

export function onPasted(target, take) {
  target.addEventListener("paste", (event) => {
    // Word processors put a picture of the copied text beside the text itself.
    const { files, types } = event.clipboardData;
    if (!files.length || types.includes("text/rtf")) return;
    event.preventDefault();
    take([...files].map(named));
  });
}

/** A dropped entry that can't be opened arrives with `file: null`, so that it can be named. */
export function onDropped(target, take) {
  const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
  target.addEventListener("dragover", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    target.classList.add("dragging");
  });
  target.addEventListener("dragleave", () => target.classList.remove("dragging"));
  target.addEventListener("drop", async (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    target.classList.remove("dragging");
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const found = items.map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? walk(entry) : named(item.getAsFile());
    });
    take((await Promise.all(found)).flat());
  });
}

async function walk(entry) {
  const name = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ name, file: await new Promise(entry.file.bind(entry)) }];
    const reader = entry.createReader();
    const children = [];
    // A reader hands out a hundred entries at a time.
    for (let page; (page = await new Promise(reader.readEntries.bind(reader))).length; ) {
      children.push(...page);
    }
    return (await Promise.all(children.map(walk))).flat();
  } catch {
    return [{ name, file: null }];
  }
}

/** The entries, with "a (2).png" for an "a.png" whose name is in use. It keeps `originalName`. */
export function withDistinctNames(entries, earlier = []) {
  const used = new Set(earlier.map(({ name }) => name));
  const given = new Set(entries.map(({ name }) => name));
  return entries.map((entry) => {
    let { name } = entry;
    for (let copy = 2; used.has(name) || (name !== entry.name && given.has(name)); copy += 1) {
      name = entry.name.replace(/(\.[^./]*)?$/, ` (${copy})$1`);
    }
    used.add(name);
    return name === entry.name ? entry : { ...entry, name, originalName: entry.name };
  });
}

const unreadable = () => new Error("The file can't be read. It may have been moved or changed since it was chosen.");

export async function readIntoMemory(file) {
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(unreadable()));
  return new Blob([bytes], { type: file.type });
}

export function readBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(unreadable());
    reader.readAsDataURL(file);
  });
}

export const base64Length = (file) => Math.ceil(file.size / 3) * 4;
