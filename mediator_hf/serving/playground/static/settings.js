// Turn the settings and a user's text into the body of a request.

import { byId, onSubmit } from "./dom.js";
import { changes, merge } from "./merge.js";

const dialog = byId("settings-dialog");
byId("open-settings").onclick = () => dialog.showModal();
onSubmit(byId("settings-form"), () => dialog.close());

changes.addEventListener("change", () => {
  byId("plain-text").disabled = !merge.has_chat_template;
  byId("plain-text").checked ||= !merge.has_chat_template;
});

/** Return the `messages` or the `prompt` that asks `text` after the turns of `history`. */
export function requestFor(text, history) {
  if (byId("plain-text").checked) return { prompt: text };
  const system = byId("system-prompt").value;
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  return { messages: [...opening, ...history, { role: "user", content: text }] };
}

/** Return the fields that say how to write. One that was left empty is the server's to choose. */
export function sampling() {
  const valueOf = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return { temperature: valueOf("temperature"), max_tokens: valueOf("max-tokens") };
}
