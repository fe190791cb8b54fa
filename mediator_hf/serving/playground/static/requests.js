// Read and show a request, which has `messages` and perhaps `tools`, or else a `prompt`.

import { element, folded, quoted } from "./dom.js";
import { counted } from "./format.js";

const SHOWN_CHARACTERS = 400;

function textOf({ content }) {
  if (Array.isArray(content)) return content.map((part) => part?.text ?? "").join("\n");
  return typeof content === "string" ? content : "";
}

/** Return the turns that a router reads, which end with the last of the user's or a tool's. */
function turnsOf({ messages, prompt }) {
  const turns = messages ?? [{ role: "user", content: prompt }];
  return turns.slice(0, turns.findLastIndex(({ role }) => role === "user" || role === "tool") + 1);
}

/** Return the text of each turn, for a search. */
export const textsOf = (request) => turnsOf(request).map(textOf);

/** Return the words of the user's last turn that has any, or "" if none has. */
export function lastWords(request) {
  const texts = turnsOf(request).filter(({ role }) => role === "user").map(textOf);
  return texts.findLast((text) => text.trim()) ?? "";
}

/**
 * Return a text that is equal for the requests that `refit` takes for the same one. It refuses a
 * file in which such requests have different labels.
 */
export function identityOf(request) {
  const turns = turnsOf(request).map((turn) => [
    turn.role === "developer" ? "system" : turn.role,
    // Python takes these controls for white space too.
    textOf(turn).replace(/[\s\x1c-\x1f\x85]+/g, " ").trim(),
  ]);
  return JSON.stringify(turns.filter(([, text]) => text));
}

/** Return the start of the user's last words, with the whole request folded away below. */
export function requestView(request) {
  const [turns, words] = [turnsOf(request), lastWords(request)];
  const whole = () =>
    element(
      "dl.transcript",
      turns.flatMap((turn) => [element("dt", turn.role), quoted("dd", textOf(turn))]),
    );
  const title = turns.length > 1 ? `All ${counted(turns.length, "turn")}` : "The whole prompt";
  const hasMore = turns.length > 1 || words.length > SHOWN_CHARACTERS;
  return element("div", quoted("p.asked", words, SHOWN_CHARACTERS), hasMore && folded(title, whole));
}
