// The buttons that record a request's right expert, with what has been recorded.

import { changes, correct, correctionOf, remove } from "./corrections.js";
import { announce, button, element, fill } from "./dom.js";
import { pickLabel } from "./picker.js";
import { identityOf } from "./requests.js";
import { chip, topicOf } from "./route-view.js";

const redraws = new WeakMap();

changes.addEventListener("change", () => {
  for (const view of document.querySelectorAll(".verdict")) redraws.get(view)();
});

/**
 * Return the buttons for a `request` that was `routed` so. With a `confirm` text, one of them
 * records that the route was right.
 */
export function verdictView(request, routed, confirm = null) {
  const [identity, topic] = [identityOf(request), topicOf(routed)];

  async function record(expert) {
    if (expert === undefined) return;
    await correct(request, expert, routed.confidence == null ? null : topic);
    announce(`Recorded that this should go to ${expert}.`);
  }

  const wrong = button("button", "Wrong expert", async () => {
    record(await pickLabel(topic, routed.reason?.probabilities));
  });
  const undo = button("button.quiet", "Undo", () => {
    wrong.focus();
    remove([correctionOf(identity)].filter(Boolean));
  });
  const right = confirm && button("button", confirm, () => record(topic));
  const state = element("span.recorded");
  const view = element("div.row.verdict", right, wrong, state, undo);

  function redraw() {
    const expert = correctionOf(identity)?.expert;
    state.hidden = undo.hidden = expert === undefined;
    if (expert === undefined) return;
    fill(state, expert === topic ? "Confirmed " : "Should go to ", chip(expert));
  }

  redraws.set(view, redraw);
  redraw();
  return view;
}
