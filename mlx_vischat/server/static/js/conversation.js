// Turns, `{role, text, attachments}`, as a chat request, and the reply as it streams.

import { postForEvents } from "./api.js";
import { base64Length, readBase64, readIntoMemory } from "./files.js";
import { size } from "./format.js";
import { extensionOf, isClip } from "./pictures.js";
import { requireVision } from "./server.js";
import { EncodedFile } from "./snippets.js";

const ROUTE = "v1/chat/completions";
const BOX_LABELS = { max_tokens: "Token limit", temperature: "Temperature" };

function prefixOf({ name, file }) {
  const kind = isClip(name) ? "video" : "image";
  return `data:${file.type.startsWith(`${kind}/`) ? file.type : `${kind}/${extensionOf(name)}`};base64,`;
}

function bodyOf(turns, { system, ...options }, urlOf) {
  const messages = turns.map(({ role, text, attachments }) => {
    if (!attachments.length) return { role, content: text };
    const content = attachments.map((attachment) => {
      const type = isClip(attachment.name) ? "video_url" : "image_url";
      return { type, [type]: { url: urlOf(attachment) } };
    });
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

/** Yields the reply's chunks. Attachments are copied, so moving a file doesn't end the chat. */
export async function* streamReply(turns, settings, props, signal) {
  const attachments = turns.flatMap((turn) => turn.attachments);
  if (attachments.length) requireVision(props);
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
    for await (const { data } of postForEvents(ROUTE, { ...body, stream_options: { include_usage: true } }, signal)) yield data;
  } catch (error) {
    throw new Error(explain(error.message, turns, settings));
  }
}
