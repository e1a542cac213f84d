// What the server says about itself, and the header that shows whether it is there.

import { connection, getJson, passingError, sayError } from "./api.js";
import { say } from "./dom.js";

const CHECK_EVERY_MS = 5000;
const PATIENCE_MS = 10_000;
const listeners = [];

export const onProps = (listener) => listeners.push(listener);

/** Asked again before each run, as the server may have restarted with another model. */
export async function fetchProps(signal) {
  const props = await getJson("props", signal);
  for (const listener of listeners) listener(props);
  return props;
}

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

  onProps(({ model, device, vision, audio }) => {
    label.textContent = label.title = [model, device, !vision && (audio ? "sound and text only" : "text only")].filter(Boolean).join(" · ");
    say(banner.querySelector("span"));
    if (vision) connection.dispatchEvent(new Event("vision"));
  });
  connection.addEventListener("lost", ({ error }) => showLost(error));
  banner.querySelector("button").addEventListener("click", connect);
  connect();
  setTimeout(check, CHECK_EVERY_MS);
}
