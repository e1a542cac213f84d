// Chat: the composer, and one exchange at a time.

import { showCode } from "../code-dialog.js";
import { chatCall, streamReply } from "../conversation.js";
import { element, icon, say } from "../dom.js";
import { downloadJson } from "../exports.js";
import { onChosen, onDropped, onPasted, withDistinctNames } from "../files.js";
import { count, duration } from "../format.js";
import { ACCEPT_CLIPS, ACCEPT_PICTURES, isClip, sortOutFiles } from "../pictures.js";
import { fetchProps, onProps } from "../server.js";
import { mountStoppable } from "../stoppable.js";
import { forget, keep, keepBoxes, recall } from "../store.js";
import { thumbnail } from "../thumbnails.js";
import { mountTranscript } from "./transcript.js";

const EXPORT_NAME = "vischat-chat";
// A reply is kept apart while it streams, so that the attachments aren't written for each token.
const [TURNS, OPEN_REPLY] = ["chat turns", "chat open reply"];

function settingsOf({ system, temperature, tokens, thinking }, props) {
  const settings = { system: system.value.trim() };
  if (temperature.value) settings.temperature = temperature.valueAsNumber;
  if (tokens.value) settings.max_tokens = tokens.valueAsNumber;
  if (props.thinking) settings.chat_template_kwargs = { enable_thinking: thinking.checked };
  return settings;
}

/** A reply's `status` is "complete", "cut off", "stopped" or "interrupted". */
const newReply = () => ({ role: "assistant", text: "", reasoning: "", attachments: [], status: "interrupted", note: "Interrupted" });

function exported({ role, text, reasoning, status, attachments }) {
  const names = attachments.map(({ name }) => name);
  return { role, text, reasoning, status, pictures: names.filter((name) => !isClip(name)), clips: names.filter(isClip) };
}

export function mountChat(view) {
  const form = view.querySelector("form");
  const controls = form.elements;
  const alert = form.querySelector(".alert");
  const transcript = mountTranscript(view);
  const perform = mountStoppable(view, controls.send, controls.stop);
  const keepTyped = keepBoxes("chat boxes", form);
  let turns = [];
  let attached = [];

  function setAttached(attachments) {
    attached = attachments;
    form.querySelector(".attachments").replaceChildren(...attachments.map((attachment) => {
      const remove = element("button", { type: "button", className: "quiet square", ariaLabel: `Remove ${attachment.name}` }, icon("cross"));
      remove.addEventListener("click", () => setAttached(attached.filter((other) => other !== attachment)));
      return element("li", {}, thumbnail(attachment), element("span", { className: "name" }, attachment.name), remove);
    }));
    controls.message.focus();
  }

  function attach(entries) {
    const { taken, skipped } = sortOutFiles(entries, { clips: true });
    say(alert, skipped.length ? `Skipped ${skipped[0]}${skipped.length > 1 ? ` and ${skipped.length - 1} more` : ""}.` : "");
    setAttached([...attached, ...withDistinctNames(taken, [...turns.flatMap((turn) => turn.attachments), ...attached])]);
  }

  function setTurns(changed, { open = false } = {}) {
    turns = changed;
    keep(TURNS, turns);
    forget(OPEN_REPLY);
    controls.save.disabled = controls.code.disabled = controls.clear.disabled = open || !turns.length;
  }

  /** Fills `reply` as it streams. */
  async function receive(reply, shown, signal) {
    const props = await fetchProps(signal);
    const settings = settingsOf(controls, props);
    const started = performance.now();
    let cut = false;
    let tokens = 0;
    reply.sent = { model: props.model, settings };
    for await (const { choices, usage } of streamReply(turns, settings, props, signal)) {
      reply.text += choices[0]?.delta.content ?? "";
      reply.reasoning += choices[0]?.delta.reasoning_content ?? "";
      cut ||= choices[0]?.finish_reason === "length";
      tokens = usage?.completion_tokens ?? tokens;
      shown.update(reply);
      keep(OPEN_REPLY, reply);
    }
    reply.status = cut ? "cut off" : "complete";
    reply.note = `${count(tokens, "token")} in ${duration(performance.now() - started)}${cut ? " · cut off at the token limit" : ""}`;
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
    setTurns([...turns, question], { open: true });
    controls.message.value = "";
    keepTyped();
    setAttached([]);
    say(alert);
    try {
      await receive(reply, shown, signal);
    } catch (error) {
      if (signal.aborted) Object.assign(reply, { status: "stopped", note: "Stopped" });
      else say(alert, error.message);
    }
    close(reply, shown);
  }

  function restore([kept = []]) {
    turns = kept;
    for (let index = 0; index < kept.length; index += 2) {
      const shown = transcript.addExchange(kept[index]);
      if (kept[index + 1]) shown.finish(kept[index + 1]);
      else close(recall(OPEN_REPLY)[0] ?? newReply(), shown);
    }
    controls.save.disabled = controls.code.disabled = controls.clear.disabled = !turns.length;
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
    setTurns([]);
    transcript.clear();
    say(alert);
    controls.message.focus();
  });
  controls.code.addEventListener("click", () => {
    showCode(EXPORT_NAME, chatCall(turns.slice(0, -1), turns.at(-1).sent.settings), turns.flatMap((turn) => turn.attachments));
  });
  controls.save.addEventListener("click", () => downloadJson(EXPORT_NAME, { ...turns.at(-1).sent, messages: turns.map(exported) }));

  controls.files.accept = `${ACCEPT_PICTURES},${ACCEPT_CLIPS}`;
  onChosen(controls.attach, controls.files, attach);
  onDropped(view, attach);
  onPasted(view, attach);
  restore(recall(TURNS));
}
