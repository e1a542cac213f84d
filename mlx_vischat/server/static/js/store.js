// The work that outlives a reload, kept in the browser's IndexedDB as named lists of records.

// Raise it, and migrate in `onupgradeneeded`, when a record changes shape. An older page can't
// open a newer database, so it leaves it as it is.
const FORMAT_VERSION = 1;
const RECORDS = "records";
const warning = document.getElementById("unkept");
const failing = new Set();
// Each tab holds a copy of the store and hears of every change, so none writes from an old state.
const copy = new Map();
const otherTabs = new BroadcastChannel("vischat");
const followers = new Map();

function note({ name, index, value }) {
  if (!copy.has(name) || index === undefined) copy.set(name, new Map());
  if (value === undefined) copy.get(name).delete(index);
  else copy.get(name).set(index, value);
}

otherTabs.onmessage = ({ data }) => {
  note(data);
  followers.get(data.name)?.(data.value, data.index);
};

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const opening = indexedDB.open("vischat", FORMAT_VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore(RECORDS, { keyPath: ["name", "index"] });
  const opened = await settled(opening);
  (await settled(opened.transaction(RECORDS).objectStore(RECORDS).getAll())).forEach(note);
  return opened;
}

const database = await open().catch(() => null);
warning.hidden = Boolean(database);

function change(record, edit) {
  note(record);
  if (!database) return;
  otherTabs.postMessage(record);
  const { name } = record;
  const transaction = database.transaction(RECORDS, "readwrite");
  transaction.oncomplete = transaction.onabort = ({ type }) => {
    if (type === "abort") failing.add(name);
    else failing.delete(name);
    warning.hidden = !failing.size;
  };
  edit(transaction.objectStore(RECORDS));
  transaction.commit();
}

export const keep = (name, value, index = 0) => change({ name, index, value }, (records) => records.put({ name, index, value }));

/** Drops one record, or without an index the whole list. */
export const forget = (name, index) =>
  change({ name, index }, (records) => records.delete(IDBKeyRange.bound([name, index ?? 0], [name, index ?? Infinity])));

/** A Map from index to value. */
export const recallByIndex = (name) => copy.get(name) ?? new Map();

export const recall = (name) => [...recallByIndex(name).values()];

/** Calls `listener(value, index)` when another tab changes the list. A dropped record has no value. */
export const follow = (name, listener) => followers.set(name, listener);

/** Restores a form's named boxes and keeps what is typed. Call the result after setting one from code. */
export function keepBoxes(name, form) {
  const boxes = [...form.querySelectorAll("textarea[name], input[name]:not([type=file])")];
  const property = (box) => (box.type === "checkbox" ? "checked" : "value");
  function fill(kept = {}) {
    for (const box of boxes) box[property(box)] = kept[box.name] ?? box[property(box)];
  }
  fill(recall(name)[0]);
  follow(name, fill);
  const save = () => keep(name, Object.fromEntries(boxes.map((box) => [box.name, box[property(box)]])));
  for (const box of boxes) box.addEventListener("input", save);
  return save;
}
