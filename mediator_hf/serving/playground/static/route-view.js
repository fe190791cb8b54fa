// Show a route, which has the fields of a reply: `expert`, `topic`, `route`, `confidence`, `reason`.

import { element, folded, quoted } from "./dom.js";
import { number, percent } from "./format.js";
import { hueOf } from "./merge.js";

const SHOWN_EXPERTS = 4;
const SHOWN_CHARACTERS = 300;
const LOW_CONFIDENCE = 0.5;

/** Return what the router chose, which is the label that would leave the route as it is. */
export const topicOf = (routed) => routed.topic ?? routed.expert;

/** Return an expert's name in its colour, followed by any `figure`. */
export function chip(name, figure) {
  const made = element("span.chip", element("bdi", name), figure && [" ", element("b", figure)]);
  const hue = hueOf(name);
  if (hue === null) made.classList.add("unknown");
  else made.style.setProperty("--hue", hue);
  return made;
}

/** Return a bar that is filled to a `share` from 0 to 1. Its figure must stand beside it. */
export function bar(share, isLow = false) {
  const made = element(isLow ? "span.bar.low" : "span.bar", { ariaHidden: "true" });
  made.style.setProperty("--share", Math.min(Math.max(share, 0), 1));
  return made;
}

/** Return a chip for each of the largest `weights`, which are by name. */
export function weightChips(weights) {
  const sorted = Object.entries(weights).sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));
  const chips = (pairs) => pairs.map(([name, weight]) => chip(name, weight.toFixed(2)));
  const rest = sorted.slice(SHOWN_EXPERTS);
  const more = () => element("div.row", chips(rest));
  return [
    ...chips(sorted.slice(0, SHOWN_EXPERTS)),
    rest.length > 0 && folded(`${number(rest.length)} more`, more),
  ];
}

function confidenceView(confidence) {
  if (confidence == null) return element("span.muted.end", "Chosen by the request");
  const filled = bar(confidence, confidence < LOW_CONFIDENCE);
  return element("span.confidence.end", "Confidence ", filled, element("b", percent(confidence)));
}

function whyView({ why, probabilities }) {
  const chances = Object.entries(probabilities ?? {}).sort(([, a], [, b]) => b - a);
  const chips = chances.filter(([, p]) => p >= 0.01).map(([name, p]) => chip(name, percent(p)));
  const likeliest = chips.length > 0 && element("div.row", "Probabilities", chips);
  return element("div.why", why && quoted("p", `Because ${why}.`), likeliest);
}

function reasonView(reason) {
  const read = reason.read ? quoted("q", reason.read, SHOWN_CHARACTERS) : "no words";
  return element(
    "div.row.reason",
    element("p", element("span.muted", "Read as the request "), read),
    folded("Why", () => whyView(reason)),
  );
}

export function routeView(routed) {
  const { reason, topic, expert } = routed;
  return element(
    "div.route",
    element(
      "div.row",
      topic != null && element("span.tag", "Tuned mix ", element("bdi", topic)),
      reason?.fallback === true && element("span.tag", "Fallback"),
      weightChips(routed.route),
      // A mix or a blend for the fallback can be led by an expert that has no weight in it.
      !Object.hasOwn(routed.route, expert) && element("span.muted", "led by ", element("bdi", expert)),
      confidenceView(routed.confidence),
    ),
    reason && reasonView(reason),
  );
}
