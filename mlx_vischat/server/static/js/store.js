// The work that outlives a reload, kept in the browser's IndexedDB as named lists of records.

// Raise it, and migrate in `onupgradeneeded`, when a record changes shape. An older page can't
// open a newer database, so it leaves it as it is.
const FORMAT_VERSION = 1;
const RECORDS = "records";
const warning = document.getElementById("unkept");
const failing = new Set();
const atLoad = new Map();

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const opening = indexedDB.open("vischat", FORMAT_VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore(RECORDS, { keyPath: ["name", "index"] });
  const opened = await settled(opening);
  for (const { name, value } of await settled(opened.transaction(RECORDS).objectStore(RECORDS).getAll())) {
    if (!atLoad.has(name)) atLoad.set(name, []);
    atLoad.get(name).push(value);
  }
  return opened;
}

const database = await open().catch(() => null);
warning.hidden = Boolean(database);

function change(name, edit) {
  if (!database) return;
  const transaction = database.transaction(RECORDS, "readwrite");
  transaction.oncomplete = transaction.onabort = ({ type }) => {
    if (type === "abort") failing.add(name);
    else failing.delete(name);
    warning.hidden = !failing.size;
  };
  edit(transaction.objectStore(RECORDS));
  transaction.commit();
}

export const keep = (name, value, index = 0) => change(name, (records) => records.put({ name, index, value }));

export const forget = (name) => change(name, (records) => records.delete(IDBKeyRange.bound([name, 0], [name, Infinity])));

/** The values that were kept under `name` when the page loaded, in the order of their indices. */
export const recall = (name) => atLoad.get(name) ?? [];

/** Restores a form's named boxes and keeps what is typed. Call the result after setting one from code. */
export function keepBoxes(name, form) {
  const boxes = [...form.querySelectorAll("textarea[name], input[name]:not([type=file])")];
  const property = (box) => (box.type === "checkbox" ? "checked" : "value");
  const [kept = {}] = recall(name);
  for (const box of boxes) box[property(box)] = kept[box.name] ?? box[property(box)];
  const save = () => keep(name, Object.fromEntries(boxes.map((box) => [box.name, box[property(box)]])));
  for (const box of boxes) box.addEventListener("input", save);
  return save;
}
