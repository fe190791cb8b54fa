// The requests of a route log, each with the buttons that correct it.

import { correctionOf } from "./corrections.js";
import { byId, element, fill } from "./dom.js";
import { counted, number, searchFor } from "./format.js";
import { PagedList } from "./paging.js";
import { requestView, textsOf } from "./requests.js";
import { readRouteLog } from "./route-log.js";
import { chip, routeView, topicOf } from "./route-view.js";
import { verdictView } from "./verdict.js";

const [search, expert, openOnly] = ["log-search", "log-expert", "log-open-only"].map(byId);
let entries = [];
let latestFile = null;

function entryView({ request, routed, line, count, label }) {
  const place = `Line ${number(line)}${count > 1 ? `, and ${number(count - 1)} more like it` : ""}`;
  return element(
    "li.card",
    requestView(request),
    routeView(routed),
    element(
      "div.row.actions",
      verdictView(request, routed, "Right"),
      label && element("span.muted", "Labelled in the file as ", chip(label)),
      element("span.muted.end", place),
    ),
  );
}

const list = new PagedList(byId("log-list"), {
  tag: "ol.stack",
  pageSize: 20,
  render: entryView,
  empty: "No request matches.",
});

// A verdict does not filter the list again, so that nothing moves from under the reader.
function filter() {
  const matches = searchFor(search.value);
  const isShown = (entry) =>
    (!expert.value || topicOf(entry.routed) === expert.value) &&
    !(openOnly.checked && (entry.label || correctionOf(entry.identity))) &&
    (!search.value || matches(...textsOf(entry.request)));
  list.show(entries.filter(isShown));
}

function describe({ unreadable, unusable, isCut }) {
  const leftOut = (lines, cause) =>
    lines.length > 0 &&
    `Left out: ${counted(lines.length, "line")} ${cause}, from line ${number(lines[0])}.`;
  const total = entries.reduce((sum, entry) => sum + entry.count, 0);
  const sentences = [
    `${counted(total, "request")}, ${number(entries.length)} of them distinct.`,
    isCut && "The last line is cut short, and was left out.",
    leftOut(unreadable, "with no valid JSON"),
    leftOut(unusable, "with no valid route or no user's text"),
  ];
  return sentences.filter(Boolean).join(" ");
}

function offerExperts() {
  const groups = [...Map.groupBy(entries, (entry) => topicOf(entry.routed))];
  const options = groups
    .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }))
    .map(([name, group]) => new Option(`${name} (${number(group.length)})`, name));
  fill(expert, new Option("Every expert", ""), options);
}

function report(file, text, isError = false) {
  const status = byId("log-status");
  status.hidden = false;
  status.classList.toggle("error", isError);
  fill(status, element("bdi", file.name), `: ${text}`);
}

async function open(file) {
  latestFile = file;
  report(file, "reading…");
  try {
    const log = await readRouteLog(file);
    if (file !== latestFile) return;
    [entries, search.value] = [log.entries, ""];
    report(file, describe(log));
    byId("log-filters").hidden = false;
    offerExperts();
    filter();
  } catch (error) {
    if (file === latestFile) report(file, error.message, true);
  }
}

byId("log-file").onchange = async ({ target }) => {
  if (target.files.length > 0) await open(target.files[0]);
  // Otherwise choosing the same log again, once it has grown, would do nothing.
  target.value = "";
};
search.oninput = expert.onchange = openOnly.onchange = filter;
