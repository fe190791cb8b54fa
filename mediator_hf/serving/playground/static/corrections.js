// Keep the corrections in the browser's database, which all its tabs share.
//
// A record has the name of the `model` that it was made for, the `identity` of its `request`, the
// right `expert`, what the request was `routedTo`, and a `time`. `changes` sends "change".

import { byId } from "./dom.js";
import { isLabel, merge } from "./merge.js";
import { identityOf } from "./requests.js";

const STORE = "corrections";

export const changes = new EventTarget();
const otherTabs = new BroadcastChannel(STORE);
const keyOf = ({ model, identity }) => JSON.stringify([model, identity]);
let records = new Map();
let database = null;
// Once a write has failed, only this page has all the corrections.
let isUnsaved = false;
// Reads and writes take turns, so that a read cannot undo a write that began after it.
let queue = Promise.resolve();

function opened() {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("mediator-playground", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  return database;
}

/** Run `work` on the store, and resolve to the result of the request that it returns, if any. */
async function transact(mode, work) {
  const transaction = (await opened()).transaction(STORE, mode);
  const request = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function inTurn(step) {
  queue = queue.then(step).then(() => changes.dispatchEvent(new Event("change")));
  return queue;
}

export function loadCorrections() {
  return inTurn(async () => {
    const stored = await transact("readonly", (store) => store.getAll()).catch(() => null);
    if (stored && !isUnsaved) records = new Map(stored.map((record) => [keyOf(record), record]));
  });
}

/** Store the change before the page shows it, so that what was shown survives a reload. */
function write(removed, added) {
  return inTurn(async () => {
    try {
      await transact("readwrite", (store) => {
        for (const record of removed) store.delete(keyOf(record));
        for (const record of added) store.put(record, keyOf(record));
      });
      otherTabs.postMessage("change");
    } catch {
      isUnsaved = true;
      byId("storage-problem").hidden = false;
      window.onbeforeunload = (event) => event.preventDefault();
    }
    for (const record of removed) records.delete(keyOf(record));
    for (const record of added) records.set(keyOf(record), record);
  });
}

otherTabs.onmessage = loadCorrections;

/** Return the correction of the request with this identity, if it has one. */
export const correctionOf = (identity) => records.get(keyOf({ model: merge.name, identity }));

/** Record who should answer a request, in place of any earlier correction of it. */
export function correct(request, expert, routedTo) {
  const identity = identityOf(request);
  return write([], [{ model: merge.name, identity, request, expert, routedTo, time: Date.now() }]);
}

export const remove = (unwanted) => write(unwanted, []);

/** Return the records by the name of their model, each list with the newest first. */
export function byModel() {
  const newestFirst = [...records.values()].sort((a, b) => b.time - a.time);
  return Map.groupBy(newestFirst, (record) => record.model);
}

/** Give the served merge another model's records, apart from requests that it has corrected. */
export function adopt(others) {
  const moved = others.filter((record) => !correctionOf(record.identity));
  return write(moved, moved.map((record) => ({ ...record, model: merge.name })));
}

/** Return the JSON Lines that `refit --corrections` reads, without labels that it would refuse. */
export function asFile(kept) {
  const lines = kept
    .filter((record) => isLabel(record.expert))
    .map(({ expert, request }) => `${JSON.stringify({ expert, ...request })}\n`);
  return new Blob(lines.reverse(), { type: "application/x-ndjson" });
}
