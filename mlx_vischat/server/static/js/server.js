// What the server says about itself, and the header that shows whether it is there.

import { connection, getJson, passingError, sayError } from "./api.js";
import { say } from "./dom.js";

const CHECK_EVERY_MS = 5000;
const PATIENCE_MS = 10_000;
const listeners = [];
const picker = document.getElementById("model-picker");

export const onProps = (listener) => listeners.push(listener);

/** Asked again before each run, as the server may have restarted with another model. */
export async function fetchProps(signal) {
  const props = await getJson(picker.value ? `props?model=${encodeURIComponent(picker.value)}` : "props", signal).catch((error) => {
    if (error.status !== 404 || !picker.value) throw error;
    return getJson("props", signal);
  });
  for (const listener of listeners) listener(props);
  return props;
}

/** What a request's body needs to reach the model that `props` describes. */
export const modelChoice = ({ model, models }) => (models.length > 1 ? { model } : {});

export function requireVision(props) {
  if (!props.vision) throw passingError("This model reads text only. Serve it with its mmproj file to use pictures.", "vision");
}

export function mountConnection() {
  const label = document.getElementById("model");
  const banner = document.getElementById("offline");
  let lost = false;

  function showOffline(error) {
    label.textContent = label.title = "Not connected";
    sayError(banner.querySelector("span"), error);
  }

  function showLost(error) {
    lost = true;
    showOffline(error);
  }

  function connect() {
    lost = false;
    fetchProps().catch(showOffline);
  }

  async function check() {
    if (!document.hidden) await getJson("health", AbortSignal.timeout(PATIENCE_MS)).then(() => lost && connect(), showLost);
    setTimeout(check, CHECK_EVERY_MS);
  }

  onProps(({ model, models, device, vision, audio }) => {
    picker.hidden = models.length < 2;
    picker.replaceChildren(...(picker.hidden ? [] : models).map((name) => new Option(name, name, false, name === model)));
    label.textContent = label.title = [picker.hidden && model, device, !vision && (audio ? "sound and text only" : "text only")].filter(Boolean).join(" · ");
    say(banner.querySelector("span"));
    if (vision) connection.dispatchEvent(new Event("vision"));
  });
  connection.addEventListener("lost", ({ error }) => showLost(error));
  picker.addEventListener("change", connect);
  banner.querySelector("button").addEventListener("click", connect);
  connect();
  setTimeout(check, CHECK_EVERY_MS);
}
