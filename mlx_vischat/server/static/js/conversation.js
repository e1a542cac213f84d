// Turns, `{role, text, attachments}`, as a chat request, and the reply as it streams.

import { passingError, postForEvents } from "./api.js";
import { base64Length, readBase64, readIntoMemory } from "./files.js";
import { size } from "./format.js";
import { extensionOf, kindOf } from "./pictures.js";
import { requireVision } from "./server.js";
import { EncodedFile } from "./snippets.js";

const ROUTE = "v1/chat/completions";
const BOX_LABELS = { max_tokens: "Token limit", temperature: "Temperature" };

// For each kind of file: the first half of its media type, and its content part.
const PARTS = {
  picture: ["image", (url) => ({ type: "image_url", image_url: { url } })],
  clip: ["video", (url) => ({ type: "video_url", video_url: { url } })],
  recording: ["audio", (url) => ({ type: "input_audio", input_audio: { data: url } })],
  document: ["application", (url) => ({ type: "file", file: { file_data: url } })],
};

function prefixOf({ name, file }) {
  const [type] = PARTS[kindOf(name)];
  return `data:${file.type.startsWith(`${type}/`) ? file.type : `${type}/${extensionOf(name)}`};base64,`;
}

function bodyOf(turns, { system, ...options }, urlOf) {
  const messages = turns.map(({ role, text, attachments }) => {
    if (!attachments.length) return { role, content: text };
    const content = attachments.map((attachment) => PARTS[kindOf(attachment.name)][1](urlOf(attachment)));
    return { role, content: text ? [...content, { type: "text", text }] : content };
  });
  return { messages: system ? [{ role: "system", content: system }, ...messages] : messages, ...options };
}

export const chatCall = (turns, settings) => ({
  route: ROUTE,
  body: bodyOf(turns, settings, (attachment) => new EncodedFile(attachment.name, prefixOf(attachment))),
});

/** The server's message, with the file's name or the box's label for the request's entry. */
function explain(message, turns, settings) {
  const [entry, turn, part] = message.match(/^messages\[(\d+)\]\.content\[(\d+)\][\w.]*/) ?? [];
  const attachment = turns[turn - (settings.system ? 1 : 0)]?.attachments[part];
  if (attachment) return attachment.name + message.slice(entry.length);
  return message.replace(/\b(?:max_tokens|temperature)\b/g, (name) => BOX_LABELS[name]);
}

/** Yields the reply's chunks, and tells `warn` what the server left out. Attachments are copied, so moving a file doesn't end the chat. */
export async function* streamReply(turns, settings, props, signal, warn) {
  const attachments = turns.flatMap((turn) => turn.attachments);
  if (attachments.length && !props.audio) requireVision(props);
  // A server that refuses a body part way through looks to a browser like a lost connection.
  const textBytes = new Blob([JSON.stringify(bodyOf(turns, settings, prefixOf))]).size;
  if (attachments.reduce((bytes, { file }) => bytes + base64Length(file), textBytes) > props.limits.body_bytes) {
    throw new Error(`The chat is over the server's limit of ${size(props.limits.body_bytes)}. Use smaller files, or start a new chat.`);
  }
  const encoded = new Map();
  for (const attachment of attachments) {
    attachment.file = await readIntoMemory(attachment.file).catch((error) => {
      throw new Error(`${attachment.name}: ${error.message}`);
    });
    encoded.set(attachment, await readBase64(attachment.file));
  }
  const body = bodyOf(turns, settings, (attachment) => prefixOf(attachment) + encoded.get(attachment));
  try {
    const warnByName = (warning) => warn(explain(warning, turns, settings));
    for await (const { data } of postForEvents(ROUTE, { ...body, stream_options: { include_usage: true } }, signal, warnByName)) yield data;
  } catch (error) {
    throw passingError(explain(error.message, turns, settings), error.until);
  }
}
