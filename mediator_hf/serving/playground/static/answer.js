// Stream one answer into the page, below its route.

import { streamAnswer } from "./api.js";
import { element, fill, quoted } from "./dom.js";
import { noticeVersion } from "./merge.js";
import { routeView } from "./route-view.js";
import { sampling } from "./settings.js";

/** One answer to a `request` under a `route`, which is null if the router is to choose. */
export class Answer {
  text = "";
  // This holds the route's fields once the first chunk has come.
  routed = null;
  hasFailed = false;

  constructor(request, route) {
    Object.assign(this, { request, route });
    this.head = element("div");
    this.reasoning = quoted("p.reasoning", "");
    this.body = quoted("p.written", "");
    this.ending = element("div");
    this.actions = element("div.row.actions");
    this.view = element("div.answer", this.head, this.reasoning, this.body, this.ending, this.actions);
  }

  /** Write until the answer ends, fails or is stopped. `onGrowth` is called as the view grows. */
  async write(signal, onGrowth = () => {}) {
    const body = { ...this.request, ...sampling(), route: this.route ?? undefined };
    this.view.ariaBusy = "true";
    try {
      for await (const chunk of streamAnswer(body, signal)) {
        this.#add(chunk);
        onGrowth();
      }
      if (!this.text.trim()) this.#note("The answer is empty.");
    } catch (error) {
      this.hasFailed = !signal.aborted;
      if (signal.aborted) this.#note("Stopped.");
      else fill(this.ending, element("p.notice.error", { role: "alert" }, error.message));
    }
    this.view.ariaBusy = "false";
  }

  #note(text) {
    fill(this.ending, element("p.muted.small", text));
  }

  #add(chunk) {
    if (this.routed === null) {
      this.routed = chunk;
      noticeVersion(chunk.system_fingerprint);
      fill(this.head, routeView(chunk));
    }
    const [choice] = chunk.choices;
    const piece = choice?.text ?? choice?.delta?.content;
    if (piece) {
      this.text += piece;
      this.body.append(piece);
    }
    if (choice?.delta?.reasoning_content) this.reasoning.append(choice.delta.reasoning_content);
    if (choice?.finish_reason === "length") this.#note("Cut off at the limit on tokens.");
  }
}

/** A form's button, which stops the answers that it has started. */
export class SendButton {
  #controller = null;

  constructor(button) {
    Object.assign(this, { button, title: button.textContent });
    button.addEventListener("click", (event) => {
      if (!this.isBusy) return;
      event.preventDefault();
      this.stop();
    });
  }

  get isBusy() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
    this.#controller = null;
    this.button.textContent = this.title;
  }

  /** Stop any earlier work, and then wait for `work`, which gets the signal that stops it. */
  async run(work) {
    this.stop();
    const controller = (this.#controller = new AbortController());
    this.button.textContent = "Stop";
    try {
      await work(controller.signal);
    } finally {
      if (this.#controller === controller) this.stop();
    }
  }
}
