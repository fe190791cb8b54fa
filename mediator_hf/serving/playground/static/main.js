// Start the playground, and show the page that the address names.

import "./chat-page.js";
import "./corrections-page.js";
import "./merge-page.js";
import "./review-page.js";
import { loadCorrections } from "./corrections.js";
import { byId } from "./dom.js";
import { changes, loadMerge, merge } from "./merge.js";

const links = [...document.querySelectorAll("nav a")];

function showPage() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    byId(`${link.hash.slice(1)}-page`).hidden = link !== current || merge === null;
  }
}

async function connect() {
  try {
    await loadMerge();
    byId("problem").hidden = true;
  } catch (error) {
    byId("problem-text").textContent = error.message;
    byId("problem").hidden = false;
  }
}

changes.addEventListener("change", () => {
  byId("model-name").textContent = merge.name;
  document.title = `${merge.name} · Mediator playground`;
  showPage();
});

addEventListener("hashchange", () => {
  showPage();
  scrollTo(0, byId("chat-page").hidden ? 0 : document.body.scrollHeight);
  // These two pages depend on the experts, which a reload of the server may have changed.
  if (["#merge", "#corrections"].includes(location.hash)) connect();
});

byId("retry").onclick = connect;
showPage();
await loadCorrections();
await connect();
