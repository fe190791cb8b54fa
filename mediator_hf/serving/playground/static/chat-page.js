// A conversation, with the route of each answer.

import { Answer, SendButton } from "./answer.js";
import { openComparison } from "./compare-page.js";
import { announce, button, byId, element, fill, onSubmit, quoted, submitOnEnter } from "./dom.js";
import { routeName } from "./format.js";
import { changes, merge, purposeOf } from "./merge.js";
import { pickRoute } from "./picker.js";
import { chip } from "./route-view.js";
import { requestFor } from "./settings.js";
import { verdictView } from "./verdict.js";

const SUGGESTIONS = 6;
// The page follows an answer unless the reader has scrolled up by more than this many pixels.
const FOLLOWING_PIXELS = 40;

const [input, turns] = [byId("chat-text"), byId("turns")];
const sender = new SendButton(byId("chat-send"));
let history = [];
let route = null;

function setRoute(chosen) {
  route = chosen;
  byId("chat-route").textContent = `Answered by: ${routeName(route)}`;
}

/** Scroll to the end, and return a function that does so again unless the reader has moved up. */
function followEnd() {
  const page = document.scrollingElement;
  let reached = 0;
  const follow = () => {
    if (byId("chat-page").hidden || page.scrollTop < reached - FOLLOWING_PIXELS) return;
    page.scrollTop = page.scrollHeight;
    reached = page.scrollTop;
  };
  follow();
  return follow;
}

async function ask(text, signal) {
  const [conversation, earlier] = [history, [...history]];
  const answer = new Answer(requestFor(text, earlier), route);
  turns.append(element("li", quoted("p.said", text), element("div.card", answer.view)));
  byId("welcome").hidden = true;
  const follow = followEnd();
  await answer.write(signal, follow);
  if (answer.routed) {
    const compare = button("button.quiet.end", "Compare", () => openComparison(text, earlier));
    fill(answer.actions, verdictView(answer.request, answer.routed), compare);
  }
  if (answer.routed && !answer.hasFailed) {
    conversation.push({ role: "user", content: text }, { role: "assistant", content: answer.text });
    announce(`${answer.routed.expert} answered: ${answer.text}`);
  } else if (conversation === history) {
    // The turn is no part of the conversation, so its text comes back to be sent again.
    input.value ||= text;
  }
  follow();
}

function suggestionView(entry) {
  const tryExample = () => {
    input.value = entry.example;
    input.form.requestSubmit();
  };
  return element(
    "li.card",
    element("div", chip(entry.name)),
    quoted("p.small", purposeOf(entry), 160),
    entry.example && button("button.quiet.start", "Try an example", tryExample),
  );
}

changes.addEventListener("change", () => {
  setRoute(route ?? (merge.has_router ? null : (merge.entries[0]?.name ?? null)));
  const described = merge.entries.filter((entry) => entry.description || entry.example);
  fill(byId("suggestions"), described.slice(0, SUGGESTIONS).map(suggestionView));
});

submitOnEnter(input);
onSubmit(byId("chat-form"), () => {
  const text = input.value;
  if (sender.isBusy || !text.trim()) return;
  input.value = "";
  sender.run((signal) => ask(text, signal));
});

byId("chat-route").onclick = async () => {
  const chosen = await pickRoute("Who answers?");
  if (chosen !== undefined) setRoute(chosen);
};

byId("new-chat").onclick = () => {
  sender.stop();
  history = [];
  fill(turns);
  byId("welcome").hidden = false;
  input.focus();
};
