// Numbers, ranks and times as people read them, in the terminal's manner.

const format = (digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }).format;
export const number = format(1);
export const precise = format(3);
export const compact = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
}).format;

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${precise(seconds)} s`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${number(seconds / 3600)} h`;
}

export const hours = (value) => format(value < 1 ? 2 : 1)(value);

export const moment = (timestamp) =>
  new Date(timestamp).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** `ranks 0-1,3`, from ascending numbers. */
export function nameRanks(ranks, limit = 6) {
  const runs = [];
  for (const rank of ranks) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  const listed = runs.slice(0, limit).map(([a, b]) => (a === b ? a : `${a}-${b}`));
  const rest = runs.slice(limit).reduce((sum, [a, b]) => sum + b - a + 1, 0);
  const more = rest ? ` and ${number(rest)} more` : "";
  return `${ranks.length === 1 ? "rank" : "ranks"} ${listed.join(",")}${more}`;
}

export const shortened = (text, length) =>
  text.length > length ? `…${text.slice(text.length - length + 1)}` : text;

/** A map from each key to the items that have it, in their order. */
export function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
