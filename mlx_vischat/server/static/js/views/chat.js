// Chat: the composer, and one exchange at a time.

import { sayError } from "../api.js";
import { showCode } from "../code-dialog.js";
import { chatCall, streamReply } from "../conversation.js";
import { element, icon, say } from "../dom.js";
import { downloadJson } from "../exports.js";
import { onChosen, onDropped, onPasted, withDistinctNames } from "../files.js";
import { count, duration } from "../format.js";
import { KINDS, accepting, kindOf, sortOutFiles } from "../pictures.js";
import { fetchProps, modelChoice, onProps } from "../server.js";
import { mountStoppable } from "../stoppable.js";
import { follow, keep, keepBoxes, recall } from "../store.js";
import { thumbnail } from "../thumbnails.js";
import { mountKeptChats } from "./kept-chats.js";
import { mountTranscript } from "./transcript.js";

const EXPORT_NAME = "vischat-chat";
const EXPORT_VERSION = 2;
const ATTACHED = "chat attachments";

function settingsOf({ system, temperature, tokens, thinking }, props) {
  const settings = { system: system.value.trim(), ...modelChoice(props) };
  if (temperature.value) settings.temperature = temperature.valueAsNumber;
  if (tokens.value) settings.max_tokens = tokens.valueAsNumber;
  if (props.thinking) settings.chat_template_kwargs = { enable_thinking: thinking.checked };
  return settings;
}

/** A reply's `status` is "complete", "cut off", "stopped" or "interrupted". */
const newReply = () => ({ role: "assistant", text: "", reasoning: "", attachments: [], status: "interrupted", note: "Interrupted" });

function exported({ role, text, reasoning, status, sent, attachments }) {
  const names = attachments.map(({ name }) => name);
  const files = KINDS.map((kind) => [`${kind}s`, names.filter((name) => kindOf(name) === kind)]);
  return { role, text, reasoning, status, ...sent, ...Object.fromEntries(files) };
}

export function mountChat(view) {
  const form = view.querySelector("form");
  const controls = form.elements;
  const alert = form.querySelector(".alert");
  const transcript = mountTranscript(view);
  const perform = mountStoppable(view, controls.send, controls.stop);
  const keepTyped = keepBoxes("chat boxes", form);
  const chats = mountKeptChats(view, showChat);
  let turns = [];
  let attached = [];

  function showAttached(attachments = []) {
    attached = attachments;
    form.querySelector(".attachments").replaceChildren(...attachments.map((attachment) => {
      const remove = element("button", { type: "button", className: "quiet square", ariaLabel: `Remove ${attachment.name}` }, icon("cross"));
      remove.addEventListener("click", () => setAttached(attached.filter((other) => other !== attachment)));
      return element("li", {}, thumbnail(attachment), element("span", { className: "name" }, attachment.name), remove);
    }));
  }

  function setAttached(attachments) {
    showAttached(attachments);
    keep(ATTACHED, attached);
    controls.message.focus();
  }

  function attach(entries) {
    const { taken, skipped } = sortOutFiles(entries, KINDS);
    say(alert, skipped.length ? `Skipped ${skipped[0]}${skipped.length > 1 ? ` and ${skipped.length - 1} more` : ""}.` : "");
    setAttached([...attached, ...withDistinctNames(taken, [...turns.flatMap((turn) => turn.attachments), ...attached])]);
  }

  function enableButtons() {
    controls.save.disabled = controls.code.disabled = controls.clear.disabled = !turns.length || turns.at(-1).role === "user";
  }

  function setTurns(changed) {
    turns = changed;
    chats.keepTurns(turns);
    enableButtons();
  }

  /** Fills `reply` as it streams. */
  async function receive(reply, shown, signal) {
    const props = await fetchProps(signal);
    const settings = settingsOf(controls, props);
    const started = performance.now();
    let cut = false;
    let tokens = 0;
    const warnings = [];
    reply.sent = { model: props.model, settings };
    for await (const { choices, usage } of streamReply(turns, settings, props, signal, (warning) => warnings.push(warning))) {
      reply.text += choices[0]?.delta.content ?? "";
      reply.reasoning += choices[0]?.delta.reasoning_content ?? "";
      cut ||= choices[0]?.finish_reason === "length";
      tokens = usage?.completion_tokens ?? tokens;
      shown.update(reply);
      chats.keepReply(reply);
    }
    reply.status = cut ? "cut off" : "complete";
    reply.note = `${count(tokens, "token")} in ${duration(performance.now() - started)}${cut ? " · cut off at the token limit" : ""}`;
    reply.note = [reply.note, ...warnings].join(" · ");
  }

  /** Ends the open exchange. If nothing came, its message goes back to be changed or sent again. */
  function close(reply, shown) {
    if (reply.text || reply.reasoning || reply.status === "complete") {
      shown.finish(reply);
      return setTurns([...turns, reply]);
    }
    const question = turns.at(-1);
    shown.remove();
    controls.message.value = [question.text, controls.message.value].filter(Boolean).join("\n");
    keepTyped();
    setAttached([...question.attachments, ...attached]);
    setTurns(turns.slice(0, -1));
  }

  async function exchange(signal) {
    const question = { role: "user", text: controls.message.value.trim(), attachments: attached };
    const [reply, shown] = [newReply(), transcript.addExchange(question)];
    setTurns([...turns, question]);
    controls.message.value = "";
    keepTyped();
    setAttached([]);
    say(alert);
    try {
      await receive(reply, shown, signal);
    } catch (error) {
      if (signal.aborted) Object.assign(reply, { status: "stopped", note: "Stopped" });
      else sayError(alert, error);
    }
    close(reply, shown);
  }

  function showChat(kept, openReply = newReply()) {
    turns = kept;
    transcript.clear();
    say(alert);
    for (let index = 0; index < kept.length; index += 2) {
      const shown = transcript.addExchange(kept[index]);
      if (kept[index + 1]) shown.finish(kept[index + 1]);
      else close(openReply, shown);
    }
    enableButtons();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (controls.message.value.trim() || attached.length) perform(exchange);
  });
  controls.message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });

  const settingsPanel = form.querySelector(".chat-settings");
  function showSettings(open) {
    settingsPanel.hidden = !open;
    controls.settings.ariaExpanded = open;
  }
  controls.settings.addEventListener("click", () => showSettings(settingsPanel.hidden));
  form.addEventListener("invalid", () => showSettings(true), { capture: true });
  onProps((props) => (controls.thinking.closest("label").hidden = !props.thinking));

  controls.clear.addEventListener("click", () => {
    chats.startNew();
    controls.message.focus();
  });
  controls.code.addEventListener("click", () => {
    showCode(EXPORT_NAME, chatCall(turns.slice(0, -1), turns.at(-1).sent.settings), turns.flatMap((turn) => turn.attachments));
  });
  controls.save.addEventListener("click", () => downloadJson(EXPORT_NAME, { version: EXPORT_VERSION, messages: turns.map(exported) }));

  controls.files.accept = accepting(KINDS);
  onChosen(controls.attach, controls.files, attach);
  onDropped(view, attach);
  onPasted(view, attach);
  showAttached(recall(ATTACHED)[0]);
  follow(ATTACHED, showAttached);
  chats.restore();
}
