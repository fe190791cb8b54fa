// One prompt in several columns, each under the router, an expert or a blend.

import { Answer, SendButton } from "./answer.js";
import { announce, byId, element, fill, onSubmit, submitOnEnter } from "./dom.js";
import { counted, routeName } from "./format.js";
import { changes, merge } from "./merge.js";
import { pickRoute } from "./picker.js";
import { requestFor } from "./settings.js";
import { verdictView } from "./verdict.js";

// A browser opens only six connections to one server, and the chat may need one.
const MOST_COLUMNS = 4;

const input = byId("compare-text");
const sender = new SendButton(byId("compare-send"));
// Each column has its `route`, the `slot` for its answer, and the `request` that this answers.
const columns = new Set();
let history = [];
let request = null;

async function answerIn(column, signal) {
  const answer = new Answer(request, column.route);
  column.request = request;
  fill(column.slot, answer.view);
  await answer.write(signal);
  // A column that was stopped is answered again later, unless a newer answer has taken its place.
  if (signal.aborted && answer.view.isConnected) column.request = null;
  // A blend is no label, so it cannot be recorded as the right route.
  if (answer.routed && (column.route === null || typeof column.route === "string")) {
    fill(answer.actions, verdictView(answer.request, answer.routed, "This one is right"));
  }
}

/** Answer the request in each column that has not yet, which includes any added meanwhile. */
function answerAll() {
  return sender.run(async (signal) => {
    const waiting = () => [...columns].filter((column) => column.request !== request);
    while (!signal.aborted && waiting().length > 0) {
      await Promise.all(waiting().map((column) => answerIn(column, signal)));
    }
    if (!signal.aborted) announce("Every column has answered.");
  });
}

function addColumn(route) {
  const slot = element("div", element("p.muted", "Its answer will appear here."));
  const [column, name] = [{ route, slot, request: null }, routeName(route)];
  const remove = () => {
    columns.delete(column);
    view.remove();
    byId("add-column").ariaDisabled = "false";
    byId("add-column").focus();
  };
  const removing = { type: "button", ariaLabel: `Remove the column ${name}`, onclick: remove };
  const remover = element("button.quiet.end", removing, "Remove");
  const heading = element("div.row", element("h3", name), remover);
  const view = element("article.card", { ariaLabel: name }, heading, slot);
  columns.add(column);
  byId("columns").append(view);
  // Unlike a disabled button, this one can take the focus back from the dialog.
  byId("add-column").ariaDisabled = String(columns.size >= MOST_COLUMNS);
}

function setHistory(turns) {
  history = turns;
  byId("compare-history").hidden = turns.length === 0;
  byId("compare-history-text").textContent = `It follows ${counted(turns.length, "turn")} of the chat.`;
}

function compare() {
  if (!input.value.trim()) return;
  request = requestFor(input.value, history);
  answerAll();
}

/** Go to this page, and compare the answers to `text` after the `earlier` turns of a chat. */
export function openComparison(text, earlier) {
  input.value = text;
  setHistory(earlier);
  addEventListener("hashchange", () => byId("add-column").focus(), { once: true });
  location.hash = "#compare";
  compare();
}

changes.addEventListener("change", () => merge.has_router && addColumn(null), { once: true });
submitOnEnter(input);
onSubmit(byId("compare-form"), compare);

byId("drop-history").onclick = () => {
  setHistory([]);
  input.focus();
  compare();
};

byId("add-column").onclick = async () => {
  if (columns.size >= MOST_COLUMNS) return;
  const route = await pickRoute("Add a column");
  if (route === undefined) return;
  addColumn(route);
  if (request !== null && !sender.isBusy) answerAll();
};
