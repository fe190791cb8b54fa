// Build elements. A string only ever becomes a text node, so no one's text can become markup.

export const byId = (id) => document.getElementById(id);

/**
 * Return a new element. `tag` may end in classes, as in "p.muted.small". An optional plain object
 * of properties comes before the children, of which any that is null or false is left out.
 */
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(made, children.shift());
  fill(made, ...children);
  return made;
}

/** Replace the children of `parent`, under the rules of `element`. */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat().filter((child) => child != null && child !== false));
}

export const button = (tag, text, onclick) => element(tag, { type: "button", onclick }, text);

/** Return a user's or a model's text in its own direction, cut to `most` characters. */
export function quoted(tag, text, most = Infinity) {
  const shown = text.length > most ? `${text.slice(0, most)}…` : text;
  return element(`${tag}.text`, { dir: "auto" }, shown);
}

/** Return a closed section, whose contents `build` makes when it is first opened. */
export function folded(title, build) {
  const details = element("details", element("summary", title));
  details.addEventListener("toggle", () => details.append(build()), { once: true });
  return details;
}

/** Tell a screen reader of something that happened away from the focus. */
export function announce(text) {
  byId("announcer").textContent = text;
}

/** Let Enter submit a text area's form. On a touch screen, Enter is the only way to break a line. */
export function submitOnEnter(area) {
  area.addEventListener("keydown", (event) => {
    const isTouch = matchMedia("(pointer: coarse)").matches;
    // Safari gives the Enter that ends an input method's word only this code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing || isTouch) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action(event);
  });
}
