// The corrections that have been recorded, and the file that `refit` reads.

import { adopt, asFile, byModel, changes, remove } from "./corrections.js";
import { button, byId, element, fill } from "./dom.js";
import { counted, number, searchFor } from "./format.js";
import { changes as mergeChanges, isLabel, merge } from "./merge.js";
import { PagedList } from "./paging.js";
import { requestView, textsOf } from "./requests.js";
import { chip } from "./route-view.js";

// `refit` takes no more than this from one file.
const MOST_CORRECTIONS = 10_000;

const search = byId("corrections-search");
let records = [];

function recordView(record) {
  const { request, expert, routedTo } = record;
  const removeIt = () => {
    list.list.focus({ preventScroll: true });
    remove([record]);
  };
  return element(
    "li.card",
    requestView(request),
    element(
      "div.row.actions",
      element("span", "Should go to ", chip(expert)),
      routedTo && routedTo !== expert ? element("span.muted", "and went to ", chip(routedTo)) : null,
      !isLabel(expert) && element("span.tag", "Not in this merge"),
      button("button.quiet.end", "Delete", removeIt),
    ),
  );
}

const list = new PagedList(byId("corrections-list"), {
  tag: "ol.stack",
  pageSize: 20,
  render: recordView,
  empty: "There are none here. Press “Wrong expert” in a chat or in a route log to record one.",
});

function filter(options) {
  const matches = searchFor(search.value);
  list.show(records.filter(({ expert, request }) => matches(expert, ...textsOf(request))), options);
}

/** Offer the corrections that were made while this address served a model of another name. */
function othersView([model, others]) {
  return element(
    "p.notice",
    `This browser also has ${counted(others.length, "correction")} for `,
    element("bdi", model),
    ". ",
    button("button", "Move them here", () => adopt(others)),
    " ",
    button("button.quiet", "Delete them", () => confirmRemoval(others)),
  );
}

function confirmRemoval(unwanted) {
  if (confirm(`Delete ${counted(unwanted.length, "correction")} from this browser?`)) remove(unwanted);
}

function draw() {
  if (merge === null) return;
  const groups = byModel();
  records = groups.get(merge.name) ?? [];
  groups.delete(merge.name);
  const usable = records.filter((record) => isLabel(record.expert)).length;
  const leftOut = counted(records.length - usable, "correction");
  const stale = `The file leaves out ${leftOut}, for experts that this merge or key lacks.`;
  const tooMany = `refit takes ${number(MOST_CORRECTIONS)} corrections at a time, so split the file.`;
  fill(
    byId("corrections-notices"),
    usable < records.length && element("p.notice", stale),
    usable > MOST_CORRECTIONS && element("p.notice", tooMany),
    [...groups].map(othersView),
  );
  byId("corrections-count").textContent = number(records.length);
  byId("corrections-count").hidden = byId("delete-all").disabled = records.length === 0;
  byId("download").disabled = usable === 0;
  filter({ keepPage: true });
}

changes.addEventListener("change", draw);
mergeChanges.addEventListener("change", draw);
search.oninput = () => filter();
byId("delete-all").onclick = () => confirmRemoval(records);

byId("download").onclick = () => {
  const href = URL.createObjectURL(asFile(records));
  element("a", { href, download: "corrections.jsonl" }).click();
  // Some browsers read the address only once the user has chosen a folder.
  setTimeout(() => URL.revokeObjectURL(href), 600_000);
};
