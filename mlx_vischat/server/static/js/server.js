// What the server says about itself, and the header that shows whether it is there.

import { connection, getJson } from "./api.js";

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
  if (!props.vision) throw new Error("This model reads text only. Serve it with its mmproj file to use pictures.");
}

export function mountConnection() {
  const label = document.getElementById("model");
  const banner = document.getElementById("offline");
  let lost = false;

  function showOffline({ message }) {
    label.textContent = "Not connected";
    banner.querySelector("span").textContent = message;
    banner.hidden = false;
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

  onProps(({ model, device, vision }) => {
    label.textContent = [model, device, !vision && "text only"].filter(Boolean).join(" · ");
    banner.hidden = true;
  });
  connection.addEventListener("lost", ({ error }) => showLost(error));
  banner.querySelector("button").addEventListener("click", connect);
  connect();
  setTimeout(check, CHECK_EVERY_MS);
}
