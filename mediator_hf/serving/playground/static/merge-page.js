// What each expert is for, its size and its fidelity.

import { byId, element, fill, quoted } from "./dom.js";
import { counted, number, rate, searchFor, size } from "./format.js";
import { BASE, changes, merge, purposeOf } from "./merge.js";
import { PagedList } from "./paging.js";
import { bar, chip, weightChips } from "./route-view.js";

// The merge's report warns below this too.
const LOW_FIDELITY = 90;
// Each gives the number by which an entry is sorted. Entries that lack it come last.
const ORDERS = {
  fidelity: (entry) => entry.fidelity,
  routing: (entry) => entry.held_out && entry.held_out[0] / entry.held_out[1],
  size: (entry) => entry.bytes && -entry.bytes,
};

const [search, order] = [byId("merge-search"), byId("merge-order")];
const figure = (title, ...value) => element("div", element("dt", title), element("dd", ...value));
const aside = (text) => element("span.muted.small", ` ${text}`);

function figuresOf({ name, bytes, share, fidelity, held_out }) {
  const isLow = fidelity < LOW_FIDELITY;
  const measured = fidelity !== null && [fidelity.toFixed(1), bar(fidelity / 100, isLow)];
  return [
    bytes !== null && figure("Size", size(bytes), aside(`${(100 * share).toFixed(1)}% of one model`)),
    bytes !== null && name !== BASE && figure("Fidelity", measured || "not measured"),
    held_out && figure("Routed here", rate(held_out)),
  ];
}

function entryView(entry) {
  const purpose = purposeOf(entry);
  const advice = ["It has no description. ", element("code", "refit --describe"), " adds one."];
  return element(
    "li.card",
    element(
      "div.row",
      element("h3", chip(entry.name)),
      entry.is_fallback && element("span.tag", "Fallback"),
    ),
    purpose ? quoted("p", purpose) : element("p.muted", entry.is_expert ? advice : "A tuned topic."),
    entry.source && quoted("p.muted.small", entry.source.split("@")[0]),
    entry.mix && element("div.row.small", element("span.tag", "Tuned mix"), weightChips(entry.mix)),
    element("dl.figures", figuresOf(entry)),
  );
}

const list = new PagedList(byId("merge-list"), {
  tag: "ul.cards",
  pageSize: 24,
  render: entryView,
  empty: "No expert matches.",
});

function filter(options) {
  const matches = searchFor(search.value);
  const found = merge.entries.filter((entry) => matches(entry.name, purposeOf(entry), entry.source));
  const rank = (entry) => ORDERS[order.value]?.(entry) ?? Number.MAX_SAFE_INTEGER;
  list.show(found.sort((a, b) => rank(a) - rank(b)), options);
}

changes.addEventListener("change", () => {
  const experts = merge.entries.filter((entry) => entry.is_expert && entry.name !== BASE);
  fill(
    byId("merge-figures"),
    figure("Experts", number(experts.length), merge.recipe && aside(`merged by ${merge.recipe}`)),
    merge.bytes !== null &&
      figure("Size", size(merge.bytes), aside(`${merge.size.toFixed(2)} times one model`)),
    merge.held_out && figure("Routed rightly", rate(merge.held_out), aside("held-out prompts")),
    !merge.has_router && figure("Router", "None"),
    figure("Version", element("code", merge.fingerprint)),
  );
  const warnings = byId("merge-warnings");
  warnings.hidden = merge.warnings.length === 0;
  warnings.firstChild.textContent = counted(merge.warnings.length, "warning");
  fill(warnings.lastChild, merge.warnings.map((text) => quoted("li", text)));
  filter({ keepPage: true });
});

search.oninput = order.onchange = () => filter();
