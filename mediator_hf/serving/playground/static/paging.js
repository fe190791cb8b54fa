import { button, element, fill } from "./dom.js";
import { number } from "./format.js";

/** A list that builds the elements of only one page of its items at a time. */
export class PagedList {
  #items = [];
  #page = 0;

  /** `render` returns an item's `li`, and the text `empty` stands in for a list of none. */
  constructor(parent, { tag, pageSize, render, empty }) {
    Object.assign(this, { pageSize, render });
    this.list = element(tag, { tabIndex: -1 });
    this.empty = element("p.muted.empty", { hidden: true }, empty);
    this.range = element("span.muted", { role: "status" });
    this.previous = button("button", "Previous", () => this.#turn(-1));
    this.next = button("button", "Next", () => this.#turn(1));
    this.pager = element("div.row.pager", { hidden: true }, this.previous, this.range, this.next);
    parent.append(this.list, this.empty, this.pager);
  }

  /** Show these items from their start, or from the same page as before. */
  show(items, { keepPage = false } = {}) {
    const lastPage = Math.max(0, Math.ceil(items.length / this.pageSize) - 1);
    this.#items = items;
    this.#page = keepPage ? Math.min(this.#page, lastPage) : 0;
    this.#draw();
  }

  #turn(step) {
    this.#page += step;
    this.#draw();
    // The button may now be disabled, and whoever uses a keyboard goes on from the first item.
    this.list.focus({ preventScroll: true });
    this.list.scrollIntoView({ block: "start" });
  }

  #draw() {
    const [start, total] = [this.#page * this.pageSize, this.#items.length];
    const end = Math.min(start + this.pageSize, total);
    fill(this.list, this.#items.slice(start, end).map((item) => this.render(item)));
    this.empty.hidden = total > 0;
    this.pager.hidden = total <= this.pageSize;
    this.range.textContent = `${number(start + 1)} to ${number(end)} of ${number(total)}`;
    this.previous.disabled = start === 0;
    this.next.disabled = end === total;
  }
}
