// Ask for one of the experts, or for a blend of them, in a dialog that can be searched.

import { button, byId, element, fill, onSubmit, quoted } from "./dom.js";
import { percent, routeName, searchFor } from "./format.js";
import { BASE, merge, purposeOf } from "./merge.js";
import { PagedList } from "./paging.js";
import { chip } from "./route-view.js";

const [dialog, search] = [byId("picker"), byId("picker-search")];
// Each option has a `title`, a `text`, the `value` to return, and perhaps a `figure` and `blends`.
let options = [];
let answer;
// This maps each expert in the blend to the field of its weight.
const blend = new Map();

function choose(value) {
  answer = value;
  dialog.close();
}

function optionView({ title, text, figure, value, blends }) {
  const contents = [chip(title, figure), text ? quoted("span.muted", text, 120) : null];
  const adding = { type: "button", ariaLabel: `Blend ${title}`, onclick: () => addToBlend(value) };
  return element(
    "li",
    button("button.option", contents, () => choose(value)),
    blends === true && element("button.quiet", adding, "Blend"),
  );
}

const list = new PagedList(byId("picker-list"), {
  tag: "ul.options",
  pageSize: 8,
  render: optionView,
  empty: "Nothing matches.",
});

/** Return the options that match the search, with those that match by name first. */
function matching() {
  const [matches, typed] = [searchFor(search.value), search.value.trim().toLowerCase()];
  const rank = ({ title }) => (title.toLowerCase() === typed ? 0 : matches(title) ? 1 : 2);
  const found = options.filter(({ title, text }) => matches(title, text));
  return found.sort((a, b) => rank(a) - rank(b));
}

function drawBlend() {
  const rows = [...blend].map(([name, field]) => {
    const remove = () => {
      blend.delete(name);
      drawBlend();
      search.focus();
    };
    const removing = { type: "button", ariaLabel: `Remove ${name}`, onclick: remove };
    return element("div.row", chip(name), field, element("button.quiet", removing, "Remove"));
  });
  fill(byId("blend-weights"), rows);
  byId("blend-form").hidden = blend.size === 0;
}

function addToBlend(name) {
  if (!blend.has(name)) {
    const limits = { type: "number", min: 0.001, max: 1e6, step: "any", required: true };
    blend.set(name, element("input.end", { ...limits, value: 1, ariaLabel: `Weight of ${name}` }));
  }
  drawBlend();
}

search.oninput = () => list.show(matching());
byId("picker-cancel").onclick = () => dialog.close();
onSubmit(byId("picker-form"), () => {
  const [first] = matching();
  if (first && search.value.trim()) choose(first.value);
});
onSubmit(byId("blend-form"), () => {
  choose(Object.fromEntries([...blend].map(([name, field]) => [name, field.valueAsNumber])));
});

/** Resolve to the value of the option that is chosen, or to undefined if none is. */
function pick(title, given) {
  [options, answer, search.value] = [given, undefined, ""];
  byId("picker-title").textContent = title;
  blend.clear();
  drawBlend();
  list.show(options);
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(answer)));
}

/** Ask for a request's `route`, which is null if the router is to choose. */
export function pickRoute(title) {
  const option = (value, text, blends) => ({ title: routeName(value), text, value, blends });
  const forced = merge.entries.flatMap((entry) => [
    entry.is_expert && option(entry.name, purposeOf(entry), true),
    entry.mix && option(`topic:${entry.name}`, "The mix that was tuned for this topic."),
  ]);
  const router = merge.has_router && option(null, "Let the router choose.");
  return pick(title, [router, ...forced].filter(Boolean));
}

/** Ask for a correction's label, with the likeliest by the router's `probabilities` first. */
export function pickLabel(wrong, probabilities) {
  const chances = new Map(Object.entries(probabilities ?? {}));
  const chance = (name) => chances.get(name) ?? 0;
  const texts = new Map(merge.entries.map((entry) => [entry.name, purposeOf(entry)]));
  texts.set(BASE, "No expert. The fallback should answer.");
  texts.delete(wrong);
  const labels = [...texts].map(([name, text]) => {
    const figure = chance(name) >= 0.01 ? percent(chance(name)) : null;
    return { title: name, text, figure, value: name };
  });
  return pick("Who should answer?", labels.sort((a, b) => chance(b.value) - chance(a.value)));
}
