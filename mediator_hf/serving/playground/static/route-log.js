// Read a file that `mediator serve --route-log` wrote.

import { number } from "./format.js";
import { linesOf } from "./lines.js";
import { identityOf, lastWords } from "./requests.js";

// A tab that held much more than this might be ended by the browser.
const MOST_CHARACTERS = 300e6;

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const textOrNull = (value) => (typeof value === "string" && value.trim() ? value : null);

function numbersIn(value) {
  const pairs = isObject(value) ? Object.entries(value) : [];
  return Object.fromEntries(pairs.filter(([, each]) => Number.isFinite(each)));
}

/** Return a line's request, or null if it has none that `refit` could learn from. */
function requestIn({ messages, tools, prompt }) {
  const isTurn = (turn) => isObject(turn) && typeof turn.role === "string";
  if (!Array.isArray(messages) || !messages.every(isTurn)) return textOrNull(prompt) && { prompt };
  const request = Array.isArray(tools) && tools.length > 0 ? { messages, tools } : { messages };
  return lastWords(request) ? request : null;
}

/** Return a line's route with the fields of a reply, or null if it has no valid one. */
function routeIn(line) {
  const [topic, confidence] = [textOrNull(line.routed_to), line.confidence ?? null];
  if (topic === null || !(confidence === null || Number.isFinite(confidence))) return null;
  const expert = textOrNull(line.lead) ?? topic;
  const reason = {
    read: textOrNull(line.read),
    why: textOrNull(line.why),
    fallback: line.fallback,
    probabilities: numbersIn(line.probabilities),
  };
  return {
    expert,
    topic: topic === expert ? null : topic,
    route: isObject(line.route) ? numbersIn(line.route) : { [expert]: 1 },
    confidence,
    reason: confidence === null ? null : reason,
  };
}

function parsed(text) {
  try {
    // Files that were joined keep their byte-order marks, which this takes off too.
    const value = JSON.parse(text.trim());
    return isObject(value) ? value : null;
  } catch {
    return null;
  }
}

// Routes that a request chose for itself have no confidence, and come last.
const sureness = (entry) => entry.routed.confidence ?? 2;

/**
 * The `entries` of a log, one for each request and topic. An entry has its `request`, the request's
 * `identity`, how it was `routed`, its first `line`, its `count` of lines, and any `label`.
 * `unreadable` and `unusable` hold the numbers of the lines that were left out.
 */
class RouteLog {
  entries = new Map();
  unreadable = [];
  unusable = [];
  lines = 0;
  isCut = false;

  add(text) {
    const line = ++this.lines;
    const isBlank = !text.trim();
    const fields = isBlank ? null : parsed(text);
    this.isCut = !isBlank && fields === null;
    if (this.isCut) this.unreadable.push(line);
    if (fields === null) return;
    const [request, routed] = [requestIn(fields), routeIn(fields)];
    if (!request || !routed) {
      this.unusable.push(line);
      return;
    }
    const identity = identityOf(request);
    const key = `${routed.topic ?? routed.expert}\n${identity}`;
    const entry = this.entries.get(key) ?? { request, identity, routed, line, count: 0 };
    this.entries.set(key, entry);
    entry.count += 1;
    entry.label ??= textOrNull(fields.expert);
    if (sureness({ routed }) < sureness(entry)) entry.routed = routed;
  }
}

function bytesOf(file) {
  const isGzip = file.name.toLowerCase().endsWith(".gz");
  return isGzip ? file.stream().pipeThrough(new DecompressionStream("gzip")) : file.stream();
}

/** Resolve to a log's `entries`, the least sure first, and to what was left out of them. */
export async function readRouteLog(file) {
  const log = new RouteLog();
  let characters = 0;
  try {
    for await (const lines of linesOf(bytesOf(file))) {
      for (const text of lines) {
        characters += text.length + 1;
        log.add(text);
      }
      if (characters > MOST_CHARACTERS) break;
    }
  } catch (error) {
    throw new Error(
      "It cannot be read. It must be UTF-8 text, plain or gzipped. If the server is still " +
        "writing to it, open a copy.",
      { cause: error },
    );
  }
  if (characters > MOST_CHARACTERS) {
    throw new Error(`It has more than ${number(MOST_CHARACTERS)} characters. Open a part of it.`);
  }
  if (log.entries.size === 0) {
    throw new Error(
      "It holds no routes. A route log has one JSON object a line, with “routed_to”, and " +
        "“messages” or “prompt”.",
    );
  }
  const entries = [...log.entries.values()].sort((a, b) => sureness(a) - sureness(b));
  const unreadable = log.isCut ? log.unreadable.slice(0, -1) : log.unreadable;
  return { entries, unreadable, unusable: log.unusable, isCut: log.isCut };
}
