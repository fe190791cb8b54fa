// Hold what the server says of its merge. `changes` sends "change" when that has been read anew.

import { fetchMerge } from "./api.js";

// This is the label of a prompt that is for no expert.
export const BASE = "base";

export const changes = new EventTarget();
export let merge = null;
let positions = new Map();
let loading = null;

export function loadMerge() {
  loading ??= fetchMerge()
    .then((loaded) => {
      merge = loaded;
      positions = new Map(merge.entries.map((entry, position) => [entry.name, position]));
      changes.dispatchEvent(new Event("change"));
    })
    .finally(() => (loading = null));
  return loading;
}

/** Read the merge again if a reply came from another version. A failure leaves the old one. */
export function noticeVersion(fingerprint) {
  if (fingerprint !== merge.fingerprint) loadMerge().catch(() => {});
}

/** Return whether `refit` would take a correction with this label. */
export const isLabel = (name) => name === BASE || positions.has(name);

/** Return an expert's hue. Steps of the golden angle keep neighbours far apart. */
export const hueOf = (name) => (positions.has(name) ? 265 + 137.5 * positions.get(name) : null);

/** Return a line on what an entry is for, or null if the merge does not say. */
export function purposeOf(entry) {
  if (entry.description) return entry.description;
  if (entry.name === BASE) return "The base model, without any fine-tune.";
  return entry.example && `Prompts such as “${entry.example}”`;
}
