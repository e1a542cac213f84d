// Requests to the server's public routes.

import { apiKey, askForKey } from "./api-key.js";
import { say } from "./dom.js";

export class ServerError extends Error {
  constructor(status, body) {
    super(body?.error?.message ?? `The server answered with status ${status}.`);
    this.status = status;
  }
}

/** Routes are relative to the page, so it also works under a proxy's path. */
export const routeUrl = (route) => new URL(route, document.baseURI).href;

/** Its events: "lost" when a request finds no server, "reached" for any answer, "accepted" for a good one. */
export const connection = new EventTarget();

/** An error that stops being true at the connection's next event of type `until`. */
export const passingError = (message, until) => Object.assign(new Error(message), { until });

export function sayError(node, { message, until }) {
  say(node, message);
  if (until) connection.addEventListener(until, () => node.textContent === message && say(node), { once: true });
}

function explainLoss(error) {
  if (error.name === "AbortError") throw error;
  const loss = passingError("The server can't be reached. Check that vischat serve is still running.", "reached");
  connection.dispatchEvent(new ErrorEvent("lost", { error: loss }));
  throw loss;
}

async function request(route, options = {}) {
  for (;;) {
    const headers = { ...options.headers };
    if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
    const response = await fetch(routeUrl(route), { ...options, headers }).catch(explainLoss);
    connection.dispatchEvent(new Event("reached"));
    if (response.ok) {
      // /health answers without the key, so it says nothing about that.
      if (route !== "health") connection.dispatchEvent(new Event("accepted"));
      return response;
    }
    const body = await response.json().catch(() => null);
    if (response.status !== 401) throw new ServerError(response.status, body);
    if (!(await askForKey())) throw passingError("This server needs an API key.", "accepted");
  }
}

export const getJson = async (route, signal) => (await request(route, { signal })).json();

/** Yields `{event, data}` for each server-sent event, and throws if the stream fails or is cut. */
export async function* postForEvents(route, body, signal, warn = () => {}) {
  const response = await request(route, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  JSON.parse(response.headers.get("Vischat-Warnings") ?? "[]").forEach((warning) => warn(warning));
  let event = "";
  let complete = false;
  for await (const line of readLines(response)) {
    if (line === "") event = "";
    if (line.startsWith("event:")) event = line.slice(6).trim();
    if (!line.startsWith("data:")) continue;
    const text = line.slice(5).trim();
    complete ||= text === "[DONE]" || event === "done";
    if (text === "[DONE]") continue;
    const data = JSON.parse(text);
    if (data.error) throw new ServerError(data.error.code, data);
    yield { event, data };
  }
  if (!complete) throw new Error("The connection closed before the server had finished.");
}

async function* readLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(explainLoss);
    if (done) return;
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop();
    yield* lines;
  }
}
