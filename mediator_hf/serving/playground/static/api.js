// Talk to the server, and ask for its key whenever it wants one.

import { byId, onSubmit } from "./dom.js";
import { linesOf } from "./lines.js";

const KEY_ITEM = "mediator-key";
let key = null;
let asking = null;

/** Call `use` on the tab's storage, which a browser's settings may forbid. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function setKey(value) {
  key = value;
  byId("forget-key").hidden = key === null;
  withStorage((kept) => (key === null ? kept.removeItem(KEY_ITEM) : kept.setItem(KEY_ITEM, key)));
}

setKey(withStorage((kept) => kept.getItem(KEY_ITEM)));

byId("forget-key").onclick = () => {
  setKey(null);
  location.reload();
};

onSubmit(byId("key-form"), () => {
  setKey(byId("key-text").value.trim());
  byId("key-dialog").close("given");
});

/** Resolve once a key is given. Requests that are refused together share one question. */
function askForKey() {
  asking ??= new Promise((resolve, reject) => {
    const dialog = byId("key-dialog");
    byId("key-refused").hidden = key === null;
    dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      byId("key-text").value = "";
      if (dialog.returnValue) resolve();
      else reject(new Error("This server needs a key."));
    };
    dialog.showModal();
  });
  return asking;
}

async function send(path, body, signal) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  // A header holds bytes, and the server expects those of UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const reply = await fetch(path, options).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    await askForKey();
    return send(path, body, signal);
  }
  const refusal = await reply.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with status ${reply.status}.`);
}

export const fetchMerge = async () => (await send("playground/merge")).json();

/** Yield the chunks of the answer to a `body` with `messages` or a `prompt`. */
export async function* streamAnswer(body, signal) {
  const path = body.messages ? "v1/chat/completions" : "v1/completions";
  const reply = await send(path, { ...body, stream: true, explain_route: true }, signal);
  try {
    for await (const lines of linesOf(reply.body)) {
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new Error(chunk.error.message);
        yield chunk;
      }
    }
  } catch (error) {
    // These two are how a broken connection and half a line show.
    if (!(error instanceof TypeError || error instanceof SyntaxError)) throw error;
  }
  throw new Error("The connection was lost before the answer ended.");
}
