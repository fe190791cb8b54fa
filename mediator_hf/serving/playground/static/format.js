// Write numbers and names for people.

export const number = (value) => value.toLocaleString("en");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Round down, so that only certainty reads as 100%. */
export const percent = (share) => `${Math.floor(share * 100 + 1e-6)}%`;

export const rate = ([hits, total]) => `${percent(hits / total)} of ${number(total)}`;

export function size(bytes) {
  const [unit, scale] = [["GB", 1e9], ["MB", 1e6]].find(([, least]) => bytes >= least) ?? ["kB", 1e3];
  return `${(bytes / scale).toFixed(1)} ${unit}`;
}

/** Name a request's `route`: null for the router's, a name, or weights by name. */
export function routeName(route) {
  if (route === null) return "Router";
  if (typeof route === "string") return route.replace(/^topic:(.*)/, "$1, tuned");
  const total = Object.values(route).reduce((sum, weight) => sum + weight, 0);
  return Object.entries(route)
    .map(([name, weight]) => `${(weight / total).toFixed(2)} ${name}`)
    .join(" + ");
}

/** Return a test of whether some texts hold every word of a search, in any letter case. */
export function searchFor(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (...texts) => {
    const whole = words.length ? texts.join(" ").toLowerCase() : "";
    return words.every((word) => whole.includes(word));
  };
}
